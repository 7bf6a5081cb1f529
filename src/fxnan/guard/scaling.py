"""Tell when a `backward()` belongs to a `GradScaler`, whose job it is to deal with an overflow."""

import gc
import weakref
from collections.abc import Iterator, Sequence

import torch
from torch.amp import GradScaler

from fxnan._torch.autograd import is_a_multiple
from fxnan.guard import deepspeed

_last_scales: "weakref.WeakKeyDictionary[GradScaler, float]" = weakref.WeakKeyDictionary()
_active: "weakref.WeakSet[GradScaler]" = weakref.WeakSet()


def loss_scale(roots: Sequence[torch.Tensor]) -> float:
    """The scale of the loss, or 1. Nothing leads from a loss to its scaler, so this searches: call it after a fault."""
    if (engine := deepspeed.engine_behind(roots)) is not None:
        return deepspeed.scale_of(engine)
    if not any(map(is_a_multiple, roots)):
        return 1.0
    found = (each for each in gc.get_referrers(*_family(GradScaler)) if issubclass(type(each), GradScaler))
    scales = {scaler: scaler.get_scale() for scaler in found if scaler.is_enabled()}
    # A scaler that is in use answers an overflow with another scale. One that was left lying about does not.
    if moved := [scaler for scaler, scale in scales.items() if _last_scales.get(scaler) != scale]:
        _active.clear()
        _active.update(moved)
    _last_scales.update(scales)
    return max([scales[scaler] for scaler in _active if scaler in scales] or scales.values(), default=1.0)


def _family(cls: type[GradScaler]) -> Iterator[type]:
    yield cls
    for subclass in cls.__subclasses__():
        yield from _family(subclass)
