"""Follow the modules that a step calls, and name their tensors."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from fxnan._torch.autograd import running_node
from fxnan._torch.modules import owner_of
from fxnan.graph.holdings import holdings
from fxnan.graph.program import Program
from fxnan.graph.step import Role
from fxnan.graph.variables import Slot, tensors_near


class ModuleTracker:
    """The model may be any callable, so modules are also learned as they are called."""

    def __init__(self, program: Program, on_new: Callable[[nn.Module], None]) -> None:
        self._on_new = on_new
        self._thread = threading.get_ident()
        self._paths: dict[int, tuple[nn.Module, str]] = {}
        self._running: list[str] = []
        self.tensors: dict[int, tuple[Role, str]] = {
            id(weight): ("weight", name) for name, weight in program.loose_weights.items()
        }
        self._held: dict[str, torch.Tensor] = {}
        """The tensors in plain attributes and containers, as each module had them at first."""
        self._seen: set[int] = set()
        self._slots: list[Slot] = []
        """The same for closures, globals and classes."""
        for root, name in ((program.model, ""), (program.loss_fn, "loss_fn")):
            self._slots += tensors_near(root, self._seen)
            if (owner := owner_of(root)) is not None:
                self._learn(owner, name)

    @property
    def current(self) -> str:
        return self._running[-1] if self._running else ""

    def buffers(self) -> dict[str, torch.Tensor]:
        """The buffers that the modules hold now."""
        return {
            name: buffer
            for module, path in self._paths.values()
            for name, buffer in module.named_buffers(path, recurse=False)
        }

    def replaced(self) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
        """Each plain attribute or item that has been given another tensor: its name, the old one and the new one."""
        for module, path in self._paths.values() if self._held else ():
            for name, new in _held_tensors(module, path).items():
                if (old := self._held.get(name)) is not None and old is not new:
                    yield name, old, new
        yield from ((slot.name, slot.value, new) for slot, new in self._changed_slots())

    def _changed_slots(self) -> Iterator[tuple[Slot, torch.Tensor]]:
        for slot in self._slots:
            if isinstance(new := slot.get(), torch.Tensor) and new is not slot.value:
                yield slot, new

    def name_of_held(self, tensor: torch.Tensor) -> str:
        return next((name for name, each in self._held.items() if each is tensor), "")

    def name_state(self, weight: torch.Tensor, state: dict[str, Any]) -> None:
        """An optimizer's state moves from step to step, as a buffer does."""
        owner = self.tensors.get(id(weight), ("", ""))[1]
        for key, tensor in state.items():
            if isinstance(tensor, torch.Tensor):
                self.tensors[id(tensor)] = "buffer", f"optimizer.state[{owner or len(self.tensors)}].{key}"

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """On leaving, the tensors that were replaced outside any module are put back."""
        with register_module_forward_pre_hook(self._enter), register_module_forward_hook(self._leave, always_call=True):
            try:
                yield
            finally:
                for slot, _ in self._changed_slots():
                    slot.put(slot.value)

    def _learn(self, root: nn.Module, name: str) -> None:
        for path, module in root.named_modules(prefix=name):
            if id(module) not in self._paths:
                self._paths[id(module)] = module, path
                self._on_new(module)
                self._slots += tensors_near(type(module), self._seen)
                self._held |= _held_tensors(module, path)
                for full_name, weight in module.named_parameters(path, recurse=False):
                    self.tensors.setdefault(id(weight), ("weight", full_name))
                for full_name, buffer in module.named_buffers(path, recurse=False):
                    self.tensors.setdefault(id(buffer), ("buffer", full_name))

    def _is_ours(self) -> bool:
        """The hooks are global, so they also see other threads. Deeply nested backward passes get a new one."""
        return threading.get_ident() == self._thread or running_node() is not None

    def _enter(self, module: nn.Module, args: Any) -> None:
        if self._is_ours():
            if id(module) not in self._paths:
                self._learn(module, f"{self.current}.{type(module).__name__}".lstrip("."))
            self._running.append(self._paths[id(module)][1])

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if self._is_ours() and self._running:
            self._running.pop()


def _held_tensors(module: nn.Module, path: str) -> dict[str, torch.Tensor]:
    return {f"{path}.{name}".lstrip("."): each for name, each in holdings(module) if isinstance(each, torch.Tensor)}
