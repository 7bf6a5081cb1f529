"""Train again from a snapshot on the steps that were kept, with one thing changed, and leave no trace.

All ranks of a job do so together. Whatever decides their next move is first agreed among them.
"""

import contextlib
import itertools
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import SGD, Optimizer

from fxnan._torch import autograd
from fxnan._torch.distributed import is_sharded, without_ddp
from fxnan._torch.interception import paused
from fxnan._torch.modules import replicas_in_turn, unwrapped
from fxnan._torch.ops import DispatchMode, Op, outside_modes
from fxnan._torch.tensors import local
from fxnan.graph.checks import TOO_LARGE, confine_values, is_refusal
from fxnan.graph.devices import is_the_users
from fxnan.graph.generators import drawing_from, random_state
from fxnan.runtime.history.course import Course
from fxnan.runtime.history.past import Mark, Past, PastBackward, PastStep, PastUpdate, Tweak
from fxnan.runtime.journal.entries import hooks_among
from fxnan.runtime.journal.models import facts_of
from fxnan.runtime.state.checkpoint import state_tensors
from fxnan.runtime.state.finite import spoiled_among, spoiled_gradients
from fxnan.runtime.state.snapshot import is_plain, restore, weights_of
from fxnan.runtime.state.surroundings import leaving_alone, quietly

_LEAST_SECONDS, _MOST_STEPS_TIME = 60.0, 100
Agreed = TypeVar("Agreed")


class Team(Protocol):
    """These are the ranks that rehearse together."""

    @property
    def modules(self) -> Sequence[nn.Module]: ...

    def gather(self, own: Agreed) -> list[Agreed]: ...

    def average(self, tensors: Sequence[torch.Tensor]) -> None: ...


class Unfit(Exception):
    """The steps cannot be run again, for the reason that this gives."""


class Ending(NamedTuple):
    """Some steps were run again, and had these losses."""

    losses: list[float]
    loss: float
    """The weights that they left have this loss on the probes. It is NaN if a step has failed."""


class Rehearsal:
    def __init__(self, past: Past | None, team: Team, last: PastStep | None = None) -> None:
        """`last` holds the `backward()` that has failed. It raises `Unfit` on all ranks or on none."""
        own = [] if past is None else [replace(step, parts=list(step.parts)) for step in past.steps]
        if last is not None and own:
            own += [] if own[-1].number == last.number else [replace(last, parts=[])]
            own[-1].parts += last.parts
        self._pool: dict[Hashable, list[PastBackward]] = defaultdict(list)
        for backward in (backward for step in own for backward in step.backwards):
            if backward.recording is not None and backward.recording.is_whole:
                self._pool[backward.key].append(backward)
        own = [step for step in own if all(backward.key in self._pool for backward in step.backwards)]
        course = None if past is None else past.course()
        obstacle = "no step had been healthy" if past is None or course is None else ""
        obstacle = (past and past.obstacle) or obstacle or ("" if own else "its batches could not be kept")
        shapes = {(step.number, len(step.backwards), len(step.updates)) for step in own}
        marks = set() if past is None else {mark.step for mark in past.marks}
        words = team.gather((obstacle, shapes, marks, course, _seconds_for(own)))
        if obstacle := max(word[0] for word in words):
            raise Unfit(obstacle)
        assert past is not None
        shared = {shape[0] for shape in set.intersection(*(word[1] for word in words))}
        self.past, self.team, self.steps = past, team, [step for step in own if step.number in shared]
        self.marks = [mark for mark in past.marks if all(mark.step in word[2] for word in words)]
        self.course = Course.average([word[3] for word in words if word[3] is not None])
        self.step_time = max(word[4] for word in words)
        self.seconds = max(_LEAST_SECONDS, _MOST_STEPS_TIME * self.step_time)
        self._began, self._whole = time.monotonic(), {backward for pool in self._pool.values() for backward in pool}
        self.never_clears = False
        self.on_step: Callable[[float], None] = lambda seconds: None
        if not (self.marks and self.steps):
            raise Unfit("no snapshot had been taken")

    def has_own_batch(self, backward: PastBackward) -> bool:
        return backward in self._whole

    def with_batches(self, steps: Sequence[PastStep], spares: Sequence[PastBackward]) -> list[PastStep]:
        """Give each `backward()` whose batch was not kept one of the spares, or any other of its line."""
        keys = {key: [spare for spare in spares if spare.key == key] or pool for key, pool in self._pool.items()}
        turns = {key: itertools.cycle(pool) for key, pool in keys.items()}

        def filled(part: Any) -> Any:
            is_lacking = isinstance(part, PastBackward) and part not in self._whole
            return replace(part, recording=next(turns[part.key]).recording) if is_lacking else part

        return [replace(step, parts=list(map(filled, step.parts))) for step in steps]

    @contextlib.contextmanager
    def staged(self) -> Iterator[None]:
        """Set the present state aside for the block. All else here works only inside it."""
        past, calls = self.past, [call for backward in self._whole for call in _recording(backward).calls]
        models = list({model: None for call in calls for model in call.models})
        modules = list({module: None for model in models for module in model.modules()})
        self._weights, self._modules = past.trained(), modules
        constants = (value.reference() for backward in self._whole for value in _recording(backward).constants)
        every = (*self._weights, *(weight for model in models for weight in model.parameters()), *constants)
        leaves = list({id(leaf): leaf for leaf in every if leaf is not None and leaf.is_leaf}.values())
        self._sharded: list[Any] = list(filter(is_sharded, modules))
        self._is_replicated = any(isinstance(module, DistributedDataParallel) for module in modules)
        functions = {unwrapped(call.function) for call in calls if call.is_unit}
        with contextlib.ExitStack() as undo:
            for context in (paused(), outside_modes(), quietly(), replicas_in_turn(), autograd.eager_only):
                undo.enter_context(context)
            for context in (torch.inference_mode(False), torch.enable_grad(), autograd.on_this_thread()):
                undo.enter_context(context)
            undo.enter_context(drawing_from(random_state()))
            undo.enter_context(without_ddp(modules))
            kept = [snapshot.again() for model in models if (snapshot := facts_of(model).state.snapshot(model))]
            undo.callback(restore, kept)
            undo.enter_context(leaving_alone(modules, [*functions, *hooks_among(calls)], ()))
            self._present = past.checkpoint()
            undo.callback(self._put_back, [(leaf, leaf.grad, autograd.version_of(leaf)) for leaf in leaves])
            for leaf in leaves:
                leaf.grad = None
            if not self._weights[0].is_cpu:
                undo.enter_context(_WithoutAsserts())
            yield

    def _put_back(self, leaves: list[tuple[torch.Tensor, torch.Tensor | None, int]]) -> None:
        self.past.put_back(self._present)
        for leaf, gradient, version in leaves:
            leaf.grad = gradient
            autograd.set_version(leaf, version)
        torch.clear_autocast_cache()
        del self._present, self._weights, self._modules, self._sharded

    def losses_at(self, mark: Mark | None, probes: Sequence[PastBackward]) -> list[float]:
        """Give the loss of each batch under the snapshot's weights, or under the present ones."""
        self._present.restore()
        if mark is not None:  # a target that follows the weights stays as it is, or it would agree with any of them
            mark.checkpoint.restore(but=self.past.copies)
        return [self._loss_of(probe, Tweak()) for probe in probes]

    def reverses_gradients(self, probe: PastBackward) -> bool:
        """Tell whether a function of the user's turns a gradient round, so that a part of the model is an adversary."""
        products: list[torch.Tensor] = []

        def compare(after: Sequence[Any], before: Sequence[Any]) -> None:
            if after[0] is not None and before[0] is not None and after[0].shape == before[0].shape:
                products.append(torch.cosine_similarity(after[0].flatten(), before[0].flatten(), 0, 1e-30))

        loss, number = self._forward(probe, Tweak())
        if loss is not None and math.isfinite(number):
            for node in filter(autograd.is_foreign, autograd.walk_graph([loss])):
                node.register_hook(compare)
            self._backward(loss, self._weights)
            self._clear()
        return any(product < -0.99 for product in products)

    def run(
        self,
        mark: Mark,
        steps: Sequence[PastStep],
        probes: Sequence[PastBackward],
        change: Tweak,
        around_update: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
    ) -> Ending:
        self._present.restore()
        optimizers = self.past.visit(mark)
        for optimizer in optimizers.values() if change.has_fresh_state else ():
            optimizer.state.clear()
        with self._widened(change.dtype, list(optimizers.values())):
            self._clear()
            losses = list(self._train(steps, optimizers, change, around_update))
            moments = (moment for optimizer in optimizers.values() for moment in state_tensors(optimizer))
            state = [*self._weights, *(moment for moment in moments if moment.dim())]
            if not all(map(math.isfinite, losses)) or any(self.team.gather(_holds_nan(state))):
                return Ending(losses, math.nan)
            return Ending(losses, statistics.fmean(self._loss_of(probe, change) for probe in probes))

    def _train(
        self, steps: Sequence[PastStep], optimizers: dict[Any, Optimizer], change: Tweak, around_update: Any
    ) -> Iterator[float]:
        scale = 1.0 if (scaler := self.past.scaler()) is None else scaler.get_scale()
        stepped: set[int | None] = set()
        for step in steps:
            losses, has_overflowed = [], False
            for part in () if step.number in change.left_out else step.parts:
                if isinstance(part, PastBackward):
                    if part.is_fresh or (stepped and (change.clears or not self.never_clears)):
                        self._clear()
                    loss, number = self._forward(part, change)
                    losses.append(number)
                    if loss is None or not math.isfinite(number):
                        self._drop(loss)
                        yield math.nan
                        return
                    self._backward(loss * scale if scale != 1 else loss, self._weights[: part.weights])
                    stepped.clear()
                elif part.optimizer not in stepped and (part.optimizer is None or part.optimizer in optimizers):
                    stepped.add(part.optimizer)
                    if part.optimizer is None and None not in optimizers:
                        optimizers[None] = SGD(self._weights)
                    has_overflowed |= not self._update(optimizers[part.optimizer], part, change, scale, around_update)
            scale /= 2 if has_overflowed else 1
            yield statistics.fmean(losses) if losses else self.course.best.loss

    def _clear(self) -> None:
        for weight in self._weights:
            weight.grad = None

    def _forward(self, backward: PastBackward, change: Tweak) -> tuple[torch.Tensor | None, float]:
        def changed(data: torch.Tensor) -> torch.Tensor:
            data = data.to(change.dtype) if change.dtype is not None and data.dtype is torch.float16 else data
            return data if change.data is None else change.data(data)

        loss, number, trouble = None, math.nan, ""
        try:
            loss = _recording(backward).loss(changed)
            number = local(loss.detach()).item()
        except Exception as error:
            if is_the_users(error):
                raise
            if not (is_refusal(error) or TOO_LARGE in str(error)):
                trouble = f"its code raised {type(error).__name__}"
        finally:
            torch.clear_autocast_cache()
        self.on_step(seconds := time.monotonic() - self._began)
        words = self.team.gather((number, trouble or ("the time for it ran out" if seconds > self.seconds else "")))
        if trouble := max(word[1] for word in words):
            raise Unfit(trouble)
        return loss, sum(word[0] for word in words) / len(words)

    def _loss_of(self, probe: PastBackward, change: Tweak) -> float:
        loss, number = self._forward(probe, change)
        self._drop(loss)
        return number

    def _drop(self, loss: torch.Tensor | None) -> None:
        """FSDP keeps the weights that it has gathered until a `backward()`, and would not see them change."""
        if self._sharded and all(self.team.gather(loss is not None)) and loss is not None:
            self._backward(loss, self._weights)
            self._clear()
        for module in self._sharded:
            module.reshard()

    def _backward(self, loss: torch.Tensor, weights: list[torch.Tensor]) -> None:
        """DDP listens to each gradient that is accumulated, and must hear nothing of this."""
        if not self._is_replicated:
            loss.backward()
            for weight in self._weights[len(weights) :]:
                weight.grad = None
            return
        weights = [weight for weight in self._weights if weight.requires_grad]
        gradients = [part.clone() for part in torch.autograd.grad(loss, weights, materialize_grads=True)]
        self.team.average(gradients)
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient if weight.grad is None else weight.grad + gradient

    def _update(self, optimizer: Optimizer, update: PastUpdate, change: Tweak, scale: float, around: Any) -> bool:
        """Say whether the step was taken, which it is not after an overflow of the loss scale."""
        weights = [weight for weight in weights_of(optimizer) if weight.grad is not None]
        if scale != 1:
            if any(self.team.gather(bool(spoiled_gradients(weights)))):
                return False
            for weight in weights:
                weight.grad = None if weight.grad is None else weight.grad / scale
        if (limit := min(update.limit, change.limit, self.past.caps.limit)) < math.inf:
            nn.utils.clip_grad_norm_(weights, limit)
        if update.value_limit < math.inf:
            nn.utils.clip_grad_value_(weights, update.value_limit)
        for number, (group, settings) in enumerate(zip(optimizer.param_groups, update.settings, strict=False)):
            changed = change.on_top_of(self.past.caps).settings
            group.update(settings | {name: changed[name] for name in changed.keys() & settings.keys()})
            if (rate := group.get("lr")) is not None:
                place = update.optimizer or 0, number
                group["lr"] = change.rate_for(self.past.caps.rate_for(float(rate), place), place)
        with around():
            optimizer.step()
        return True

    @contextlib.contextmanager
    def _widened(self, dtype: torch.dtype | None, optimizers: list[Optimizer]) -> Iterator[None]:
        own = (tensor for module in self._modules for tensor in (*module.parameters(False), *module.buffers(False)))
        every = {id(tensor): tensor for tensor in (*self._weights, *own)}.values() if dtype else ()
        with contextlib.ExitStack() as undo:
            for tensor in (tensor for tensor in every if tensor.dtype is torch.float16 and is_plain(tensor)):
                undo.callback(setattr, tensor, "data", tensor.data)
                tensor.grad, tensor.data = None, tensor.data.to(dtype)
                for state in filter(None, (optimizer.state.get(tensor) for optimizer in optimizers)):
                    halves = (name for name, value in state.items() if getattr(value, "dtype", None) is torch.float16)
                    state.update({name: state[name].to(dtype) for name in halves})
            undo.callback(self._clear)
            yield


def _holds_nan(state: list[torch.Tensor]) -> bool:
    """A weight may hold -inf as a mask."""
    return any(not local(tensor).max() < math.inf for tensor in spoiled_among(state))


def _recording(backward: PastBackward) -> Any:
    return backward.recording


def _seconds_for(steps: Sequence[PastStep]) -> float:
    """Give the time that a step of the run has taken."""
    gaps = [after.time - before.time for before, after in itertools.pairwise(steps[-17:]) if after.time]
    return statistics.median(gaps) if gaps else 0.0


class _WithoutAsserts(DispatchMode):
    """A remedy that does not work makes NaN, and a kernel that asserts on it would end the process."""

    def __torch_dispatch__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(hasattr(kind, "device_mesh") for kind in types):
            return NotImplemented
        return op(*confine_values(op, args)[0], **(kwargs or {}))
