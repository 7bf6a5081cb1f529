"""Follow the rest of the turn of the loop in which a step was skipped, and undo what belongs to that step.

That is an average of the weights, a decay by hand, a step of the scheduler or the scaler, and what hooks have
collected: all that a `continue` would have left out.
"""

import ast
import contextlib
import linecache
import operator
import sys
from collections.abc import Callable, Sequence
from types import CodeType, FrameType
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from fxnan._torch.autograd import storage_of
from fxnan._torch.frames import outward
from fxnan._torch.patches import patched
from fxnan._torch.tensors import state_of
from fxnan.findings import Frame
from fxnan.graph.sites import is_plumbing
from fxnan.runtime.journal.entries import Call, NotedTensor, holder_of, sources_behind, sources_shaped_like
from fxnan.runtime.journal.journal import Journal
from fxnan.runtime.respond.writes import is_arithmetic
from fxnan.runtime.state.finite import spoiled_among
from fxnan.runtime.state.snapshot import Snapshot, is_plain, restore


class _Turn:
    """Knows one turn of the innermost loop around a frame, from that frame's line on."""

    def __init__(self, frame: FrameType | None) -> None:
        self._lines: dict[tuple[int, CodeType], int] = {}
        self._loop: tuple[tuple[int, CodeType], int] | None = None
        self.is_users = False
        for outer in outward(frame):
            if not (is_plumbing(file := outer.f_code.co_filename) or (place := Frame(file, 0, "")).in_torch):
                self._lines[key := (id(outer), outer.f_code)] = outer.f_lineno
                if (end := _end_of_loop(outer)) is not None:
                    self._loop, self.is_users = (key, end), not place.in_library
                    break

    def is_running(self) -> bool:
        now = {(id(frame), frame.f_code): frame.f_lineno for frame in outward(sys._getframe(1))}
        if self._loop is None or now.get(self._loop[0], sys.maxsize) > self._loop[1]:
            return False
        return all(now.get(key, line) >= line for key, line in self._lines.items())


def _end_of_loop(frame: FrameType) -> int | None:
    """Give the last line of the innermost loop that the frame is in."""
    try:
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals)))
    except SyntaxError:
        return None
    loops = (node for node in ast.walk(tree) if isinstance(node, ast.For | ast.While))
    ends = (loop.end_lineno or 0 for loop in loops if frame.f_code.co_firstlineno <= loop.lineno <= frame.f_lineno)
    return min((end for end in ends if end >= frame.f_lineno), default=None)


class Aftermath:
    def __init__(
        self, journal: Journal, weights: Sequence[torch.Tensor], models: Sequence[nn.Module], stop: Callable[[], None]
    ) -> None:
        """`stop` is called if the script is about to write the step's gradients into a weight by itself."""
        self._journal, self._stop, self._exits = journal, stop, contextlib.ExitStack()
        state = [*weights, *(tensor for model in models for tensor in (*model.parameters(), *model.buffers()))]
        self._weights = {storage_of(weight) for weight in weights if is_plain(weight)}
        self._state = {storage_of(tensor) for tensor in state if is_plain(tensor)}
        self._gradients = {storage_of(w.grad) for w in weights if w.grad is not None and is_plain(w.grad)}
        self._shapes = {tensor.shape for tensor in state}
        self._olds: dict[int, tuple[list[Snapshot], object]] = {}
        """Each tensor that has been written to stands here, with its old values and the function that wrote."""
        self._due: set[int] = set()
        self._writers: list[object] = []
        """These functions have written what comes from the weights, as one does that keeps an average."""
        self._averages: dict[NotedTensor, torch.Tensor] = {}
        self._turn: _Turn | None = None
        self._scale = Snapshot([] if journal.scaler is None else state_of(journal.scaler))
        """A scaler takes the step's NaN for an overflow."""
        self.added: list[tuple[list[Any], list[Any]]] = []
        """The step's hooks have added these items to these lists."""

    def begin(self, frame: FrameType | None) -> None:
        """The turn is that of the `backward()` at first, and then that of the optimizer which skips."""
        self._exits.close()
        self._turn = _Turn(frame)
        for kind in (kinds := [LRScheduler] if self._turn.is_users else []):  # a trainer counts skipped steps too
            kinds += kind.__subclasses__()
            if "step" in vars(kind):
                self._exits.enter_context(patched(kind, "step", self._step_scheduler))

    def _step_scheduler(self, step: Callable[..., Any], scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        is_left_out = self._turn is not None and self._turn.is_running() and scheduler.last_epoch >= 0
        return None if is_left_out else step(scheduler, *args, **kwargs)

    def before(self, call: Call) -> None:
        """Hear of a tensor function that is about to run."""
        if self._turn is not None and not self._turn.is_running():
            self.end()
        targets = call.targets
        others = [value for value in call.operands if value not in targets]
        for value in targets:
            target, holder = value.reference(), holder_of(value).reference()
            if target is None or holder is None or not is_plain(target) or storage_of(target) in self._gradients:
                continue
            is_weight = storage_of(target) in self._weights
            if is_weight and spoiled_among([tensor for other in others if (tensor := other.reference()) is not None]):
                self._stop()
            if self._turn is not None and (target.shape in self._shapes or not target.dim()):
                olds = self._olds.setdefault(id(holder), ([], [code for code, _ in call.positions[:1]]))[0]
                olds.append(Snapshot([target], uncopied=[target]))
                if is_from_state := any(map(self._is_state, sources_behind(others, self._journal.stretch))):
                    self._writers.append(self._olds[id(holder)][1])
                if (is_arithmetic(call) and (is_weight or is_from_state)) or any(
                    other in self._averages for other in others
                ):
                    self._due.add(id(holder))

    def after(self, call: Call, result: torch.Tensor) -> None:
        """An average that takes the place of the old one lies between that and a weight."""
        is_mixed = result.shape in self._shapes and result.is_floating_point()
        if self._turn is None or not is_mixed or (value := self._journal.known(result)) is None:
            return
        alike = {storage_of(source): source for source in sources_shaped_like(result, call, self._journal.stretch)}
        olds = [source.detach() for source in alike.values() if not self._is_state(source)]
        if len(alike) == 2 and len(olds) == 1:
            first, second = (source.detach().to(result) for source in alike.values())
            slack = 4 * torch.finfo(result.dtype).eps * first.abs().maximum(second.abs())
            if ((first.minimum(second) - slack <= result) & (result <= first.maximum(second) + slack)).all():
                self._averages[value] = olds[0].clone()

    def _is_state(self, tensor: torch.Tensor) -> bool:
        return storage_of(tensor) in self._state

    def end(self) -> None:
        """Put back the averages, and the integers with which their functions count them."""
        self._exits.close()
        for key, (olds, writer) in self._olds.items():
            if key in self._due or (writer in self._writers and all(map(_is_a_count, olds[0].tensors()))):
                restore(olds)
        self._scale.restore()
        for items, added in self.added:
            if len(items) > len(added) and all(map(operator.is_, items[-len(added) :], added)):
                del items[-len(added) :]
        self._scale, self.added = Snapshot(), []
        for value, old in self._averages.items():
            if (average := value.reference()) is not None:
                average.data.copy_(old)
        self._turn, self._olds, self._due, self._averages = None, {}, set(), {}


def _is_a_count(tensor: torch.Tensor) -> bool:
    return not (tensor.dim() or tensor.is_floating_point())
