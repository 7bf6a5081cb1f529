"""Say how an optimizer came to spoil a weight, from what it has left behind."""

import math
from typing import Any

import torch
from torch.optim import Optimizer

from fxnan import kinds
from fxnan._torch.tensors import local
from fxnan.findings import Carrier, Event, Frame
from fxnan.graph.tensors import first_index
from fxnan.hazards.causes import number_text
from fxnan.ranges.floats import dtype_name, nearest
from fxnan.trace.scans import Extent


def update_event(
    optimizer: Optimizer, weight: torch.Tensor, name: str, stack: tuple[Frame, ...], is_prompt: bool, is_first: bool
) -> Event:
    """`is_prompt` says that nothing has run since the step, so that `.grad` is what the optimizer saw."""
    values, title = local(weight.detach()), type(optimizer).__name__
    index, fix = first_index(~values.isfinite()), kinds.UPDATE.fix
    whose = f"weight `{name}`" if name else "a weight"
    value = float(values[index].real)
    cause = f"{title}.step() wrote {number_text(value)} into {whose} at {list(index)}"
    arrived_in: Carrier | None = None
    gradient = weight.grad if is_prompt else None
    if gradient is not None and not local(gradient).isfinite().all():
        cause += ", from a gradient that was finite when backward() ended, and is not now"
        fix = "look at the code that changes the gradients between backward() and this line"
    else:
        group = next(group for group in optimizer.param_groups if any(own is weight for own in group["params"]))
        state = {key: local(kept) for key, kept in optimizer.state.get(weight, {}).items() if torch.is_tensor(kept)}
        moments = {key: tensor[index] for key, tensor in state.items() if tensor.shape == values.shape}
        facts = [f"{key}={moment.item():.3g}" for key, moment in moments.items()]
        facts += [f"{key}={float(group[key]):.3g}" for key in ("lr", "eps") if _is_number(group.get(key))]
        cause += ", although backward() left finite gradients" + (f" ({', '.join(facts)})" if facts else "")
        eps = group.get("eps")
        if isinstance(eps, float) and eps and weight.is_floating_point() and not nearest(eps, weight.dtype):
            cause += f"; eps is 0 in {dtype_name(weight.dtype)}"
            fix = "keep the weights in float32 and use autocast, or give the optimizer eps=1e-4"
        elif _is_number(rate := group.get("lr", 0.0)) and not math.isfinite(rate):
            cause += f"; the learning rate is {number_text(float(rate))}"
            fix = "mend the schedule that sets the learning rate, which may have run past its end or divided by 0"
        elif is_first and eps != 0 and any(moment.isnan() for moment in moments.values()):
            cause += "; its state held NaN before its first step in this run"
            arrived_in = "optimizer"
            fix = "mend the optimizer's state in the checkpoint, or resume with a fresh optimizer"
    if not is_prompt:
        cause += "; nothing else has written to the weight since, unless through `.data`"
    operands = (Extent(values).operand(value),)
    return _event(title, name, stack, cause=cause, fix=fix, operands=operands, index=index, arrived_in=arrived_in)


def state_event(optimizer: Optimizer, key: str, moment: torch.Tensor, name: str, stack: tuple[Frame, ...]) -> Event:
    """The weight of this name is finite, and the `moment` that the optimizer keeps for it is not."""
    values, title = local(moment.detach()), type(optimizer).__name__
    index, whose = first_index(~values.isfinite()), f"weight `{name}`" if name else "a weight"
    value = number_text(float(values[index].real))
    return _event(
        title,
        name,
        stack,
        cause=f"{title}'s `{key}` for {whose} holds {value} at {list(index)}, so that element can no longer learn",
        fix=f"clip the gradients, and look for what made one too large for this state in {dtype_name(values.dtype)}",
        reaches="the optimizer's state",
        spoiled=("optimizer",),
        index=index,
    )


def _event(title: str, name: str, stack: tuple[Frame, ...], **fields: Any) -> Event:
    place: dict[str, Any] = {"stack": stack, "module": name.rpartition(".")[0], "source": name or None}
    return Event(kind=kinds.UPDATE.name, phase="update", op=title, **place, **fields)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) or (isinstance(value, torch.Tensor) and value.numel() == 1)
