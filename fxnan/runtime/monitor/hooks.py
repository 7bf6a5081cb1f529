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

from torch.amp import GradScaler
from torch.compiler import is_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from fxnan._torch import autograd
from fxnan._torch.boundary import compiled_functions
from fxnan._torch.frames import FXNAN_FOLDER, step_around
from fxnan._torch.interception import Arguments, Keywords, intercepting, is_paused, listener
from fxnan._torch.loaders import noting_batches
from fxnan._torch.ops import Op, before_kernels
from fxnan._torch.patches import Shared, replacing
from fxnan.errors import GuardWarning
from fxnan.findings import TORCH_FOLDER
from fxnan.graph.aliases import tensors_in
from fxnan.graph.checks import confine_values, spoiled_if
from fxnan.graph.refusals import demanding_ops, demands_of
from fxnan.graph.sites import frames
from fxnan.runtime.history.history import HISTORIES
from fxnan.runtime.journal.batches import BATCHES
from fxnan.runtime.respond.scaling import SCALER
from fxnan.runtime.respond.skips import SKIPS
from fxnan.runtime.respond.updates import UPDATES

_MOST_UNREAD = 1024  # refusals
_SHOW = "_showwarnmsg"  # every warning passes through it, whoever shows or records it


def attach(user: object, *, confines: bool = False) -> None:
    """Have the hooks in place until the user detaches or is collected. One that `confines` also guards kernels."""
    for patches in (_gates, _wrappers, _kernels) if confines else (_gates, _wrappers):
        patches.attach(user)
    compiled_functions.attach(user)


def detach(user: object) -> None:
    """The optimizers' hooks stay until a faulty step has been skipped."""
    compiled_functions.detach(user)
    _kernels.detach(user)
    _wrappers.detach(user)
    _gates.detach(user, lingers=SKIPS.needs_optimizers())


@Shared
def _wrappers() -> Iterator[None]:
    with intercepting(), noting_batches(BATCHES.note_batch), contextlib.ExitStack() as undo:
        undo.enter_context(replacing(warnings, _SHOW, functools.partial(_show, getattr(warnings, _SHOW))))
        for kind in (kinds := [GradScaler]):
            kinds += kind.__subclasses__()
            if "scale" in vars(kind):
                undo.enter_context(replacing(kind, "scale", _noting_scaler(kind.scale)))
        yield


def _show(show: Callable[..., None], warning: warnings.WarningMessage) -> None:
    """A warning names the frame that called PyTorch, which may now be one of fxnan's wrappers."""
    if warning.filename.startswith(FXNAN_FOLDER) and warning.category is not GuardWarning:
        running = ((frame.f_code.co_filename, frame.f_lineno) for frame in frames())
        users = (at for at in running if not at[0].startswith((FXNAN_FOLDER, TORCH_FOLDER, warnings.__file__)))
        warning.filename, warning.lineno = next(users, (warning.filename, warning.lineno))
    show(warning)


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
    with register_optimizer_step_pre_hook(_before_step), register_optimizer_step_post_hook(_after_step) as last:
        yield last


@autograd.untraced
def _before_step(optimizer: Optimizer, args: Arguments, kwargs: Keywords) -> tuple[Arguments, Keywords] | None:
    """The gradients are final now or, if the step has a closure, once that has run."""
    if is_paused():
        return None
    if autograd.running_backward() >= 0:
        UPDATES.inside_backward(optimizer)
    if not (listener() or SKIPS.has_pending_fault()):
        return None
    if callable(closure := kwargs.get("closure")):
        return args, kwargs | {"closure": functools.partial(_call_closure, closure, optimizer)}
    if len(args) == 2 and callable(args[1]):
        return (args[0], functools.partial(_call_closure, args[1], optimizer)), kwargs
    return _begin_update(optimizer, sys._getframe(1))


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
        if SKIPS.has_pending_fault():
            UPDATES.intercept(optimizer)
        if journal is not None and (follower := journal.reader) is not None and follower.has_gate:
            journal.do(follower.before_update, optimizer)
    except BaseException:
        if journal is not None:
            journal.end_update(frame)
        raise


@autograd.untraced
def _after_step(optimizer: Optimizer, args: Arguments, kwargs: Keywords) -> None:
    if is_paused():
        return
    frame, journal = sys._getframe(1), listener()
    try:
        if journal is not None and journal.reader is not None and not journal.has_failed:
            journal.do(journal.reader.after_update, optimizer, frame)
        else:
            UPDATES.after_step(optimizer, HISTORIES.find(optimizer.param_groups[0]["params"]), frame)
    finally:
        if journal is not None:
            journal.end_update(frame)
    if not _gates.users and autograd.can_remove_itself(_gates.handle):
        detach(optimizer)


@Shared
def _kernels() -> Iterator[None]:
    with before_kernels(demanding_ops(), confined):
        yield


def confined(op: Op, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Keep a bad value from a kernel that would assert on it, since a GPU cannot run a step again after that.

    A BCE then gives NaN. It does so on the CPU too if the step may be skipped.
    """
    follower, is_bce = getattr(listener(), "reader", None), "binary_cross_entropy" in op.name() and "out" not in kwargs
    if follower is None or (policy := follower.door.policy) is None:
        return run(*args, **kwargs)
    if args[demands_of(op)[0].domain.operand].is_cpu and not (is_bce and policy.on_fault != "raise"):
        return run(*args, **kwargs)
    args, refusals = confine_values(op, args)
    if len(follower.passes.refusals) < _MOST_UNREAD:
        follower.passes.refusals += refusals
    return spoiled_if(run(*args, **kwargs), refusals) if is_bce else run(*args, **kwargs)
