"""The range of each input: the one that the user declared, one seen in batches, or one widened from the example."""

import difflib
import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from fxnan import kinds
from fxnan.errors import InputError
from fxnan.guarantees import Guarantee
from fxnan.ranges.floats import nearest
from fxnan.ranges.promises import Promise, promise_of
from fxnan.ranges.range import EMPTY, INF, REALS, UNIT, Range, between, fault, join, range_of, stored

_DECLARE = "; declare it with ranges="


@dataclass(frozen=True)
class InputRange:
    range: Range
    example: Range
    declared: bool
    """Whether the user vouches for the range. A boolean input needs no declaration."""
    origin: str = "declared"
    promise: Promise | None = None
    guarantee: Guarantee | None = None


def input_ranges(
    inputs: Mapping[str, torch.Tensor], declared: Any, batches: Sequence[Mapping[str, torch.Tensor]] = ()
) -> dict[str, InputRange]:
    """A key of `declared` names one tensor, or a nested argument and so every tensor in it. `*` is any one part."""
    if not isinstance(declared, Mapping):
        raise InputError(f'ranges must be a dict such as {{"x": (0, 1)}}, not {type(declared).__name__}')
    said: dict[str, tuple[float, float] | Guarantee] = {}
    for key in sorted(declared, key=lambda key: (str(key).count("."), -str(key).count("*"))):  # the most specific wins
        names = [name for name in inputs if _covers(key, name)]
        if not names:
            raise InputError(_unknown_name(key, inputs))
        said |= dict.fromkeys(names, _checked(key, declared[key]))
    ranges = {}
    for name, tensor in inputs.items():
        given, seen = said.get(name), [batch[name] for batch in batches if name in batch]
        if isinstance(given, Guarantee):
            promise = promise_of(given, name, tensor)
            whole = stored(promise.range, tensor.dtype, assume_finite=True)
            example = whole if tensor.is_meta else range_of(tensor)
            ranges[name] = InputRange(whole, example, True, promise=promise, guarantee=given)
        elif given is None and seen and tensor.dtype != torch.bool:
            origin = f"seen in the example and {len(seen)} batch{'es' * (len(seen) > 1)}"
            ranges[name] = replace(_range_for(name, tensor, _hull(name, [*seen, tensor])), origin=origin)
        else:
            ranges[name] = _range_for(name, tensor, given)
    return ranges


def _covers(key: object, name: str) -> bool:
    wanted, parts = str(key).split("."), name.split(".")
    return len(wanted) <= len(parts) and all(each in ("*", part) for each, part in zip(wanted, parts, strict=False))


def _hull(name: str, tensors: Sequence[torch.Tensor]) -> tuple[float, float] | None:
    seen = [range_of(tensor) for tensor in tensors if not tensor.is_meta]
    for number, each in enumerate(seen):
        if each.nan or each.pos_inf:
            raise InputError(
                f"`{name}` already holds Inf or NaN in batch {number}; the fault is in the code that made it"
            )
    whole = join(EMPTY, *seen)
    return None if whole.is_empty else (whole.low, whole.high)


def _unknown_name(key: object, inputs: Mapping[str, torch.Tensor]) -> str:
    close = difflib.get_close_matches(str(key).lower(), inputs, n=1)
    hint = f"; did you mean {close[0]!r}?" if close else "."
    return f"ranges names {key!r}, which is not a tensor of the example{hint} The names are: {', '.join(inputs)}"


def _checked(key: str, given: Any) -> tuple[float, float] | Guarantee:
    if isinstance(given, type) and issubclass(given, Guarantee):
        raise InputError(f"ranges[{key!r}] is the class {given.__name__}; pass an instance, {given.__name__}(...)")
    return given if isinstance(given, Guarantee) else checked_pair(f"ranges[{key!r}]", given)


def checked_pair(name: str, pair: Any) -> tuple[float, float]:
    def is_number(bound: Any) -> bool:
        is_scalar = isinstance(bound, numbers.Real) or (isinstance(bound, torch.Tensor) and bound.numel() == 1)
        return is_scalar and not math.isnan(bound)

    if not (isinstance(pair, tuple | list) and len(pair) == 2 and all(map(is_number, pair))):
        raise InputError(f"{name} must be two numbers, (low, high), not {pair!r}")
    low, high = map(float, pair)
    if low > high:
        raise InputError(f"{name} has low > high: {low:g} > {high:g}; did you mean ({high:g}, {low:g})?")
    return low, high


def _range_for(name: str, tensor: torch.Tensor, bounds: tuple[float, float] | None) -> InputRange:
    dtype = tensor.dtype
    if tensor.is_meta:
        whole = stored(between(*bounds) if bounds else REALS, dtype, assume_finite=True)
        return InputRange(whole, whole, bounds is not None, "declared" if bounds else "it has no values" + _DECLARE)
    example = range_of(tensor)
    if example.pos_inf:  # only -inf makes a mask
        arrived = fault(kinds.ARRIVED)
        example = example._replace(pos_inf=arrived, neg_inf=example.neg_inf and arrived)
    if bounds is None:
        finite = UNIT if dtype == torch.bool else _widened(example)
    else:
        low, high = (nearest(b, dtype) for b in bounds) if dtype.is_floating_point else bounds
        # A -inf in the example is a mask, and the range speaks of the other values.
        if example.low < low or example.high > high or (example.pos_inf and high < INF):
            raise InputError(
                f"the example's `{name}` is in {example}, outside its declared range [{bounds[0]:g}, {bounds[1]:g}]"
            )
        finite = between(low, high)
    if not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool):
        finite = finite.within(float(torch.iinfo(dtype).min), float(torch.iinfo(dtype).max))
    whole = example.with_finite(stored(finite, dtype, assume_finite=True))
    origin = "declared" if bounds else "widened from the example" + _DECLARE
    return InputRange(whole, example, bounds is not None or dtype == torch.bool, origin)


def _widened(example: Range) -> Range:
    """Zero, and twice the example's extent. Values inside [-1, 1] are taken to be meant so, as labels and masks are."""
    size = 1.0 if example.magnitude <= 1 else _round_up(2 * example.magnitude)
    if example.dtype.is_floating_point or example.dtype.is_complex:
        return between(-size if example.low < 0 else 0.0, size)
    return between(min(example.low, 0.0), 1.0 if example.high <= 1 else _round_up(2 * example.high))


def _round_up(number: float) -> float:
    """The next of 1, 2, 5, 10, 20 and so on."""
    if number > 1e300:
        return INF
    decade = 10.0 ** math.floor(math.log10(number))
    return next(step * decade for step in (1, 2, 5, 10) if step * decade >= number)
