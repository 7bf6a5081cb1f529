"""Safe code stays safe however it is spelled, and its unsafe twin stays unsafe.

A template is code in which `add(a, b)`, `square(a)` and the like stand for any of their spellings. Hypothesis picks one
for each use, and passes the operands through views and casts that change nothing.
"""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings, strategies as st

import fxnan
from tests.lines import alarms
from tests.soundness import violations

pytestmark = pytest.mark.filterwarnings("ignore")


def filled(like, number):
    return number if torch.is_tensor(number) else torch.full_like(like, number)


SPELLINGS = {
    "add": [lambda a, b: a + b, lambda a, b: b + a, lambda a, b: a.add(filled(a, b))],
    "sub": [lambda a, b: a - b, lambda a, b: -b + a, lambda a, b: a + -b, lambda a, b: filled(b, a).sub(b)],
    "mul": [lambda a, b: a * b, lambda a, b: b * a, lambda a, b: filled(b, a).mul(b)],
    "square": [lambda a: a * a, lambda a: a**2, torch.square, lambda a: a.pow(2.0)],
    "root": [torch.sqrt, lambda a: a**0.5],
    "larger": [
        lambda a, b: torch.maximum(a, filled(a, b)),
        lambda a, b: torch.max(filled(a, b), a),
        lambda a, b: a.clamp(min=b),
        lambda a, b: a.clamp_min(b),
        lambda a, b: torch.where(a > b, a, b),
    ],
    "smaller": [torch.minimum, lambda a, b: b.clamp(max=a), lambda a, b: torch.where(a >= b, b, a)],
    "top": [lambda a: a.amax(1, keepdim=True), lambda a: a.max(1).values[:, None], lambda a: a.T.amax(0).view(-1, 1)],
    "bottom": [lambda a: a.amin(1, keepdim=True), lambda a: a.min(-1, True).values],
    "total": [lambda a: a.sum(1, keepdim=True), lambda a: a.sum(-1).unsqueeze(1)],
    "same": [lambda a: a, torch.clone, lambda a: a.T.T, lambda a: a.flatten().view(a.shape), lambda a: a[None][0]],
}
AVERAGES = [lambda a: a.mean(1), lambda a: a.sum(1) / 4, lambda a: 0.25 * a.sum(1), lambda a: F.avg_pool1d(a[None], 4)]
NAMES = {
    "torch": torch,
    "F": F,
    "length": lambda a: a.norm(dim=1, keepdim=True),
    "blur": lambda a: F.conv1d(F.pad(a[:, None], (1, 1), mode="reflect"), torch.tensor([[[0.25, 0.5, 0.25]]])),
}

# x and y lie in [-100, 100], and s and t in [0, 1]. Each entry has the safe code, and the edit that makes it unsafe.
TEMPLATES = {
    "log-sum-exp of three": (
        "m = larger(larger(x, y), s); r = add(add(sub(x, m).exp(), sub(y, m).exp()), sub(same(s), m).exp()).log()",
        ("sub(y, m)", "sub(s, m)"),
    ),
    "running softmax": (
        "x = larger(x, t); m = larger(x, y); r = 1 / add(mul(sub(x, m).exp(), add(s, 1)), sub(y, m).exp())",
        ("add(s, 1)", "s"),
    ),
    "blend from one end": ("r = root(add(s, mul(t, sub(s.T, same(s)))))", ("same(s)", "t.T")),
    "blend of two shares": ("r = add(mul(t, s + 1), mul(sub(1, same(t)), s.T + 1)).log()", ("same(t)", "t.T")),
    "variance": ("r = root(add(sub(average(square(s)), square(average(same(s)))), 1e-4))", ("same(s)", "t")),
    "local variance": (
        "r = add(sub(blur(blur(square(s))[:, 0]), square(blur(blur(s)[:, 0]))), 1e-4).log()",
        ("1e-4", "0"),
    ),
    "over a floored norm": ("r = (0.999 * (x / larger(length(same(x)), 1e-8))).acos()", ("same(x)", "x.T")),
    "over a root of squares": ("r = (0.999 * (x / root(add(total(square(same(x))), 1e-8)))).acos()", ("same(x)", "y")),
    "times an inverse root": (
        "r = (0.999 * mul(x, add(total(square(same(x))), 1e-8).rsqrt())).acos()",
        ("0.999", "1.1"),
    ),
    "shift after indexing": ("z = x[y.argmax(1)]; r = sub(z, top(same(z))).exp()", ("same(z)", "z.T")),
    "shift after slicing": ("z = x[:, 1:]; r = sub(z, top(same(z))).exp()", ("same(z)", "x[:, :3]")),
    "logaddexp": ("r = sub(smaller(x, y), larger(same(x), y)).exp() + torch.logaddexp(x, y)", ("same(x), y", "s, t")),
    "discriminant": (
        "b = 0.1 + 1.8 * s; r = add(square(b), mul(mul(4, sub(1, same(b))), t)).log()",
        ("mul(4,", "mul(5,"),
    ),
    "within the spread": (
        "d = sub(top(s), bottom(s)); r = (sub(s[:, :1], s[:, 1:2]) / torch.where(d == 0, 1.0, d)).acos()",
        ("s[:, 1:2]", "t[:, 1:2]"),
    ),
    "Jaccard's union": (
        "z = s.gather(1, x.argsort(1)); r = 1 / add(total(z), sub(1, same(z)).cumsum(1))",
        ("same(z)", "t"),
    ),
    "overlap written by a mask": (
        "k = x > 0; o = torch.zeros_like(s); o[k] = smaller(s, t)[k]; r = root(sub(same(s), o))",
        ("same(s)", "s.T"),
    ),
    "a column of ones": (
        "z = s @ (t.T @ F.pad(x, (0, 1), value=1.0)); r = z[:, :-1] / add(z[:, -1:], 1e-15)",
        ("z[:, -1:]", "z[:, :1]"),
    ),
    "a zero among the scores": (
        "r = root(torch.cat([x.masked_fill(y > 0, -1e30), torch.zeros(4, 1)], 1).logsumexp(1))",
        ("torch.zeros(4, 1)", "y"),
    ),
    "determinant near the identity": (
        "a = F.pad(torch.eye(2) + 0.003 * x[:2, :2], (0, 1, 0, 1)); a[2, 2] = 1; "
        "r = 1 / mul(a[0], torch.linalg.cross(a[1], a[2])).sum()",
        ("0.003", "0.006"),
    ),
}
RANGES = {"x": (-100, 100), "y": (-100, 100), "s": (0, 1), "t": (0, 1)}


def spelled(code, chooser):
    """The first call draws the spellings, and later calls repeat them."""
    average, drawn = chooser.choice(AVERAGES), []

    def function(x, y, s, t):
        replay = iter(list(drawn))

        def any_of(options):
            def call(*args):
                if (chosen := next(replay, None)) is None:
                    drawn.append(chosen := chooser.choice(options))
                return chosen(*args)

            return call

        names = NAMES | {name: any_of(options) for name, options in SPELLINGS.items()}
        names |= {"x": x, "y": y, "s": s, "t": t, "average": average}
        exec(code, names)
        return names["r"]

    return function


def corners(seed):
    generator = torch.Generator().manual_seed(seed)
    ends = (torch.rand(4, 4, 4, generator=generator) * 3 - 1).clamp(0, 1)
    return 200 * ends[0] - 100, 200 * ends[1] - 100, ends[2], ends[3]


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_spelling_gets_the_same_verdict(name, long):
    safe, edit = TEMPLATES[name]

    @settings(
        derandomize=True,
        deadline=None,
        database=None,
        max_examples=100 if long else 8,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.randoms(use_true_random=True), st.integers(0, 2**16))
    def check(chooser, seed):
        args = corners(seed)
        for code in (safe, safe.replace(*edit)):
            function = spelled(code, chooser)
            assert not violations(function, args, RANGES)
            assert bool(alarms(fxnan.analyze(function, args, ranges=RANGES, confirm=False))) == (code != safe), code

    check()
