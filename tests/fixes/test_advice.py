import pytest
import torch

import fxnan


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
