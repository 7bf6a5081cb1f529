"""The functions that users gave to stand for their own ops, and the check that they do."""

from collections.abc import Callable
from typing import Any

import torch

from fxnan.errors import InputError

REFERENCES: dict[str, Callable[..., Any]] = {}
"""By the op's qualified name."""
_TOLERANCE = 1e-2


def check_agreement(name: str, parts: list[Any], outputs: list[Any]) -> None:
    """Raise unless the function's results are the op's, as far as both are finite."""

    def shapes(values: list[Any]) -> list[Any]:
        return [list(value.shape) if isinstance(value, torch.Tensor) else type(value).__name__ for value in values]

    if shapes(parts) != shapes(outputs):
        raise InputError(f"the rule for {name} gives shapes {shapes(parts)}, and the op gives {shapes(outputs)}")
    for part, output in zip(parts, outputs, strict=True):
        if isinstance(output, torch.Tensor) and output.numel() and not output.is_meta and not output.is_complex():
            both = part.isfinite() & output.isfinite()
            ours, theirs = (torch.where(both, each, 0).cpu().double() for each in (part, output))
            if (error := float((ours - theirs).abs().max())) > _TOLERANCE * (float(theirs.abs().max()) + _TOLERANCE):
                raise InputError(f"the rule for {name} does not compute what the op does: they differ by {error:.3g}")
