"""`report.diff()` holds only edits that were checked, and `patch` applies them."""

import pickle

import pytest
import torch

import fxnan
from fxnan.report.text import changed_lines
from tests.lines import alarms
from tests.projects import HEAD, apply, load, write
from tests.test_analysis import Net

RANGES = {"x": (-4, 4), "y": (0, 1)}


@pytest.fixture(autouse=True)
def in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def analyze(path, **options):
    torch.manual_seed(0)
    model = Net(load(path).loss)
    example = torch.rand(4, 5), 0.1 + 0.8 * torch.rand(4, 6), torch.arange(6).expand(4, 6) > 3
    return fxnan.analyze(model, example, ranges=RANGES, **options), model(*example)


def loss_file(folder, body, name="model.py", head=HEAD):
    return write(folder / name, "def loss(h, y, m):\n" + "".join(f"    {line}\n" for line in body.split("; ")), head)


# The body of the loss, and the lines that the edit puts in.
EDITS = [
    ("return h.softmax(-1).log()", "return h.log_softmax(-1)"),
    ("return y * torch.log(F.softmax(h / 2, dim=1))", "return y * (h / 2).log_softmax(dim=1)"),
    ("p = torch.softmax(h, 1); return y * p.log()", "return y * h.log_softmax(1)"),
    ("h = h.softmax(1); return h.log()", "return h.clamp_min(1e-6).log()"),
    ("p = h.softmax(1); h = h + y; return h * p.log()", "return h * p.clamp_min(1e-6).log()"),
    ("return torch.sigmoid(h).log()", "return F.logsigmoid(h)"),
    ("p = h.sigmoid(); return p.log() + torch.log(1 - p)", "return F.logsigmoid(h) + F.logsigmoid(-h)"),
    ("p = h.softmax(1); return p[:, 0].log()", "return h.log_softmax(1)[:, 0]"),
    ("return h.softmax(1).gather(1, m.long()).log()", "return h.log_softmax(1).gather(1, m.long())"),
    (
        "p = h.sigmoid(); return -((1 - y) * (1 - p).log() + y * p.log()).sum(1).mean()",
        'return F.binary_cross_entropy_with_logits(h, y, reduction="none").sum(1).mean()',
    ),
    (
        "p = h.sigmoid(); return torch.sum(p.log() * m + (1 - m.int()) * (1 - p).log()) / 2",
        "return torch.sum(F.logsigmoid(h) * m + (1 - m.int()) * F.logsigmoid(-h)) / 2",
    ),
    (
        "p = h.sigmoid(); return -(y * p.log()) + (1 - y) * (1 - p).log()",
        "return -(y * F.logsigmoid(h)) + (1 - y) * F.logsigmoid(-h)",
    ),
    (
        "p = (h.tanh() + 1) / 2; return torch.mean(y * p.log() + (1 - y) * (1 - p).log()) ** 2",
        "return (-F.binary_cross_entropy(p, y)) ** 2",
    ),
    ("return torch.log(1 + torch.exp(h))", "return F.softplus(h)"),
    ("return h.exp().log1p()", "return F.softplus(h)"),
    ("return h.exp().sum(1, keepdim=True).log()", "return h.logsumexp(1, keepdim=True)"),
    ("return (h.exp() + (-y).exp()).log()", "return h.logaddexp(-y)"),
    ("return y * (h.exp() / h.exp().sum(1, keepdim=True))", "return y * (h.softmax(1))"),
    ("return 1 / (1 + torch.exp(-h))", "return h.sigmoid()"),
    (
        "return F.binary_cross_entropy(h.half().sigmoid(), y.half())",
        "return F.binary_cross_entropy_with_logits(h.half(), y.half())",
    ),
    ("return torch.where(y > 0, h / y, 0)", "return torch.where(y > 0, h / y.where(y > 0, 1), 0)"),
    ("r = h.exp(); return r.masked_fill(h > 3, 0)", "r = h.masked_fill(h > 3, 0).exp()"),
    ("return h / m.sum(1, True)", "return h / m.sum(1, True).clamp_min(1)"),
    ("return h * (y.clamp(max=0.5) / y)", "y = y.clamp_min(1e-6)"),
    ("mu, v = h.chunk(2, 1); k = mu * mu; return k + v.exp() - v", "v = v.clamp_max(39)"),
    ("v = h + 1; return (2 * v).exp() - v", "v = v.clamp_max(39)"),
    ("return y.sin() * h.sin() / h", "h = torch.where(h.abs() < 1e-6, 1e-6, h)"),
    ("return h * (y > 0) / y * y", "return h * (y > 0) / y.clamp_min(1e-6) * y"),
    ("return h / (y + y)", "return h / (y + y).clamp_min(1e-6)"),
    ("return h / (y * 1e-7)", "return h / (y * 1e-7).clamp_min(1e-12)"),
    ("return y / h", "return y / torch.where(h.abs() < 1e-6, 1e-6, h)"),
    ("z = h + 0; z /= y; return z", "z /= y.clamp_min(1e-6)"),
    ("return torch.div(h, other=y)", "return torch.div(h, other=y.clamp_min(1e-6))"),
    ("return h / y + h / y.sum()", "return h / y.clamp_min(1e-6) + h / y.sum().clamp_min(1e-6)"),
    ("return (h * h).sum(1) ** 0.5", "return (h * h).sum(1).clamp_min(1e-12) ** 0.5"),
    ("return torch.arccos(h.tanh())", "return torch.arccos(h.tanh().clamp(-1 + 1e-6, 1 - 1e-6))"),
    ("return h.bfloat16().tanh().atanh()", "return h.bfloat16().tanh().clamp(-1 + 1e-2, 1 - 1e-2).atanh()"),
    ("return h * (y.half() + 1e-8).log()", "return h * (y.half() + 1e-8).clamp_min(1e-3).log()"),
    ("return (h - y).exp()", "return (h - y).clamp_max(39).exp()"),
    ("return h * (y.half() * 3e3).sum()", "return h * (y.half().float() * 3e3).sum()"),
    (
        "return y * h.masked_fill(m, float('-inf')).softmax(1)",
        "return y * h.masked_fill(m, torch.finfo(h.dtype).min).softmax(1)",
    ),
    ("return h[m].mean()", "return (values := h[m]).sum() / max(values.numel(), 1)"),
    (
        "t = torch.where(m[:, 0], -100, 2); return 2 * F.cross_entropy(h, t)",
        'return 2 * (F.cross_entropy(h, t, reduction="sum") / (t != -100).sum().clamp_min(1))',
    ),
    (
        "d = torch.distributions.Normal(h, y, validate_args=True); return d.rsample()",
        "d = torch.distributions.Normal(h, y.clamp_min(1e-6), validate_args=True)",
    ),
]


@pytest.mark.parametrize(("body", "expected"), EDITS, ids=[body for body, _ in EDITS])
def test_the_edit_removes_the_finding_and_keeps_the_loss(tmp_path, body, expected):
    path = loss_file(tmp_path, body)
    text = path.read_text()
    report, before = analyze(path)
    diff = report.diff()
    assert alarms(report)
    assert [line[2:] for line in changed_lines(diff) if line[0] == "+"] == [expected]
    assert [each.name for each in tmp_path.iterdir()] == ["model.py"]
    assert path.read_text() == text
    apply(diff, tmp_path)
    report, after = analyze(path)
    assert report.ok, report
    if "rsample" not in body:
        torch.testing.assert_close(after, before, rtol=1e-2, atol=1e-4)


@pytest.mark.parametrize(
    "body",
    [
        "return h / (y * 1e-30)",  # every margin changes the example
        "return F.cross_entropy(h.masked_fill(m, -torch.inf), torch.full((4,), 5))",  # the label is masked
        "return torch.linalg.eigh(h @ h.T).eigenvectors.abs()",
    ],
)
def test_a_fix_that_changes_the_meaning_is_advice_only(tmp_path, body):
    report, _ = analyze(loss_file(tmp_path, body), confirm=True, budget=600)
    assert report.diff() == ""
    assert all(each.fix and not each.edit for each in alarms(report))
    assert alarms(report)


def test_an_edit_that_leaves_the_finding_or_brings_another_gives_way(tmp_path):
    report, _ = analyze(loss_file(tmp_path, "return torch.where(y > 0.01, h.exp(), 0)"))
    assert "+    return torch.where(y > 0.01, h.clamp_max(39).exp(), 0)" in report.diff()
    report, _ = analyze(loss_file(tmp_path, "e = (y * 100 - 90).clamp(min=-9).mul(10).exp(); return h * (e * e * e)"))
    assert [each.op for each in alarms(report)] == ["exp"]
    assert "clamp_max(20).exp()" in report.diff()


def test_each_hazard_of_a_line_is_shown_with_the_one_edit_that_mends_them_all(tmp_path):
    report, _ = analyze(loss_file(tmp_path, "return y.log() + (1 - y).log() + h / y.sum()"), confirm=True, budget=600)
    (log,), (div,) = ([each for each in report.findings if each.op == op] for op in ("log", "div"))
    underlined = {frame.text[slice(*frame.columns)] for frame in (log.frame, *(each.frame for each in log.also))}
    assert underlined == {"y.log()", "(1 - y).log()"} and not div.also
    assert log.edit == div.edit == report.diff() and report.diff().count("clamp_min") == 3
    (tmp_path / "report.json").write_text(report.to_json())
    assert "also on this line" in str(report) == str(fxnan.load_report(tmp_path / "report.json"))


def test_the_log_of_a_softmax_by_hand_gets_the_stable_form(tmp_path):
    report, _ = analyze(loss_file(tmp_path, "e = h.exp(); p = e / e.sum(1, keepdim=True); return y * p.log()"))
    assert "+    return y * h.log_softmax(1)" in report.diff()


def test_an_edit_that_a_later_one_makes_needless_is_dropped(tmp_path):
    report, _ = analyze(loss_file(tmp_path, "v = h + 1; s = (0.5 * v).exp(); return s + v.exp() - v"))
    assert changed_lines(report.diff()) == ["+ v = v.clamp_max(39)"]


def test_float32_for_one_statement_under_autocast_is_checked_after_the_block_has_ended(tmp_path):
    path = write(
        tmp_path / "model.py",
        """
        def loss(a, b):
            score = (a  # the left
                     @ b)
            return score.float().mean() / b.float().abs().sum()
        """,
    )
    pair, ranges = (torch.rand(2, 4), torch.rand(4, 2)), {"a": (0, 300), "b": (0, 300)}
    with torch.autocast("cpu", torch.float16):
        report = fxnan.analyze(load(path).loss, pair, ranges=ranges)
    apply(report.diff(), tmp_path)
    assert (
        "    with torch.autocast(a.device.type, enabled=False):\n"
        "        score = (a.float()  # the left\n"
        "                 @ b)\n"
        "    return score.float().mean() / b.float().abs().sum().clamp_min(1e-6)\n"
    ) in path.read_text()
    with torch.autocast("cpu", torch.float16):
        assert fxnan.analyze(load(path).loss, pair, ranges=ranges).ok


SOURCE = """import torch
\x0c
def loss(h, y, m):
\tgröße = "é"; ratio = (h  /  # why
\t\t(y   *   2))   # kept
\treturn ratio"""


@pytest.mark.parametrize("name", ["model.py", "a folder/my model.py", 'ünï"code.py'])
@pytest.mark.parametrize(("start", "newline"), [("", "\n"), ("\ufeff", "\r\n")])
def test_everything_else_in_the_file_survives(tmp_path, name, start, newline):
    path = tmp_path / name
    path.parent.mkdir(exist_ok=True)
    path.write_bytes((start + SOURCE.replace("\n", newline)).encode())
    apply(analyze(path)[0].diff(), tmp_path)
    expected = SOURCE.replace("*   2)", "*   2).clamp_min(1e-6)")
    assert path.read_bytes() == (start + expected.replace("\n", newline)).encode()


def test_a_stable_form_that_would_drop_a_comment_gives_way(tmp_path):
    path = loss_file(tmp_path, "return torch.log(  # keep me;     h.sigmoid())")
    apply(analyze(path)[0].diff(), tmp_path)
    assert "torch.log(  # keep me\n        h.sigmoid().clamp_min(1e-6))" in path.read_text()


@pytest.mark.parametrize(
    ("head", "expected"),
    [
        ("import torch as T\n", "T.nn.functional.logsigmoid(h)"),
        ("from torch.nn import functional as fn\n", "fn.logsigmoid(h)"),
        ("import torch\ntorch.ones(1)\nimport torch.nn.functional as F\n", "torch.nn.functional.logsigmoid(h)"),
        ("", "h.sigmoid().clamp_min(1e-6).log()"),
    ],
)
def test_the_edit_uses_the_files_own_imports(tmp_path, head, expected):
    assert expected in analyze(loss_file(tmp_path, "return h.sigmoid().log()", head=head))[0].diff()


def test_edits_reach_closures_decorated_functions_and_other_files(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    write(tmp_path / "far_helpers.py", "@torch.enable_grad()\ndef root(x):\n    return x.sqrt()\n")
    body = """
        from far_helpers import root

        def make(scale):
            return lambda h, y, m: root(h * h) + sum(scale * each.log() for each in y)

        loss = make(2)
    """
    path = write(tmp_path / "model.py", body)
    diff = analyze(path)[0].diff()
    assert [line for line in diff.splitlines() if line.startswith("+++")] == ["+++ far_helpers.py", "+++ model.py"]


def test_a_file_that_has_changed_since_its_import_gets_no_edit(tmp_path):
    path = loss_file(tmp_path, "return h / y")
    report, _ = analyze(path)
    path.write_text(path.read_text().replace("h / y", "y / y"))
    assert report.diff() == ""


def test_a_library_is_not_edited(tmp_path):
    report, _ = analyze(loss_file(tmp_path, "return h / y", "site-packages/model.py"))
    assert alarms(report)
    assert report.diff() == ""


def test_confirm_prints_the_edit_and_keeps_it_in_a_stored_copy(tmp_path):
    path = loss_file(tmp_path, "return h / y")
    report, _ = analyze(path, confirm=True, budget=600)
    lines = "  fix, checked (report.diff() has it):\n    - return h / y\n    + return h / y.clamp_min(1e-6)\n"
    assert lines in str(report)
    assert pickle.loads(pickle.dumps(report)).diff() == report.findings[0].edit == report.diff()
    with pytest.raises(fxnan.FxnanError, match="without its model"):
        pickle.loads(pickle.dumps(analyze(path)[0])).diff()


def test_edits_that_the_budget_left_unchecked_are_checked_by_diff(tmp_path):
    report, _ = analyze(loss_file(tmp_path, "return h / y"), confirm=True, budget=1e-9)
    assert report.findings[0].edit == ""
    assert "y.clamp_min(1e-6)" in report.diff()
