"""The modules that a watched step calls: their names, their arguments and their buffers."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import nn

from fxnan._torch.modules import own_buffers, unwrapped, users_path
from fxnan.graph.program import positional_names
from fxnan.graph.step import Role
from fxnan.runtime.buffers import Copy
from fxnan.runtime.eager.tape import Memory, Tape, TapedOp, View, view_of

_MOST_EARLIER = 16


class Output(NamedTuple):
    name: str
    view: View
    extremes: tuple[torch.Tensor, ...]


@dataclass
class RootCall:
    """A call of a module that no other module called."""

    module: nn.Module
    arguments: dict[str, TapedOp]
    """An entry that reads each tensor. The names of positional arguments begin with their numbers."""
    outputs: list[Output] = field(default_factory=list)
    """Only of a call without gradients."""


class CalledModules:
    def __init__(self, model: nn.Module | None) -> None:
        """Without a `model`, the first module with weights that is called is taken for it."""
        self.given = model
        self.roots: list[RootCall] = []
        self.buffers: dict[nn.Module, dict[str, torch.Tensor | None]] = {}
        """Those that each module had when it was first called."""
        self.earlier: dict[nn.Module, None] = {}
        """The last few roots of the tapes before this one. An optimizer's step comes after its tape has ended."""

    def turn_over(self) -> None:
        called = [*self.earlier, *(call.module for call in self.roots)]
        self.earlier = dict.fromkeys(list(dict.fromkeys(called))[-_MOST_EARLIER:])
        self.roots, self.buffers = [], {}

    def note_buffers(self, module: nn.Module) -> None:
        if (buffers := own_buffers(module)) and module not in self.buffers:
            self.buffers[module] = dict(buffers.items())

    def has_called(self, module: nn.Module) -> bool:
        return any(call.module is module for call in self.roots)

    def overwritten_weights(self, tape: Tape) -> list[torch.Tensor]:
        """Those that an update written by hand has changed."""
        roots = dict.fromkeys([*self.earlier, *(call.module for call in self.roots)]) if tape.overwritten else {}
        return [each for root in roots for each in root.parameters() if _memory(each) in tape.overwritten]

    def changed_buffers(self, tape: Tape) -> Iterator[tuple[nn.Module, str, torch.Tensor]]:
        """Each buffer that the step has written to, or rebound to a result. `functional_call` only swaps them."""
        for module, before in self.buffers.items():
            for name, buffer in own_buffers(module).items():
                if buffer is not None and (memory := _memory(buffer)) in tape.known:
                    is_rebound = buffer is not before.get(name) and memory not in tape.sources
                    if is_rebound or memory in tape.overwritten:
                        yield module, name, buffer


class OldBuffers(Copy):
    def __init__(self, modules: CalledModules, tape: Tape, changed: list[tuple[nn.Module, str, torch.Tensor]]) -> None:
        super().__init__(tuple(id(module) for module, _, _ in changed))
        self.present = [buffer for _, _, buffer in changed]
        olds = ((module, name, modules.buffers[module].get(name)) for module, name, _ in changed)
        self._olds = [(module, name, old, _old_contents(old, tape)) for module, name, old in olds]

    def restore(self) -> None:
        for module, name, buffer, contents in self._olds:
            own_buffers(module)[name] = buffer
            if buffer is not None and contents is not None and (view := view_of(buffer)) is not None:
                with torch.inference_mode(buffer.is_inference()):
                    if (old := view.on(contents)) is not None:
                        buffer.data.copy_(old)


class KnownNames:
    """Worked out after a fault."""

    def __init__(self, modules: CalledModules, tape: Tape) -> None:
        self._modules, self._tape = modules, tape
        self._roots = list(dict.fromkeys(map(unwrapped, [*(call.module for call in modules.roots), *modules.earlier])))

    @cached_property
    def model(self) -> nn.Module | None:
        if self._modules.given is not None:
            return unwrapped(self._modules.given)  # type: ignore[no-any-return]
        trained = (root for root in self._roots if any(each.requires_grad for each in root.parameters()))
        return next(trained, self._roots[0] if self._roots else None)

    @cached_property
    def paths(self) -> dict[nn.Module, str]:
        """A module outside the model has a path that begins with the class of its root."""
        paths: dict[nn.Module, str] = {}
        for root in [self.model, *self._roots] if self.model is not None else ():
            for path, module in root.named_modules(prefix="" if root is self.model else type(root).__name__):
                paths.setdefault(module, users_path(path))
        return paths

    @cached_property
    def tensors(self) -> dict[Memory | None, tuple[Role, str]]:
        found: dict[Memory | None, tuple[Role, str]] = dict.fromkeys(self._tape.weights, ("weight", ""))
        for call in reversed(self._modules.roots):
            for name, entry in call.arguments.items():
                found.update((view.memory, ("input", _users_name(call.module, name))) for view in entry.operands)
        for module, path in reversed(self.paths.items()):
            tables: dict[Role, Any] = {
                "constant": vars(module).items(),
                "buffer": [*own_buffers(module).items(), *self._modules.buffers.get(module, {}).items()],
                "weight": module.named_parameters(recurse=False),
            }
            for role, pairs in tables.items():
                found.update((_memory(each), (role, f"{path}.{name}".lstrip("."))) for name, each in pairs)
        found.pop(None, None)
        return found

    def of(self, tensor: torch.Tensor) -> str:
        return self.tensors.get(_memory(tensor), ("", ""))[1]


def _memory(tensor: object) -> Memory | None:
    view = view_of(tensor) if isinstance(tensor, torch.Tensor) and not nn.parameter.is_lazy(tensor) else None
    return None if view is None else view.memory


def _old_contents(buffer: torch.Tensor | None, tape: Tape) -> torch.UntypedStorage | None:
    return None if (memory := _memory(buffer)) is None else tape.overwritten.get(memory)


def _users_name(module: nn.Module, name: str) -> str:
    head, dot, rest = name.partition(".")
    if not head.isdecimal():
        return name
    names = positional_names(unwrapped(module))
    return (names[int(head)] if int(head) < len(names) else f"args.{head}") + dot + rest
