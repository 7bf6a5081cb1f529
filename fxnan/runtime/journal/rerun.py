"""Make the calls of a journal again."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from fxnan._torch import autograd
from fxnan._torch.interception import choosing_kernels, is_replica_plumbing, kernel_choice
from fxnan._torch.modules import uncompiled, unwrapped
from fxnan._torch.ops import tree_map_only
from fxnan._torch.weak import Ref
from fxnan.graph.devices import current_autocast, under_autocast
from fxnan.graph.generators import drawing_from
from fxnan.graph.nested import map_tensors, named_tensors
from fxnan.graph.sites import called_from, caller_among
from fxnan.runtime.journal.entries import Call, Nested, NotedTensor

Values = dict[NotedTensor, torch.Tensor]


class OtherPath(RuntimeError):
    """Python read another value than it did at first, so the script need not go on as the journal does."""


class _Updating(Exception):
    """Ends a unit that is a whole step, before its optimizer moves a weight."""


def results_of(calls: Sequence[Call], given: Values, wanted: Sequence[NotedTensor], reseeds: bool = True) -> Any:
    """The `given` values stand in for every result that none of the calls makes."""
    results: dict[Call, list[torch.Tensor]] = {}
    given, last_use = dict(given), {value.call: call for call in calls for value in call.operands}
    strays = {value: tensor for value in given if (tensor := value.kept) is not None and tensor.grad_fn is not None}
    kept = {value.call for value in wanted}

    def resolved(value: NotedTensor) -> torch.Tensor:
        return given[value] if value in given or value.call is None else results[value.call][value.position]

    for call in calls:
        args, kwargs = arguments_of(call, resolved)
        own = {value: tensor for value, tensor in strays.items() if made_by(call, tensor)}
        with _Strays(call, own, given) if own else contextlib.nullcontext():
            result = _run(call, args, kwargs, reseeds=reseeds)
        if call.read is not None and (isinstance(call.read, bool) or not call.is_derived) and result != call.read:
            raise OtherPath("the script has read a value here, and would now get another")
        is_distribution = isinstance(result, torch.distributions.Distribution) and not call.is_unit
        made = [result] if is_distribution else named_tensors(result).values()
        results[call] = [*made, *map(resolved, call.written[:1])]
        for maker in {value.call for value in call.operands} - kept:
            if maker is not None and last_use[maker] is call and not call.written:
                results.pop(maker, None)
    return list(map(resolved, wanted))


def arguments_of(call: Call, tensor_for: Callable[[NotedTensor], Any]) -> tuple[Any, dict[str, Any]]:
    def rebuilt(argument: NotedTensor | Nested | Ref[Any]) -> Any:
        if isinstance(argument, Ref):
            return argument()
        if isinstance(argument, NotedTensor):
            return tensor_for(argument)
        return map_tensors(lambda name, _: tensor_for(argument.values[name]), argument.template)

    args, kwargs = tree_map_only((NotedTensor, Nested, Ref), rebuilt, (call.args, call.kwargs))
    return args, kwargs


def made_by(call: Call, tensor: torch.Tensor) -> bool:
    """Tell whether a tensor with a gradient comes from inside a unit, as when a hook or an attribute kept it."""
    return tensor.grad_fn is not None and autograd.sequence_number(tensor.grad_fn) in call.numbers


def _run(call: Call, args: Any, kwargs: Any, *, reseeds: bool) -> Any:
    if is_replica_plumbing(call.function):
        return args[1:]
    with contextlib.ExitStack() as conditions:
        conditions.enter_context(torch.set_grad_enabled(call.has_gradients))
        if (call.autocast or {}) != current_autocast():
            conditions.enter_context(under_autocast(call.autocast or {}))
        if call.kernels is not None and call.kernels != kernel_choice():
            conditions.enter_context(choosing_kernels(call.kernels))
        if call.random is not None and reseeds:
            conditions.enter_context(drawing_from(call.random))
        if call.was_training is not None and call.function.training != call.was_training:
            for module in call.function.modules():  # a pass on a device may be judged after the next `train()`
                conditions.callback(setattr, module, "training", module.training)
                module.training = call.was_training
        if not call.has_ended:
            conditions.enter_context(contextlib.suppress(_Updating))
            conditions.enter_context(register_optimizer_step_pre_hook(_stop))
        return called_from(caller_among(call.positions), _alone(call.function), args, kwargs)


def _alone(function: Any) -> Any:
    """Leave DDP out, since the other ranks are not running this."""
    return unwrapped(function) if isinstance(uncompiled(function), nn.parallel.DistributedDataParallel) else function


@autograd.untraced
def _stop(*_: Any) -> None:
    raise _Updating


class _Strays(TorchFunctionMode):
    """Finds again each tensor that a unit made and did not return, by the place of its autograd node."""

    def __init__(self, call: Call, strays: Values, found: Values) -> None:
        super().__init__()
        self._wanted = {_place(tensor, call.numbers.start): value for value, tensor in strays.items()}
        self._first, self._found = autograd.next_sequence_number(), found

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        for tensor in named_tensors(result).values():
            if (value := self._wanted.get(_place(tensor, self._first))) is not None:
                self._found[value] = tensor
        return result


def _place(tensor: torch.Tensor, first: int) -> object:
    node = tensor.grad_fn
    return node and (autograd.sequence_number(node) - first, node.name(), tensor.output_nr, tensor.shape)
