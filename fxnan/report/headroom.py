"""The table that `headroom` returns."""

from dataclasses import dataclass

from tabulate import tabulate

from fxnan.findings import Site
from fxnan.ranges.floats import CLOSE_TO_OVERFLOW, HALF_LIMIT
from fxnan.report.text import module_names, plain, where

_ROOMY_ROWS = 5


@dataclass(frozen=True, kw_only=True)
class ModulePeak(Site):
    """The largest float16 value that a module's own ops would make, and the op and line that make it."""

    peak: float
    op: str

    @property
    def headroom(self) -> float:
        """How many times the peak fits below 65504."""
        return HALF_LIMIT / self.peak if self.peak else float("inf")


@dataclass(frozen=True, kw_only=True, repr=False)
class Headroom:
    """How close each module comes to the limit of float16. `print` it."""

    modules: list[ModulePeak]
    """The largest peak first."""
    subject: str

    @property
    def keep_float32(self) -> list[str]:
        """The modules that overflow. The model's own `forward` is ""."""
        return [row.module for row in self.modules if row.headroom < 1]

    @property
    def ok(self) -> bool:
        return not self.keep_float32

    def __repr__(self) -> str:
        tight = sum(row.peak > CLOSE_TO_OVERFLOW for row in self.modules)
        shown = self.modules[: tight + _ROOMY_ROWS]
        rows = [
            [
                plain(row.module or "(the model)"),
                f"{row.peak:,.0f}" if 10 <= row.peak < 1e9 else f"{row.peak:.2g}",
                f"{row.headroom:.2g}x" if row.headroom < 10 else f"{row.headroom:,.0f}x",
                _state(row),
                plain(row.op),
                plain(where(row.frame)),
            ]
            for row in shown
        ]
        verdict = (
            "fits in float16"
            if self.ok
            else f"overflows float16 in {len(self.keep_float32)} of {len(self.modules)} modules"
        )
        blocks = [plain(f"fxnan: {self.subject}: {verdict}")]
        blocks.append(tabulate(rows, ["module", "peak", "headroom", "", "op", "line"], disable_numparse=True))
        if more := len(self.modules) - len(shown):
            blocks[-1] += f"\nand {more} more, with smaller peaks"
        if not self.ok:
            names = module_names(self.keep_float32) + ["the model's own forward"] * ("" in self.keep_float32)
            blocks.append("\n".join(["keep in float32:", *(f"  - {plain(name)}" for name in names)]))
        return "\n\n".join(blocks)


def _state(row: ModulePeak) -> str:
    return "overflows" if row.headroom < 1 else "tight" if row.peak > CLOSE_TO_OVERFLOW else ""
