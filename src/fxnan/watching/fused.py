"""Keep `flex_attention` one kernel in a watched step, and on the tape as one op each way.

Run op by op, it would hold every score at once, and a long sequence would not fit in memory.
"""

from collections.abc import Callable
from typing import Any

import torch

from fxnan._torch import flex
from fxnan._torch.ops import outside_modes
from fxnan.watching.mode import Taping


def flex_attention() -> None:
    """Names the op on the tape."""


def taped_flex_attention(mode: Taping, fused: Any, *args: Any) -> Any:
    def taped(operands: Any, run: Callable[[], Any]) -> Any:
        with outside_modes():
            return mode.run_opaque(flex_attention, operands, run)

    backend, results = "inductor" if flex.was_compiled() else "eager", []

    def forward() -> torch.Tensor:
        """Only the first result is checked: the others are -inf for a row that the mask closes."""
        results.extend(flex.run_compiled(fused, backend, *args))
        return results[0]  # type: ignore[no-any-return]

    def backward(gradients: Any, incoming: Any) -> None:
        taped(incoming[:1], lambda: gradients)

    if (node := taped(args[:3], forward).grad_fn) is not None:
        node.register_hook(backward)
    return tuple(results)
