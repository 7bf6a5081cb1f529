"""What data can be said to guarantee, beyond an interval. Each is a value in `analyze(ranges=...)`."""

import math
import numbers
from dataclasses import KW_ONLY, dataclass

from fxnan.errors import InputError


@dataclass(frozen=True)
class TokenIds:
    """Ids from 0 to `vocabulary - 1`. With `pad`, each row along the last dimension has an id that is not `pad`."""

    vocabulary: int
    _: KW_ONLY
    pad: int | None = None

    def __post_init__(self) -> None:
        _check_count(self, "vocabulary", least=1 if self.pad is None else 2)
        if self.pad is not None and not (_is_whole(self.pad) and 0 <= self.pad < self.vocabulary):
            raise InputError(f"TokenIds: pad must be an id below {self.vocabulary}, not {self.pad!r}")


@dataclass(frozen=True)
class Labels:
    """Classes from 0 to `classes - 1`, or `ignore_index`. Each sample has `at_least` labels that are not ignored.

    Where a sample has only one label, the count is that of the batch.
    """

    classes: int
    _: KW_ONLY
    ignore_index: int = -100
    at_least: int = 1

    def __post_init__(self) -> None:
        _check_count(self, "classes", least=1)
        _check_count(self, "at_least", least=0)
        if not _is_whole(self.ignore_index):
            raise InputError(f"Labels: ignore_index must be an integer, not {self.ignore_index!r}")


@dataclass(frozen=True, kw_only=True)
class Mask:
    """Only 0 and 1, or False and True. Each row along `dim` has `at_least` elements that equal `keep`.

    With `first`, those are the first of the row, as under right padding.
    """

    keep: bool = True
    dim: int | tuple[int, ...] = -1
    at_least: int = 1
    first: bool = False

    def __post_init__(self) -> None:
        _check_count(self, "at_least", least=0)
        for name in ("keep", "first"):
            if getattr(self, name) not in (0, 1):
                raise InputError(f"Mask: {name} must be True or False, not {getattr(self, name)!r}")
        if not (self.dims and all(map(_is_whole, self.dims))):
            raise InputError(f"Mask: dim must be an integer or a tuple of integers, not {self.dim!r}")

    @property
    def dims(self) -> tuple[int, ...]:
        return tuple(self.dim) if isinstance(self.dim, tuple | list) else (self.dim,)


@dataclass(frozen=True)
class Boxes:
    """Rows of (x1, y1, x2, y2) in [low, high], each at least `min_size` wide and tall.

    By default that is a ten-thousandth of `high - low`: sides much smaller can round to 0 when boxes are scaled.
    """

    low: float
    high: float
    _: KW_ONLY
    min_size: float | None = None

    def __post_init__(self) -> None:
        given = (self.low, self.high) if self.min_size is None else (self.low, self.high, self.min_size)
        if not all(isinstance(number, numbers.Real) and math.isfinite(number) for number in given):
            raise InputError(f"Boxes: low, high and min_size must be finite numbers, not {given}")
        if not 0 < self.side <= self.high - self.low:
            raise InputError(f"Boxes: no box with sides of {self.side:g} fits in [{self.low:g}, {self.high:g}]")

    @property
    def side(self) -> float:
        return (self.high - self.low) / 1e4 if self.min_size is None else self.min_size


Guarantee = TokenIds | Labels | Mask | Boxes


def _is_whole(number: object) -> bool:
    return isinstance(number, numbers.Integral) and not isinstance(number, bool)


def _check_count(guarantee: Guarantee, name: str, *, least: int) -> None:
    number = getattr(guarantee, name)
    if not _is_whole(number) or number < least:
        raise InputError(f"{type(guarantee).__name__}: {name} must be an integer of at least {least}, not {number!r}")
