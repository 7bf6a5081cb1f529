"""No miss on random programs: if eager PyTorch fails inside the printed assumptions, the ranges alone say so."""

from collections import Counter

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fxnan
from tests.lines import alarms
from tests.ranges.programs import programs
from tests.soundness import violations

pytestmark = pytest.mark.filterwarnings("ignore")
ARITHMETIC = "add sub rsub mul div pow mm sum mean var std prod cumsum cumprod lerp hypot _to_copy linalg_vector_norm"
FUSED = ("backward", "layer_norm", "log_softmax", "lgamma", "digamma", "loss", "entropy")


class Overflows(TorchDispatchMode):
    """Notes whether a sum, a product or a quotient by a non-zero value overflowed. It knows nothing of fxnan."""

    seen = False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.overloadpacket.__name__.rstrip("_")
        operands = [each for each in tree_leaves(args) if torch.is_tensor(each) and each.is_floating_point()]
        is_clean = all(each.isfinite().all() for each in operands)
        has_pole = name in ("div", "pow", "lgamma", "digamma") and (torch.as_tensor(args[name == "div"]) == 0).any()
        result = op(*args, **kwargs or {})
        if is_clean and not has_pole and (name in ARITHMETIC.split() or any(word in name for word in FUSED)):
            results = [each for each in tree_leaves(result) if torch.is_tensor(each)]
            self.seen |= any((each.isinf() if name == "pow" else ~each.isfinite()).any() for each in results)
        return result


def fails_inside_the_assumptions(program, weight, args):
    with Overflows() as forward:
        loss = program.function(weight)(*args)
    with Overflows() as backward:
        leaves = weight, *args[:2]
        gradients = torch.autograd.grad(loss, leaves, allow_unused=True) if loss.requires_grad else ()
    if forward.seen and (program.uses_weight or program.has_pole):
        return False
    failed_backward = any(not each.isfinite().all() for each in gradients if each is not None)
    return not loss.isfinite() or (failed_backward and not backward.seen)


def searching(count):
    phases = [Phase.generate, Phase.shrink]
    return settings(
        derandomize=True,
        deadline=None,
        database=None,
        max_examples=count,
        phases=phases,
        suppress_health_check=list(HealthCheck),
    )


def test_every_failure_is_a_finding(long, record_property):
    """The analysis runs on the meta device, so that no finding can come from a failing example."""
    tally = Counter()

    @searching(5000 if long else 200)
    @given(programs)
    def search(program):
        draws = list(program.draws(6))
        weight, *args = (t.detach().to("meta").requires_grad_(t.requires_grad) for t in (draws[0][0], *draws[0][1]))
        report = fxnan.analyze(program.function(weight), tuple(args), ranges=program.ranges, confirm=False)
        fails = any(fails_inside_the_assumptions(program, *draw) for draw in draws)
        tally["fail" if fails else "warn" if alarms(report) else "safe"] += 1
        assert not report.unchecked and (alarms(report) or not fails)

    search()
    record_property("programs", dict(tally))
    print(dict(tally))
    assert min(tally["fail"], tally["safe"]) > tally.total() / 10  # both claims were really put to the test


def test_every_value_stays_inside_its_range(long):
    @searching(5000 if long else 200)
    @given(programs)
    def search(program):
        for weight, args in program.draws(2):
            assert not violations(program.function(weight), args, program.ranges)

    search()
