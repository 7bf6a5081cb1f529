import pytest
import torch

import fxnan
from tests.lines import alarms
from tests.projects import load, write


@pytest.mark.parametrize(
    ("function", "fix"),
    [
        (lambda a, b: torch.log(a * b), "take the log of (a * b).clamp_min(1e-6)"),
        (lambda a, b: a.half().log(), "take the log of a.half().clamp_min(1e-3)"),
        (lambda a, b: a / 2 + b / a.sum(), "divide by a.sum().clamp_min(1e-6)"),
        (lambda a, b: 1 / b, "divide by b.clamp_min(1e-6)"),
        (lambda a, b: a.div(a - b), "divide by torch.where((a - b).abs() < 1e-6, 1e-6, (a - b))"),
        (lambda a, b: (a - b) ** 0.5, "use (a - b).clamp_min(1e-6) as the operand"),
        (lambda a, b: a.bfloat16().atanh(), "use a.bfloat16().clamp(-1 + 1e-2, 1 - 1e-2) as the operand"),
        (lambda a, b: torch.exp(99 * a), "keep (99 * a) below 79 by bounding what it is made from"),
        (
            lambda a, b: (c := 99 * a) * (c.exp() - c),
            "bound c once, where it is made, so that all its uses agree: c = c.",
        ),
        (
            lambda a, b: b.clamp(max=5) / b,
            "bound b once, where it is made, so that all its uses agree: b = b.clamp_min(",
        ),
        (lambda a, b: (a + 9) ** (70 * b), "keep the base at most 1 where the exponent is large"),
        (lambda a, b: 0 * a.masked_fill(b > 0.5, torch.inf), "leave the term out when its coefficient is 0"),
        (
            lambda a, b: a * a.masked_fill(b > 0.5, torch.inf),
            "clamp the infinite factor before the product: .clamp(max=",
        ),
        (lambda a, b: (200 * a).softmax(0).log(), "use log_softmax"),
        (lambda a, b: (-200 * a).exp().sum().log(), "use logsumexp"),
    ],
)
def test_the_fix_is_in_the_users_words_with_a_constant_for_the_dtype(function, fix):
    (finding,) = fxnan.analyze(function, (torch.full((3,), 0.5), torch.full((3,), 0.25)), confirm=False).findings
    assert finding.fix.startswith(fix)


def share(x):
    return (x[:, 0] / x.sum(1)).sum()


def test_advice_that_passes_the_checks_is_kept():
    (finding,) = fxnan.analyze(share, torch.rand(2, 3), ranges={"x": (0, 1)}).findings
    assert (finding.fix, finding.edit) == ("divide by x.sum(1).clamp_min(1e-6)", "")


def test_advice_that_would_change_a_healthy_result_gives_way_to_code_that_does_not():
    (finding,) = fxnan.analyze(share, torch.full((2, 3), 1e-9), ranges={"x": (0, 1)}).findings
    assert finding.fix == "write `return (x[:, 0] / x.sum(1).clamp_min(1e-12)).sum()`"


def test_where_no_code_passes_none_is_offered():
    (finding,) = fxnan.analyze(share, torch.full((2, 3), 1e-25), ranges={"x": (0, 1)}).findings
    assert "clamp" not in finding.fix and "must not be 0" in finding.fix


def test_advice_for_code_that_is_not_what_its_file_says_is_left_untested():
    def rewritten(x):
        assert x.dim() == 2  # pytest compiles this differently
        return (x[:, 0] / x.sum(1)).sum()

    (finding,) = fxnan.analyze(rewritten, torch.rand(2, 3), ranges={"x": (0, 1)}).findings
    assert finding.fix == "divide by x.sum(1).clamp_min(1e-6)"


def test_a_factor_in_a_recurrence_is_not_clamped():
    def scan(x):
        keep, state = x.exp(), x[0]
        for row in keep:
            state = row * state + 1
        return state.sum()

    report = fxnan.analyze(scan, -torch.rand(4, 3), ranges={"x": (-1, 100)})
    assert "make x negative where it is made" in report.findings[0].fix and report.diff() == ""


def test_equal_singular_values_get_no_clamp():
    (finding,) = fxnan.analyze(lambda x: torch.linalg.svd(x).U[0].sum(), torch.rand(3, 3, requires_grad=True)).findings
    assert "two of the values are equal" in finding.fix


@pytest.mark.parametrize("confirm", [None, True])
def test_samples_are_blamed_only_where_weights_are_not(tmp_path, confirm):
    library = """
        class Embed(nn.Linear):
            def forward(self, x, count):
                embedded = super().forward(x)
                embedded = embedded / embedded.norm(dim=1, keepdim=True)
                return embedded / count
    """
    model = load(write(tmp_path / "site-packages/embed.py", library)).Embed(3, 8)
    report = fxnan.analyze(model, (torch.rand(2, 3), torch.ones(2, 1)), confirm=confirm)
    by_norm, by_count = (finding.fix for finding in sorted(report.findings, key=lambda finding: finding.line))
    assert "comes from the weights" in by_norm and "samples" not in by_norm
    assert "drop or mend the samples" in by_count


@pytest.mark.parametrize("fused", [False, True])
def test_float16_weights_under_adam_are_a_finding(fused):
    def findings(dtype, **settings):
        model = torch.nn.Linear(4, 2, dtype=dtype)
        optimizer = torch.optim.AdamW(model.parameters(), fused=fused, **settings)
        return alarms(fxnan.analyze(model, torch.rand(3, 4, dtype=dtype), optimizer=optimizer))

    (finding,) = findings(torch.float16)
    assert finding.phase == "update" and finding.fix.startswith("keep the weights in float32")
    assert findings(torch.float16, eps=1e-4) == findings(torch.bfloat16) == []


def test_fused_adam_really_throws_a_float16_weight_far():
    weight = torch.zeros(1, dtype=torch.float16, requires_grad=True)
    optimizer = torch.optim.Adam([weight], lr=1e-3, fused=True)
    for gradient in (0.005, 0):
        weight.grad = torch.full_like(weight, gradient)
        optimizer.step()
    assert weight.abs() > 10
