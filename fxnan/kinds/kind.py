"""What there is to say about a kind of fault, and about the values on which an op fails."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

KINDS: "dict[str, Kind]" = {}
"""Each kind by its name. The last two are what an audit calls unchecked places."""


@dataclass(frozen=True, eq=False)
class Kind:
    name: str
    title: str
    example: tuple[str, str]
    """Code with the fault, and with the fix. `x` is a batch of floats, `keep` its mask, and `labels` its classes."""
    fix: str
    """`{x}` is the operand as the user wrote it, `{eps}` a small constant that survives in its dtype."""
    subject: str = "the operand"
    trouble: str = ""
    """What is wrong with the subject's range, to follow "the operand is in [0, 1]: "."""
    need: str = ""
    """What the data has to obey, as advice for a line in a library."""
    raises: bool = False
    """PyTorch stops with an error, so the fault counts wherever the value would have gone."""
    magnitude: bool = False
    """The fault needs extreme values rather than a point outside the op's domain."""
    goal: Literal["edge", "overflow", "test", "singular"] = "edge"
    """What the search aims at: the edge of the op's domain, a huge result, a comparison, or a singular matrix."""
    edit: Literal["clamp", "mask", "count", "zero_infinity", "ridge", "swap", "widen", "none"] = "clamp"
    """The family of source edits to try. With "none" the cure changes the model's meaning, or lies in other code."""
    is_pole: bool = False
    """In a gradient or inside a larger op, it is reported as that op's own kind of fault."""

    def __post_init__(self) -> None:
        KINDS[self.name] = self

    @property
    def general_fix(self) -> str:
        return self.fix.format(x="x", eps="eps", limit=79, wider="float32")


@dataclass(frozen=True, eq=False)
class Domain:
    """The values that one operand of an op may take. Its rule, the search, the advice and the edits all read this."""

    kind: Kind
    low: float = -math.inf
    high: float = math.inf
    poles: Mapping[float, float] = field(default_factory=dict)
    """The points at which the op is infinite, each with that infinity. An exponential has them at infinity."""
    operand: int = 0

    @property
    def is_exponent(self) -> bool:
        return self.kind.goal == "overflow"

    @property
    def is_divisor(self) -> bool:
        """Only 0 is outside."""
        return self.low == -math.inf and not self.is_exponent

    @property
    def is_near_one(self) -> bool:
        """It has an edge at 1 or -1, where floats are coarse."""
        return 1 in (abs(self.low), abs(self.high))

    @property
    def harmless(self) -> str:
        """A value well inside."""
        return "0" if self.is_exponent else "2" if self.low == 1 else "0.5" if self.is_near_one else "1"

    def distance(self, x: Any) -> Any:
        """Of each element of a tensor from the values outside, where it is 0 or less."""
        return x.abs() if self.is_divisor else (x - self.low).minimum(self.high - x)

    def clamp(self, margin: str) -> str:
        """The method call that keeps a tensor inside by the margin. For an exponent, that is its limit."""
        if self.is_exponent:
            return f".clamp(-{margin}, {margin})" if -math.inf in self.poles else f".clamp_max({margin})"
        low = f"{self.low:g} + {margin}" if self.low and not self.is_divisor else margin
        return f".clamp_min({low})" if self.high == math.inf else f".clamp({low}, {self.high:g} - {margin})"
