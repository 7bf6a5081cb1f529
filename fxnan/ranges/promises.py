"""Turn a guarantee into facts for the analysis and into extreme inputs for the probes, once the example obeys it."""

import math
from dataclasses import dataclass

import torch

from fxnan.errors import InputError
from fxnan.guarantees import Boxes, Guarantee, Labels, Mask, TokenIds
from fxnan.ranges.floats import dtype_name, format_of
from fxnan.ranges.range import Range, between, exactly, join, stored
from fxnan.ranges.value import Some

Extreme = tuple[str, torch.Tensor]
"""An input at the edge of what is allowed, after words that can follow "`x` is"."""


@dataclass(frozen=True)
class Promise:
    range: Range
    words: str
    """To follow "`x` holds"."""
    extremes: tuple[Extreme, Extreme, Extreme]
    """The emptiest, the lowest and the highest."""
    some: tuple[Some, ...] = ()
    gaps: dict[tuple[int, int], float] | None = None
    bounds: tuple[torch.Tensor, torch.Tensor] | None = None


def promise_of(guarantee: Guarantee, name: str, example: torch.Tensor) -> Promise:
    subject = _PromisedInput(guarantee, name, example)
    subject.require(example.layout == torch.strided and not example.is_complex(), "is sparse or complex")
    match guarantee:
        case Mask():
            return _mask(guarantee, subject)
        case Boxes():
            return _boxes(guarantee, subject)
        case TokenIds(vocabulary, pad=None):
            return _classes(subject, vocabulary, 0, 0, set(), f"token ids below {vocabulary}")
        case TokenIds(vocabulary, pad=int(pad)):
            words = f"token ids below {vocabulary}, and each row has one that is not {pad}"
            return _classes(subject, vocabulary, pad, 1, subject.dims((-1,)), words)
    assert isinstance(guarantee, Labels)
    per_sample = math.prod(example.shape[1:]) > 1
    words = f"classes below {guarantee.classes} or {guarantee.ignore_index}"
    if guarantee.at_least:
        words += f", and each {'sample' if per_sample else 'batch'} has at least {guarantee.at_least} not ignored"
    dims = set(range(per_sample, example.dim()))
    return _classes(subject, guarantee.classes, guarantee.ignore_index, guarantee.at_least, dims, words)


@dataclass(frozen=True)
class _PromisedInput:
    guarantee: Guarantee
    name: str
    example: torch.Tensor

    def require(self, holds: bool | torch.Tensor, trouble: str) -> None:
        if not (holds if isinstance(holds, bool) else holds.is_meta or bool(holds.all())):
            raise InputError(f"the example's `{self.name}` {trouble}, so it does not fit {self.guarantee}")

    def dims(self, dims: tuple[int, ...]) -> set[int]:
        rank = self.example.dim()
        self.require(all(-rank <= dim < rank for dim in dims), f"has {rank} dimensions")
        return {dim % rank for dim in dims}

    def leading(self, dims: set[int], count: int) -> torch.Tensor:
        """True at the first `count` positions of each row."""
        shape = [size if dim in dims else 1 for dim, size in enumerate(self.example.shape)]
        self.require(count <= math.prod(shape), f"has rows of {math.prod(shape)} elements")
        return torch.arange(math.prod(shape), device="cpu").view(shape) < count

    def require_in_each(self, special: torch.Tensor, dims: set[int], count: int, noun: str) -> None:
        self.require(special.sum(sorted(dims)) >= count, f"has a row with fewer than {count} {noun}")

    def filled(self, number: float) -> torch.Tensor:
        return torch.full_like(self.example, number)

    def sparsest(self, leading: torch.Tensor, special: float, other: float) -> torch.Tensor:
        return self.filled(other).masked_fill(leading.to(self.example.device), special)

    def facts(self, dims: set[int], count: int, *cases: Range) -> tuple[Some, ...]:
        held = tuple(stored(case, self.example.dtype) for case in cases if not case.is_empty)
        return (Some(frozenset(dims), count, held, 0),) if count else ()


def _mask(mask: Mask, subject: _PromisedInput) -> Promise:
    example, keep, dims = subject.example, int(mask.keep), subject.dims(mask.dims)
    leading = subject.leading(dims, mask.at_least)
    subject.require((example == 0) | (example == 1), "holds values other than 0 and 1")
    subject.require_in_each(example == keep, dims, mask.at_least, "kept")
    bounds = None
    if mask.first:
        subject.require((example == keep) | ~leading.to(example.device), "has a row that starts masked")
        bounds = torch.where(leading, keep, 0).double(), torch.where(leading, keep, 1).double()
    kept, dropped = ((bool(n) if example.dtype == torch.bool else n) for n in (keep, 1 - keep))
    how_many = f"the first {mask.at_least}" if mask.first else f"at least {mask.at_least}"
    sparsest = f"{dropped} but for the first {mask.at_least} of each row", subject.sparsest(leading, keep, 1 - keep)
    return Promise(
        between(0.0, 1.0, 1.0),
        f"a mask, with {how_many} of each row along dim {mask.dim} equal to {kept}",
        (sparsest, sparsest, (f"all {kept}", subject.filled(keep))),
        subject.facts(dims, mask.at_least, exactly(keep)),
        bounds=bounds,
    )


def _classes(subject: _PromisedInput, count: int, skipped: int, at_least: int, dims: set[int], words: str) -> Promise:
    """Values below `count` or equal to `skipped`, with `at_least` in each row that are not `skipped`."""
    example = subject.example
    subject.require(not example.is_floating_point() and example.dtype != torch.bool, f"is {dtype_name(example.dtype)}")
    limits, wide = torch.iinfo(example.dtype), example.long()
    subject.require(((wide >= 0) & (wide < count)) | (wide == skipped), "holds other values")
    leading = subject.leading(dims, at_least)
    subject.require_in_each(wide != skipped, dims, at_least, f"other than {skipped}")
    top = min(count - 1, limits.max)
    cases = between(0.0, min(top, skipped - 1)), between(max(skipped + 1, 0), top)
    whole = join(between(0.0, top), exactly(skipped)).within(limits.min, limits.max)
    counted = join(*cases) if at_least else whole
    subject.require(not counted.is_empty, "has no class left")
    low, high = (int(max(end, 0)) for end in (counted.low, min(counted.high, top)))
    rest = skipped if whole.holds(skipped) else low
    emptiest = f"{rest} but for the first {at_least} of each row" if at_least else f"all {rest}"
    extremes = (
        (emptiest, subject.sparsest(leading, low, rest)),
        (f"all {low}", subject.filled(low)),
        (f"all {high}", subject.filled(high)),
    )
    return Promise(whole, words, extremes, subject.facts(dims, at_least, *cases))


def _boxes(boxes: Boxes, subject: _PromisedInput) -> Promise:
    example, low, high = subject.example, boxes.low, boxes.high
    subject.require(example.shape[-1:] == (4,), f"has shape {list(example.shape)}, with no last dimension of 4")
    subject.require((example >= low) & (example <= high), "has a corner outside the range")
    corners = (example if example.is_meta else example.cpu()).double()  # some devices have no float64
    sides = corners[..., 2:] - corners[..., :2]
    subject.require(sides >= boxes.side, f"has a box with a side below {boxes.side:g}")
    rounding = 2 * format_of(example.dtype).ulp * max(abs(low), abs(high))
    side = min(boxes.side + rounding if example.is_floating_point() else math.ceil(boxes.side), high - low)

    def all_from(start: float, end: float) -> Extreme:
        row = example.new_tensor([start, start, end, end])
        return f"all ({start:g}, {start:g}, {end:g}, {end:g})", row.expand_as(example).clone()

    return Promise(
        between(low, high),
        f"boxes in [{low:g}, {high:g}], with x2 - x1 and y2 - y1 at least {boxes.side:g}",
        (all_from(low, low + side), all_from(high - side, high), all_from(low, high)),
        gaps={(2, 0): boxes.side, (3, 1): boxes.side},
    )
