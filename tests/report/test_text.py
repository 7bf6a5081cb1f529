import torch
from torch import nn

import fxnan


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.score = nn.Linear(4, 3)

    def forward(self, x):
        score = self.score(x)
        spread = score.amax(1) - score.amin(1)
        return (score[:, 0] / spread).sum()


def test_a_finding_reads_like_a_diagnostic(monkeypatch, request):
    monkeypatch.chdir(request.path.parent)
    line = Head.forward.__code__.co_firstlineno
    report = fxnan.analyze(nn.Sequential(Head()), torch.rand(2, 4), ranges={"input": (0, 1)})
    title, table, finding, assumptions = str(report).split("\n\n")
    assert title.startswith("fxnan: Sequential (training mode, ") and title.endswith("): 1 warning")
    assert table.splitlines()[2].split() == [
        "warning",
        "zero-denominator",
        "forward",
        "div",
        f"test_text.py:{line + 3}",
        "0",
    ]
    assert finding.splitlines() == [
        "warning[zero-denominator]: division by zero, in the forward pass",
        f"  test_text.py:{line + 3} in 0",
        "    return (score[:, 0] / spread).sum()",
        "            ^^^^^^^^^^^^^^^^^^^^",
        "  the denominator is in [0, 100]: it can be exactly 0",
        f"    from test_text.py:{line + 2} in 0: sub gives [0, 100]",
        "      spread = score.amax(1) - score.amin(1)",
        f"    from test_text.py:{line + 1} in 0.score: addmm gives [-50, 50]",
        "      score = self.score(x)",
        "    from input `input` is in [0, 1]",
        "  reaches: the loss, and 2 gradients",
        "  fix: divide by spread.clamp_min(1e-6)",
    ]
    assert "  - `input` is in [0, 1] (declared)" in assumptions.splitlines()


def test_names_cannot_steer_the_terminal_or_forge_a_line():
    model = nn.Sequential()
    model.add_module("{x}\x1b[2J\nerror: 007", Head())
    text = str(fxnan.analyze(model, torch.rand(2, 4)))
    assert "\x1b" not in text and "\nerror" not in text and r"{x}\x1b[2J\nerror: 007" in text


def test_code_without_a_source_file_still_has_a_line():
    report = fxnan.analyze(eval("lambda x: x.log()"), torch.rand(3))
    assert "<string>:1" in str(report) and "take the log of x.clamp_min(1e-6)" in str(report)
