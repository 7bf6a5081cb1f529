"""`register_rule`: teach the analysis an op of your own."""

from collections.abc import Callable
from typing import Any

from fxnan._torch.ops import find_op, qualified_name
from fxnan.errors import InputError
from fxnan.graph.references import REFERENCES
from fxnan.ranges.evaluate import from_operands
from fxnan.ranges.inputs import checked_pair
from fxnan.ranges.range import Range, between
from fxnan.ranges.registry import RULES, Rule
from fxnan.ranges.value import Value


def register_rule(
    op: Any, *, like: Callable[..., Any] | None = None, bounds: tuple[float, float] | None = None
) -> None:
    """Give a rule to an op that reports list as unchecked. A second call for the same op replaces the first.

    Args:
        op: The result of `torch.library.custom_op`, a member of `torch.ops`, or a name such as "mylib::blur".
        like: A function of the op's arguments that computes the same with ordinary PyTorch ops. It is analysed in the
            op's place, and compared with the op on the example.
        bounds: Or `(low, high)`: your word that finite operands give finite results in that range. Reports print it
            as an assumption. A bound may be infinite.

    Raises:
        InputError: The op does not exist, or has a rule of fxnan's own; or not exactly one of the two was given.
    """
    if (found := find_op(op)) is None:
        raise InputError(f'op must be a registered PyTorch op, or the name of one such as "mylib::blur", not {op!r}')
    name = qualified_name(found)
    if name in RULES and RULES[name].family:
        raise InputError(f"{name} already has a rule of fxnan's own")
    if (like is None) == (bounds is None):
        raise InputError("give either like= or bounds=")
    if like is not None and not callable(like):
        raise InputError(f"like must be callable, not {type(like).__name__}")
    bounded = None if bounds is None else _bounded(between(*checked_pair("bounds", bounds)))
    RULES.pop(name, None)
    REFERENCES.pop(name, None)
    if like is not None:
        REFERENCES[name] = like
    if bounded is not None:
        RULES[name] = bounded


def _bounded(result: Range) -> Rule:
    def function(out: Value, *args: Any, **kwargs: Any) -> Range:
        return from_operands(out, result)

    is_open = result.magnitude > 1e300
    words = f"gives finite results in {result} from finite operands, as registered"
    return Rule(function, saturates=not is_open, unbounded=is_open, assumes=words, repeatable=False)
