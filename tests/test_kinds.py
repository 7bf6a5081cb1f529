"""Each kind's example shows that kind, its fix shows none, and all that is said of an op's domain agrees."""

import ast
import math

import pytest
import torch
import torch.nn.functional as F

import fxnan
from fxnan._torch.ops import find_op
from fxnan.kinds.kind import KINDS
from fxnan.ranges.registry import RULES
from tests.projects import load

RANGES = {"x": (-100, 100), "labels": fxnan.Labels(8, at_least=0)}
NAMES = {"torch": torch, "F": F, "fxnan": fxnan, "inf": math.inf}
NAMES |= {"Normal": torch.distributions.Normal, "Adam": torch.optim.Adam}
DOMAINS = {name: rule.domain for name, rule in RULES.items() if rule.domain and name.startswith("aten::")}


@pytest.fixture(autouse=True)
def surroundings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save(torch.full((8,), math.nan), "has_nan.pt")
    with torch.library._scoped_library("mylib", "FRAGMENT") as library:
        for name, kernel in ("log", torch.log), ("blur", torch.sigmoid):
            library.define(f"{name}(Tensor x) -> Tensor")
            library.impl(name, lambda x, kernel=kernel: kernel(x.detach()), "CPU")
            library.impl(name, torch.library.fallthrough_kernel, "Autograd")
        yield
    RULES.pop("mylib::blur", None)


def kinds_in(code, *, before_training):
    *statements, last = ast.parse(code).body

    def step(x, keep, labels):
        names = NAMES | {"x": x, "keep": keep, "labels": labels}
        exec(compile(ast.Module(statements, []), "example", "exec"), names)
        result = eval(compile(ast.Expression(last.value), "example", "eval"), names)
        return x.sum() + (0 if result is None else result.float().mean())

    example = torch.randn(4, 8).requires_grad_(), torch.rand(4, 8) > 0.1, torch.tensor([0, 1, -100, 3])
    if before_training:
        report = fxnan.analyze(step, example, ranges=RANGES)
        return {each.kind for each in [*report.findings, *report.unchecked]}
    try:
        with fxnan.watch():
            step(*example).backward()
    except fxnan.NonFiniteError as error:
        return {error.event.kind}
    return set()


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_the_example_has_the_fault_and_its_fix_has_none(kind):
    before_training = kind.name not in ("non-finite-input", "non-finite-update", "non-finite-result")
    faulty, fixed = (kinds_in(code, before_training=before_training) for code in kind.example)
    assert kind.name in faulty and not fixed


@pytest.mark.parametrize("name", DOMAINS)
def test_a_domain_is_that_of_the_real_kernel(name):
    domain, op = DOMAINS[name], find_op(name)

    def result(x):
        others = {"aten::polygamma": [1], "aten::pow": [0.5]}.get(name, [torch.ones(())] * domain.operand)
        return op(*others, x) if domain.operand else op(x, *others)

    x = torch.tensor([-1e3, -2.0, -1.0, 0.0, 0.5, 1.0, 2.0, 1e3])
    assert not result(x).isfinite().all()
    assert result(eval("x" + domain.clamp("20" if domain.is_exponent else "1e-3"))).isfinite().all()
    assert result(torch.tensor(float(domain.harmless))).isfinite()
    assert domain.is_exponent or result(x)[domain.distance(x) > 0].isfinite().all()


def test_the_advice_and_the_edit_for_ndtri_clamp_both_ends(tmp_path):
    (path := tmp_path / "quantile.py").write_text(
        "import torch\n\ndef f(p):\n    return torch.special.ndtri(p).sum()\n"
    )
    report = fxnan.analyze(load(path).f, torch.rand(4) * 0.8 + 0.1)
    assert report.findings[0].fix == "use p.clamp(1e-6, 1 - 1e-6) as the operand"
    assert "ndtri(p.clamp(1e-6, 1 - 1e-6))" in report.diff()
