"""A rule for each op, by family. Importing this package fills the registry."""

from fxnan.ranges.rules import (
    activations,
    attention,
    basic,
    checks,
    factories,
    linear,
    logic,
    losses,
    movement,
    norms,
    reductions,
    transcendental,
)

__all__ = [
    "activations",
    "attention",
    "basic",
    "checks",
    "factories",
    "linear",
    "logic",
    "losses",
    "movement",
    "norms",
    "reductions",
    "transcendental",
]

UNREPEATABLE = frozenset({*factories.UNINITIALISED, "aten::as_strided"})
"""Ops without PyTorch's tag for random ones whose result still does not follow from their operands' values."""
