"""The table of rules, and the decorators that fill it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from fxnan._torch.ops import qualified_name
from fxnan.ranges.range import Range

Function = TypeVar("Function", bound=Callable[..., Range | tuple[Range | None, ...]])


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


RULES: dict[str, Rule] = {}


def rule(*targets: Any, **traits: Any) -> Callable[[Function], Function]:
    """Register `function(out, *args, **kwargs)`. Tensors come as `Value`s; `out` has the result's shape and dtype.

    It returns the exact result, or one for each output. A target is an op or its qualified name.
    """

    def register(function: Function) -> Function:
        for name in map(qualified_name, targets):
            if name in RULES:
                raise ValueError(f"{name} already has a rule")
            RULES[name] = Rule(function, **traits)
        return function

    return register


def pointwise(*targets: Any, **traits: Any) -> Callable[[Function], Function]:
    """Register `function(*args, **kwargs)` for an op that works element by element. Numbers come as `Range`s."""
    return rule(*targets, pointwise=True, **traits)


def has_rule(target: Any) -> bool:
    return qualified_name(target) in RULES
