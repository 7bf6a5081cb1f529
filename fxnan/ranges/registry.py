"""The table of rules, and the decorators that fill it."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from fxnan._torch.ops import qualified_name
from fxnan.kinds.kind import Domain
from fxnan.ranges.range import Range

RuleFunction = TypeVar("RuleFunction", bound=Callable[..., Range | tuple[Range | None, ...]])


@dataclass(frozen=True)
class Rule:
    function: Callable[..., Any]
    pointwise: bool = False
    """It takes the op's arguments as ranges, already in the dtype that the op computes in."""
    moves: bool = False
    """Each element of the result is an element of an operand, or a fill value."""
    saturates: bool = False
    """Its result is bounded whatever its operands are."""
    unbounded: bool = False
    """It gives no bound on the result, which is assumed to stay finite."""
    assumes: str = ""
    """What the rule takes for granted, to follow the op's name among a report's assumptions."""
    complex: bool = False
    """It also holds for complex tensors. So does every rule that only moves elements."""
    repeatable: bool = True
    """The result follows from the operands' values, unless PyTorch tags the op as random."""
    scratch: tuple[int, ...] = ()
    """The results that only its own gradient reads, and that hold Inf or unwritten memory in a healthy step."""
    domain: Domain | None = None
    """Where the op is finite, if that is an interval of one operand."""
    family: str = ""
    """The module of fxnan that registered it, or "" for a user's rule."""


class _Namespace:
    """`aten.log` is "aten::log". Ops come and go between releases of PyTorch, and a name does not need its op."""

    def __init__(self, namespace: str) -> None:
        self.__namespace = namespace

    def __getattr__(self, name: str) -> str:
        return f"{self.__namespace}::{name}"


aten, prims = _Namespace("aten"), _Namespace("prims")
RULES: dict[str, Rule] = {}
COMPLEX = " (complex)"
"""Ends the name of a rule for complex tensors, so that no fact about real numbers is applied to its result."""
_ONLY_COMPLEX = {
    f"aten::{name}" for name in "view_as_real view_as_complex complex polar _fft_r2c _fft_c2c _fft_c2r".split()
}


def rule(*targets: Any, **traits: Any) -> Callable[[RuleFunction], RuleFunction]:
    """Register `function(out, *args, **kwargs)`. Tensors come as `Value`s; `out` has the result's shape and dtype.

    It returns the exact result, or one for each output. A target is an op or its qualified name.
    """

    def register(function: RuleFunction) -> RuleFunction:
        for name in map(qualified_name, targets):
            if name in RULES:
                raise ValueError(f"{name} already has a rule")
            RULES[name] = Rule(function, family=sys._getframe(1).f_globals["__name__"], **traits)
        return function

    return register


def pointwise(*targets: Any, **traits: Any) -> Callable[[RuleFunction], RuleFunction]:
    """Register `function(*args, **kwargs)` for an op that works element by element. Numbers come as `Range`s."""
    return rule(*targets, pointwise=True, **traits)


def on_complex(*targets: Any, **traits: Any) -> Callable[[RuleFunction], RuleFunction]:
    """Register a `rule` for calls with a complex operand or result."""
    return rule(*(qualified_name(target) + COMPLEX for target in targets), **traits)


def scratch_of(target: Any) -> tuple[int, ...]:
    found = RULES.get(qualified_name(target))
    return () if found is None else found.scratch


def domain_of(name: str) -> Domain | None:
    """By the op's name, with or without its namespace."""
    rules = (RULES.get(prefix + name) for prefix in ("", "aten::", "aten::special_"))
    return next((each.domain for each in rules if each is not None), None)


def has_rule(target: Any) -> bool:
    """An op that only takes complex tensors has only a rule for those."""
    name = qualified_name(target)
    return name in RULES or name in _ONLY_COMPLEX
