"""Put every hook and patch of the run time in place, for as long as anything uses them.

They are global, because nothing leads from a weight to its optimizer or from a loss to its scaler.
"""

import contextlib
import functools
import sys
import warnings
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch.amp import GradScaler
from torch.compiler import is_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from fxnan._torch import autograd
from fxnan._torch.boundary import compiled_functions
from fxnan._torch.frames import FXNAN_FOLDER, step_around
from fxnan._torch.interception import Arguments, Keywords, intercepting, is_paused, listener
from fxnan._torch.loaders import noting_batches
from fxnan._torch.ops import before_kernels
from fxnan._torch.patches import Shared, replacing, wrapping
from fxnan._torch.saves import hearing_saves
from fxnan._torch.tensors import built_for, has_values
from fxnan.errors import GuardWarning
from fxnan.findings import TORCH_FOLDER
from fxnan.graph.aliases import tensors_in
from fxnan.graph.refusals import demanding_ops
from fxnan.graph.sites import frames
from fxnan.runtime.history.history import HISTORIES
from fxnan.runtime.journal.batches import BATCHES
from fxnan.runtime.journal.journal import THIS_THREAD, Journal
from fxnan.runtime.journal.notices import notify
from fxnan.runtime.monitor import keeper
from fxnan.runtime.monitor.follower import open_gate
from fxnan.runtime.monitor.gates import before_loss, before_save
from fxnan.runtime.monitor.refusals import confined
from fxnan.runtime.respond.scaling import SCALER
from fxnan.runtime.respond.skips import SKIPS
from fxnan.runtime.respond.updates import UPDATES
from fxnan.runtime.state.snapshot import weights_of

LAST_TESTED = "2.14"
_SHOWN = "__warningregistry__"
_UNSEEN_REPLAY = (
    "fxnan cannot see inside the replay of a CUDA graph that the script has captured, "
    "so it checks the weights only at an optimizer's step, at a save and at the end"
)
_notify_once = functools.cache(notify)
_SHOW = "_showwarnmsg"  # every warning passes through it, whoever shows or records it


def attach(user: object, *, confines: bool = False) -> None:
    """Have the hooks in place until the user detaches or is collected. One that `confines` also guards kernels."""
    for patches in (_gates, _wrappers, _kernels) if confines else (_gates, _wrappers):
        patches.attach(user)
    compiled_functions.attach(user)
    _note_version(str(torch.__version__))


@functools.cache
def _note_version(version: str) -> None:
    if tuple(map(int, version.split(".")[:2])) > tuple(map(int, LAST_TESTED.split("."))):
        notify(f"fxnan has been tested up to torch {LAST_TESTED}; under torch {version} it may miss a part of the run")


def detach(user: object) -> None:
    """The gates stay until a faulty step has been skipped, a check has been read, or spoiled weights are gone."""
    compiled_functions.detach(user)
    _kernels.detach(user)
    _wrappers.detach(user)
    lingers = keeper.can_rewind() or SKIPS.needs_optimizers() or bool(UPDATES.unread) or _has_stopped()
    _gates.detach(user, lingers=lingers)


def _has_stopped() -> bool:
    """Tell whether a fault that has spoiled the state is being raised, so that a `finally` may yet save it."""
    spoiled = getattr(getattr(sys.exception(), "event", None), "spoiled", ())
    return "weights" in spoiled or "optimizer" in spoiled


@Shared
def _wrappers() -> Iterator[None]:
    with intercepting(), noting_batches(BATCHES.note_batch), contextlib.ExitStack() as undo:
        undo.enter_context(replacing(warnings, _SHOW, functools.partial(_show, getattr(warnings, _SHOW))))
        undo.enter_context(wrapping({"torch.cuda:CUDAGraph.replay": _replaying}))
        for kind in (kinds := [GradScaler]):
            kinds += kind.__subclasses__()
            if "scale" in vars(kind):
                undo.enter_context(replacing(kind, "scale", _noting_scaler(kind.scale)))
        yield


def _show(show: Callable[..., None], warning: warnings.WarningMessage) -> None:
    """A warning names the frame that called PyTorch, which may now be one of fxnan's wrappers. It is given anew."""
    running = list(frames()) if warning.filename.startswith(FXNAN_FOLDER) else []
    own = next((frame for frame in running if frame.f_code.co_filename == warning.filename), None)
    hidden = (FXNAN_FOLDER, TORCH_FOLDER, warnings.__file__)
    user = next((frame for frame in running if not frame.f_code.co_filename.startswith(hidden)), None)
    if own is None or user is None or warning.category is GuardWarning:
        return show(warning)
    own.f_globals.pop(_SHOWN, None)
    place = user.f_code.co_filename, user.f_lineno, user.f_globals.get("__name__")
    return warnings.warn_explicit(warning.message, warning.category, *place, user.f_globals.setdefault(_SHOWN, {}))


def _replaying(replay: Callable[..., Any], graph: Any) -> Any:
    """Inductor's own graphs are replayed inside a compiled call, whose results are checked."""
    if not sys._getframe(2).f_code.co_filename.startswith(TORCH_FOLDER) and not is_paused():
        _notify_once(_UNSEEN_REPLAY)
    return replay(graph)


def _noting_scaler(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def scale(scaler: GradScaler, outputs: Any) -> Any:
        scaled = original(scaler, outputs)
        if scaler.is_enabled() and not is_compiling():
            for node in filter(None, (loss.grad_fn for loss in tensors_in(scaled))):
                node.metadata[SCALER] = scaler  # type: ignore[index]
            if (journal := listener()) is not None:
                journal.do(journal.note_scaled, scaler, outputs, scaled)
        return scaled

    return scale


@Shared
def _gates() -> Iterator[Any]:
    with (
        hearing_saves(before_save, before_loss),
        register_optimizer_step_pre_hook(_before_step),
        register_optimizer_step_post_hook(_after_step) as last,
    ):
        yield last


@autograd.untraced
def _before_step(optimizer: Optimizer, args: Arguments, kwargs: Keywords) -> tuple[Arguments, Keywords] | None:
    """The gradients are final now or, if the step has a closure, once that has run."""
    journal, is_bare = listener(), len(args) == 1 and not kwargs
    if journal is not None and journal.plain_models and is_bare and _is_quiet(journal):
        journal.begin_update(sys._getframe(1))
        keeper.before_update(optimizer, ())
        return None
    if is_paused():
        return None
    if autograd.running_backward() >= 0:
        UPDATES.inside_backward(optimizer)
    if not (journal or SKIPS.has_pending_fault() or keeper.has_past(optimizer)):
        if is_bare:
            _check_changed_gradients(optimizer)
        return None
    if callable(closure := kwargs.get("closure")):
        return args, kwargs | {"closure": functools.partial(_call_closure, closure, optimizer)}
    if len(args) == 2 and callable(args[1]):
        return (args[0], functools.partial(_call_closure, args[1], optimizer)), kwargs
    return _begin_update(optimizer, sys._getframe(1))


def _is_quiet(journal: Journal) -> bool:
    """Tell whether nothing has happened since a healthy `backward()` that repeats the one before."""
    return not (journal.is_inside or journal.jottings or journal.stretch.calls or SKIPS.has_pending_fault())


def _check_changed_gradients(optimizer: Optimizer) -> None:
    """The guard sees nothing after `backward()`, but a gradient shows that it has been changed. A device would wait."""
    history = HISTORIES.find(weights := weights_of(optimizer))
    if history is not None and history.has_changed_gradients(weights) and (policy := UPDATES.policy_of(history)):
        journal = THIS_THREAD.journal
        journal.do(open_gate, optimizer, policy, journal, lambda weights: weights[0].is_cpu)


@autograd.passed_through
def _call_closure(closure: Callable[[], Any], optimizer: Optimizer) -> Any:
    if (journal := listener()) is not None:
        journal.end_update()
    loss = closure()
    _begin_update(optimizer, step_around(sys._getframe(1)) or sys._getframe(1))
    return loss


@autograd.untraced
def _begin_update(optimizer: Optimizer, frame: FrameType) -> None:
    if (journal := listener()) is not None:
        journal.begin_update(frame)
    try:
        if SKIPS.has_pending_fault() and all(map(has_values, weights_of(optimizer))):
            UPDATES.intercept(optimizer)
        if journal is not None and journal.reader is not None:
            journal.do(journal.reader.before_update, optimizer)
        else:
            _check_changed_gradients(optimizer)
        if autograd.running_backward() < 0:
            keeper.before_update(optimizer, None if journal is None else journal.stretch.calls)
    except BaseException:
        if journal is not None:
            journal.end_update(frame)
        raise


@autograd.untraced
def _after_step(optimizer: Optimizer, args: Arguments, kwargs: Keywords) -> None:
    frame, journal = sys._getframe(1), listener()
    if journal is None and is_paused():
        return
    try:
        keeper.after_update(optimizer)
        if journal is not None and journal.plain_models and journal.reader.counts_update(optimizer):
            return
        if journal is not None and journal.reader is not None and not journal.has_failed:
            journal.do(journal.reader.after_update, optimizer, frame)
        else:
            UPDATES.after_step(optimizer, HISTORIES.find(optimizer.param_groups[0]["params"]), frame)
    finally:
        if journal is not None:
            journal.end_update(frame)
    if journal is None and not _gates.users and autograd.can_remove_itself(_gates.handle):
        detach(optimizer)


@Shared
def _kernels() -> Iterator[None]:
    ops = [op for op in demanding_ops() if built_for() is not None or "binary_cross_entropy" in op.name()]
    with before_kernels(ops, confined):
        yield
