"""Run a step on the user's own model, and put back everything that it changed."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fxnan._torch.autograd import Storage, base_of, is_transformed, set_version, storage_of, version_of
from fxnan._torch.modules import state_tables
from fxnan._torch.ops import DispatchMode, Op, outside_modes, written_tensors
from fxnan.graph.aliases import Layout, tensors_in
from fxnan.graph.generators import drawing_from, random_state
from fxnan.graph.holdings import holdings, restorer

Launch = Callable[[Op, Any, Any], Any]
"""Runs an op on its arguments and keywords."""


def launch_plainly(op: Op, args: Any, kwargs: Any) -> Any:
    return op(*args, **kwargs)


class Undo(DispatchMode):
    """Copies a tensor from before the step only when an op is about to write to it."""

    def __init__(self) -> None:
        super().__init__()
        self.outside: dict[int, torch.Tensor] = {}
        """The tensors from before the step that it has used."""
        self.launch: Launch = launch_plainly
        """Runs each op. A second dispatch mode for that would be slow."""
        self._made: set[Storage] = set()
        self._known: set[Storage] = set()
        self._copied: set[tuple[Storage, Layout]] = set()
        self._data: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._actions: list[Callable[[], object]] = []

    def __torch_dispatch__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for tensor in tensors_in((args, kwargs)):
            if id(base_of(tensor)) not in self.outside and storage_of(tensor) not in self._made:
                self.keep_tensor(tensor)
        for tensor in written_tensors(op, args, kwargs):
            key = storage_of(tensor), Layout.of(tensor)
            if key[0] not in self._made and key not in self._copied:
                self._copied.add(key)
                self._data.append((tensor.detach(), tensor.clone()))
        result = self.launch(op, args, kwargs)
        for tensor in tensors_in(result):
            if (storage := storage_of(tensor)) not in self._known:
                self._made.add(storage)
        return result

    def made(self, tensor: torch.Tensor | None) -> bool:
        """Whether the step made the tensor."""
        return tensor is not None and storage_of(tensor) in self._made

    def written(self) -> list[torch.Tensor]:
        """The tensors from before the step that it has written to."""
        return [tensor for tensor, _ in self._data]

    def keep_tensor(self, tensor: torch.Tensor) -> None:
        if id(tensor) in self.outside:
            return
        self.outside[id(tensor)] = tensor
        self._known.add(storage_of(tensor))
        version, data, trainable = version_of(tensor), tensor.data, tensor.requires_grad
        is_leaf = tensor.is_leaf
        gradient = tensor.grad if is_leaf else None

        def restore() -> None:
            if storage_of(tensor) != storage_of(data) or Layout.of(tensor) != Layout.of(data):
                tensor.data = data
            if is_leaf and tensor.requires_grad != trainable:
                # A buffer that was updated from an activation has also become part of the step's graph.
                tensor.requires_grad_() if trainable else tensor.detach_()
            if is_leaf and tensor.grad is not gradient:
                tensor.grad = gradient
            set_version(tensor, version)

        self._actions.append(restore)

    def keep_module(self, module: nn.Module) -> None:
        """Remember the attributes of one module, which a step may rebind or append to."""
        with outside_modes():
            for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
                if not is_transformed(tensor):  # `functional_call` has put it there for a while
                    self.keep_tensor(tensor)
        things = (*state_tables(module), *(each for _, each in holdings(module)))
        self._actions += filter(None, map(restorer, things))

    def keep_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        tables = (vars(optimizer), optimizer.state, *optimizer.state.values(), *optimizer.param_groups)
        self._actions += filter(None, map(restorer, tables))

    @contextlib.contextmanager
    def restoring(self) -> Iterator[None]:
        """On leaving, undo everything that has been noted, and every draw of a random number."""
        before_step = register_optimizer_step_pre_hook(lambda optimizer, *_: self.keep_optimizer(optimizer))
        try:
            with before_step, drawing_from(random_state()), self:
                yield
        finally:
            with torch.no_grad():
                for tensor, old in reversed(self._data):
                    tensor.copy_(old)
                for action in reversed(self._actions):
                    action()
