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
        (lambda a, b: torch.exp(99 * a), "use (99 * a).clamp(max=79) as the exponent"),
        (lambda a, b: (200 * a).softmax(0).log(), "use log_softmax"),
        (lambda a, b: (-200 * a).exp().sum().log(), "use logsumexp"),
    ],
)
def test_the_fix_is_in_the_users_words_with_a_constant_for_the_dtype(function, fix):
    (finding,) = fxnan.analyze(function, (torch.full((3,), 0.5), torch.full((3,), 0.25)), confirm=False).findings
    assert finding.fix.startswith(fix)
