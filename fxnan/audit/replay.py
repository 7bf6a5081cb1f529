"""Put a capture's weights, optimizer state, batch and random state into the first step of a script, and judge that."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from fxnan._torch.autograd import eager_only
from fxnan._torch.interception import listener, paused
from fxnan._torch.loaders import FETCH
from fxnan._torch.modules import users_path
from fxnan._torch.patches import Wrapper, wrapping
from fxnan._util.scripts import run_as_main
from fxnan.audit.runner import Request
from fxnan.errors import InputError
from fxnan.findings import Event
from fxnan.graph.generators import random_state, set_random_state
from fxnan.graph.nested import map_tensors, named_tensors
from fxnan.runtime.diagnosis.diagnose import diagnosed
from fxnan.runtime.diagnosis.trial import Trial
from fxnan.runtime.journal.journal import THIS_THREAD
from fxnan.runtime.journal.models import facts_of
from fxnan.runtime.journal.step import NotedStep
from fxnan.runtime.monitor.blocks import Block
from fxnan.runtime.monitor.follower import Door
from fxnan.runtime.respond.capture.load import Capture, load_capture
from fxnan.runtime.respond.capture.store import FROZEN
from fxnan.runtime.respond.policy import AUDIENCE, Policy
from fxnan.runtime.respond.updates import UPDATES
from fxnan.runtime.state.snapshot import weights_of

End = Callable[[Event | None, str], NoReturn]
Fail = Callable[[BaseException], NoReturn]
Tensors = Mapping[str, torch.Tensor]
_MOST_BACKWARDS = 64  # before the update is no longer waited for
_FINITE = "the captured step is finite now"


def replay_script(request: Request, path: Path, end: End, fail: Fail) -> NoReturn:
    """`end` and `fail` end the process, so that the script can catch neither."""
    capture = load_capture(path)
    if not (capture.args or capture.kwargs or capture._step.get("batch")):
        raise InputError(
            "the capture holds no batch, as for a fault in an optimizer's update, so it cannot be replayed"
        )
    if "state" in capture.omitted:
        raise InputError("the capture leaves out the weights, which passed max_capture_bytes")
    replay = _Replay(capture, end, fail)
    door = Door(policy=Policy(), on_backward=replay.after_backward, on_update=replay.before_update)
    AUDIENCE.append(lambda event, action, message: end(event, ""))  # the script may have a block of its own
    wrappers: dict[str, Wrapper] = {
        "torch.nn:Module.__call__": replay.call,
        FETCH: replay.fetch,
        "torch.optim:Optimizer.__init__": replay.made,
    }
    with eager_only, Block(door), wrapping(wrappers), register_optimizer_step_post_hook(replay.after_update):
        try:
            run_as_main(request.target.source, request.target.arguments, is_module=request.is_module)
        except SystemExit as error:
            if error.code:
                raise InputError(f"the script exited with {error.code!r} before its first step") from None
    replay.finish()


class _Replay:
    def __init__(self, capture: Capture, end: End, fail: Fail) -> None:
        self._capture, self._end, self._fail, self._journal = capture, end, fail, THIS_THREAD.journal
        step = capture._step
        self._states: list[Tensors] = list(step.get("models") or filter(None, [capture.state]))
        self._optimizers: list[Mapping[str, Any]] = list(step.get("optimizers", ()))
        self._loaded: Tensors = step.get("loaded") or {}
        self._trains, self._seen = step.get("trains", True), set[nn.Module]()
        self._has_models, self._has_optimizer = bool(self._states), False
        self._is_fetched, self._backwards = False, 0
        """A loader has given the captured batch, and so many `backward()` calls have run."""

    def fetch(self, fetch: Callable[[Any], Any], iterator: Any) -> Any:
        """The captured batch takes the place of a loader's first."""
        batch = fetch(iterator)
        own = named_tensors(batch)
        if self._is_fetched or not (self._loaded and self._trains and torch.is_grad_enabled()):
            return batch
        for field, old in self._loaded.items():
            if field not in own or (old.dtype, old.dim()) != (own[field].dtype, own[field].dim()):
                now = _described(own[field]) if field in own else "missing"
                self._refuse(f"the batch no longer fits: its part {field or 0} was {_described(old)}, and is {now}")
        self._is_fetched = True
        with paused():
            return map_tensors(lambda field, now: self._loaded.get(field, now).to(now.device), batch)

    def call(self, call: Callable[..., Any], model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        is_outermost = (journal := listener()) is not None and not journal.is_inside
        if is_outermost and model not in self._seen and (torch.is_grad_enabled() or self._seen or not self._trains):
            with paused():
                is_loaded = facts_of(model).has_weights and not facts_of(model).is_open and self._load(model)
            if is_loaded and not self._trains and _keys_of(model).keys() >= self._capture.state.keys():
                self._infer(call, model)
        try:
            return call(model, *args, **kwargs)
        except RuntimeError as error:
            if is_outermost and self._is_fetched and not self._backwards and "shape" in str(error):
                self._refuse(f"the batch no longer fits the model: {error}")
            raise

    def _load(self, model: nn.Module) -> bool:
        own, is_first = _keys_of(model), not self._seen
        self._seen.add(model)
        misfits = [self._misfit(state, own) for state in self._states]
        if "" not in misfits:
            if misfits and any(weight.requires_grad for weight in model.parameters()):
                self._refuse(f"the weights no longer fit: {misfits[0]}")
            return False
        for name, old in self._states.pop(misfits.index("")).items():
            own[name].data.copy_(old)
        if is_first:
            set_random_state({name: state for name, state in self._capture._random.items() if name in random_state()})
        return True

    def _misfit(self, state: Tensors, own: Tensors) -> str:
        for name, old in state.items():
            if name not in own or own[name].shape != old.shape:
                return f"`{name}` was {_described(old)}, and is {_described(own[name]) if name in own else 'missing'}"
        new = [
            name
            for name in own
            if name not in state and (own[name].requires_grad or FROZEN not in self._capture.omitted)
        ]
        return f"the capture has no `{new[0]}`" if new else ""

    def _infer(self, call: Callable[..., Any], model: nn.Module) -> NoReturn:
        """A fault in validation needs none of the training before it."""
        capture, device = self._capture, next(model.parameters()).device
        with paused():
            args, kwargs = map_tensors(lambda _, tensor: tensor.to(device), (capture.args, capture.kwargs))
        with torch.no_grad(), replace(capture, _device=device).conditions():
            call(model.train(capture._step.get("was_training") or False), *args, **kwargs)
        self._journal.end_pass()
        self._end(None, "the model's output on the captured batch is finite now")

    def made(self, initialise: Callable[..., None], optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        """Weights that lie in no module are known only to their optimizer."""
        initialise(optimizer, *args, **kwargs)
        self._has_optimizer = True
        if not self._has_models and (old := self._old_of(optimizer)) is not None:
            with paused():
                for weight, values in zip(weights_of(optimizer), old["weights"], strict=True):
                    weight.data.copy_(values)
        elif not self._has_models and self._optimizers:
            self._refuse("the weights no longer fit: the optimizer has others than the capture")

    def _old_of(self, optimizer: Optimizer) -> Mapping[str, Any] | None:
        shapes = [weight.shape for weight in weights_of(optimizer)]
        return next((old for old in self._optimizers if [weight.shape for weight in old["weights"]] == shapes), None)

    def after_backward(self, roots: list[torch.Tensor], weights: list[torch.Tensor]) -> None:
        self._backwards += 1
        if self._backwards == 1 and not self._is_fetched:
            with paused():
                self._run_on_the_captured_batch(roots, weights)
        if not self._has_optimizer or self._backwards >= _MOST_BACKWARDS:
            self.finish()

    def _run_on_the_captured_batch(self, roots: list[torch.Tensor], weights: Sequence[torch.Tensor]) -> None:
        """The script has made its batch by itself, so the calls of its first step run again on the other one."""
        capture, journal = self._capture, self._journal
        olds = capture._step.get("batch") or named_tensors([capture.args, capture.kwargs, capture.others])
        journal.catch_up()
        noted = NotedStep(journal.results_among(roots), journal.stretch, from_batches="batch" in capture._step)
        if noted.obstacle:
            self._refuse(f"the script's first step cannot be run again, because {noted.obstacle}")
        unused, batch = dict(olds), {}
        for name, own in sorted(noted.inputs.items(), key=lambda pair: pair[0] not in olds):
            alike = [key for key, old in unused.items() if (old.dtype, old.shape[1:]) == (own.dtype, own.shape[1:])]
            if not alike:
                self._refuse(f"the batch no longer fits: the capture has nothing like `{name}`, {_described(own)}")
            batch[name] = unused.pop(name if name in alike else alike[0]).to(own.device)
        noted.give(batch)
        trial = Trial(journal, noted=noted)
        if trial.again.fails is None:
            self._refuse("the batch no longer fits: the script's first step raises an error on it")
        if trial.again.fails and (event := trial.birth) is not None:
            self._end(diagnosed(event, trial, weights), "")
        with contextlib.suppress(RuntimeError):  # the update is then judged on the script's own batch
            gradients = torch.autograd.grad(noted.program.forward(), weights, materialize_grads=True)
            for weight, gradient in zip(weights, gradients, strict=True):
                weight.grad = gradient

    def before_update(self, optimizer: Optimizer) -> None:
        """The settings stay the script's own, since they may be the fix."""
        if (old := self._old_of(optimizer)) is not None and old["kind"] == type(optimizer).__name__:
            optimizer.load_state_dict(optimizer.state_dict() | {"state": old["state"]})

    def after_update(self, optimizer: Optimizer, *_: Any) -> None:
        if self._backwards:
            UPDATES.judge()
            self.finish()

    def finish(self) -> NoReturn:
        if not self._backwards:
            self._refuse("the script ended without a backward(), so there was no step to replay")
        if self._has_models and self._states and not self._seen:
            self._refuse("the weights no longer fit: the script's first step calls no model")
        self._end(None, _FINITE)

    def _refuse(self, reason: str) -> NoReturn:
        self._fail(InputError(reason))


def _keys_of(model: nn.Module) -> dict[str, torch.Tensor]:
    return {
        users_path(name): value for name, value in model.state_dict(keep_vars=True).items() if torch.is_tensor(value)
    }


def _described(tensor: torch.Tensor) -> str:
    return f"{'x'.join(map(str, tensor.shape)) or 'a scalar'} in {str(tensor.dtype).removeprefix('torch.')}"
