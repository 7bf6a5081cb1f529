"""Run one training step of a program: forward, loss and backward."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from fxnan._torch.autograd import eager_only, on_this_thread, without_autocast
from fxnan._torch.control import control_flow_in_python
from fxnan._torch.flex import flex_attention_by, op_by_op
from fxnan._torch.ops import Op, is_random, meta_masks_keep_everything, outside_modes
from fxnan.errors import InputError
from fxnan.graph.checks import TOO_LARGE, Refusal, is_refusal, made_safe
from fxnan.graph.cuda import as_on_cuda
from fxnan.graph.devices import raise_if_out_of_memory
from fxnan.graph.generators import seed_everything
from fxnan.graph.gradients import gradients_of, sparing
from fxnan.graph.later import Later
from fxnan.graph.modules import ModuleTracker
from fxnan.graph.nested import named_tensors
from fxnan.graph.program import Program
from fxnan.graph.sites import called_from
from fxnan.graph.step import SinkRole, Source
from fxnan.graph.tensors import Peak, dense, peaks_of
from fxnan.graph.undo import Launch, Undo, launch_plainly

NARROW = frozenset({torch.float16, torch.bfloat16})
BOTH_BRANCHES = "torch.cond is analysed with the branches that the example takes, and again with the other ones"
_SEED = 0
_RECURRENT = (nn.LSTM.forward, nn.GRU.forward, nn.RNN.forward)


class StepResult(NamedTuple):
    """A tensor that outlives the step, as a `Sink` describes it."""

    tensor: torch.Tensor
    role: SinkRole
    name: str


class Run:
    """One use of the user's model, on copies of the inputs, that leaves no trace."""

    def __init__(self, program: Program) -> None:
        device = "meta" if program.is_meta else None

        def copy(name: str, tensor: torch.Tensor) -> torch.Tensor:
            return tensor.detach().to(device, copy=True).requires_grad_(tensor.requires_grad)

        with torch.inference_mode(False):
            self.program = program.with_inputs(copy)
        self.is_updating = False
        self.undo = Undo()
        self.notes: set[str] = set()
        """How the run differs from training, in words."""
        self._modules_to_adapt: list[nn.Module] | None = []
        self.modules = ModuleTracker(program, self._take_in)
        self.tangents: dict[int, Source] = {}

    @contextlib.contextmanager
    def isolated(self) -> Iterator[None]:
        with (
            eager_only,
            torch.inference_mode(False),
            torch.enable_grad(),
            on_this_thread(),
            torch.autograd.set_detect_anomaly(False),
            _without_autocast_cache(),
            flex_attention_by(op_by_op, on_any_device=True),
            control_flow_in_python(self._decide),
            as_on_cuda(self.program.device) if self.program.as_cuda else contextlib.nullcontext(),
            meta_masks_keep_everything() if self.program.is_meta else contextlib.nullcontext(),
            self.undo.restoring(),
            self.modules.following(),
        ):
            with outside_modes():
                self._set_stage()
            yield

    def _decide(self, predicate: Any) -> bool:
        if not isinstance(predicate, torch.Tensor):
            return bool(predicate)
        self.notes.add(BOTH_BRANCHES)
        if self.program.takes_other_branches and not predicate.is_meta:
            predicate = predicate.clone()
            with outside_modes():  # so the graph has the predicate as it is, and the branch as it is taken
                predicate.logical_not_()
        return bool(predicate)

    def _set_stage(self) -> None:
        """`Undo` takes it all back. The weights' own memory is not written."""
        waiting, self._modules_to_adapt = self._modules_to_adapt, None
        for module in waiting or ():
            self._adapt(module)
        if self.program.seed is not None:
            seed_everything(self.program.seed)
        for name, weight in self.program.weights.items() if self.program.state else ():
            if name in self.program.state:
                self.undo.keep_tensor(weight)
                weight.data = self.program.state[name].detach().clone()

    def _take_in(self, module: nn.Module) -> None:
        """A module is changed only while `Undo` is sure to put it back."""
        self.undo.keep_module(module)
        self._adapt(module) if self._modules_to_adapt is None else self._modules_to_adapt.append(module)

    def _adapt(self, module: nn.Module) -> None:
        if type(module).forward in _RECURRENT and not module.training:  # cuDNN has no backward pass in eval mode
            vars(module).update(training=True, dropout=0.0)
        if type(module).forward is nn.SyncBatchNorm.forward and module.training:  # the other ranks are not running this
            vars(module)["forward"] = partial(nn.BatchNorm1d.forward, module)  # type: ignore[arg-type]
            self.notes.add("SyncBatchNorm takes its statistics from this rank's batch alone")

    def step(self, emit: Callable[[StepResult], None]) -> None:
        """Call `emit` on each output, gradient and rebound buffer as soon as it exists."""
        outputs = named_tensors(self.program.forward(), "output")
        losses = {n: t for n, t in outputs.items() if n in ("output", "output.loss") and t.numel() == 1}
        for name, tensor in outputs.items():
            emit(StepResult(tensor, "loss" if name in losses else "output", name))
        for name, buffer in self.modules.buffers().items():
            if id(buffer) not in self.modules.tensors:
                emit(StepResult(buffer, "buffer", name))

        if not self.program.forward_only:
            self._backward(outputs, losses, emit)

    def _backward(
        self, outputs: dict[str, torch.Tensor], losses: dict[str, torch.Tensor], emit: Callable[[StepResult], None]
    ) -> None:
        roots = {name: tensor for name, tensor in (losses or outputs).items() if tensor.requires_grad}
        leaves = [tensor for tensor in self.undo.outside.values() if tensor.requires_grad]
        if not outputs and not leaves:
            raise InputError(f"{self.program.title} returned no tensor, so there is nothing to analyse")
        names = {id(tensor): name for name, tensor in self.program.inputs.items()}
        names |= {key: name for key, (_, name) in self.modules.tensors.items()}

        def emit_gradient(leaf: torch.Tensor, gradient: torch.Tensor) -> None:
            emit(StepResult(gradient, "gradient", names.get(id(leaf), "")))

        if roots and leaves:
            seeds = [self._tangent(tensor, name, is_loss=name in losses) for name, tensor in roots.items()]
            early, launch = emit_gradient if self.program.optimizer is None else None, self.undo.launch
            if early and self.program.spares_gradients:
                self.undo.launch = sparing(leaves, launch)
            try:
                with without_autocast():  # as in a training loop; under autocast backward overflows falsely
                    gradients = gradients_of(list(roots.values()), seeds, leaves, early)
            finally:
                self.undo.launch = launch
        else:  # the callable may have run backward itself
            gradients = [leaf.grad if leaf.is_leaf and self.undo.made(leaf.grad) else None for leaf in leaves]
        for leaf, gradient in zip(leaves, gradients, strict=True):
            if gradient is not None:
                emit_gradient(leaf, gradient)
        if self.program.optimizer is not None:
            self._update(self.program.optimizer, {id(leaf): g for leaf, g in zip(leaves, gradients, strict=True)})

    def _update(self, optimizer: torch.optim.Optimizer, gradients: dict[int, torch.Tensor | None]) -> None:
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        if all(gradients.get(id(weight)) is None for weight in weights):
            raise InputError(f"none of the optimizer's weights gets a gradient from {self.program.title}")
        with outside_modes():
            self.undo.keep_optimizer(optimizer)
            for weight in weights:
                self.undo.keep_tensor(weight)
                weight.grad = gradients.get(id(weight))
                self.modules.name_state(weight, optimizer.state.get(weight, {}))
        self.is_updating = True
        with without_autocast():
            called_from(self.program.update_caller, optimizer.step, (), {})

    def _tangent(self, output: torch.Tensor, name: str, *, is_loss: bool) -> torch.Tensor:
        """1 for a loss. Otherwise noise of the size that a mean would send: a constant cancels in softmax and norms."""
        with outside_modes():
            device = "meta" if output.is_meta else "cpu"
            noise = torch.randn(output.shape, generator=torch.Generator().manual_seed(_SEED), device=device)
            tangent = torch.ones_like(noise) if is_loss else noise / max(output.numel(), 1)
            tangent = tangent.to(output.device, output.dtype)
        self.tangents[id(tangent)] = Source("seed" if is_loss else "gradient", f"`{name}`", tangent)
        return tangent


@contextlib.contextmanager
def _without_autocast_cache() -> Iterator[None]:
    """A cached cast of a weight would be missing from the graph."""
    enabled = torch.is_autocast_cache_enabled()
    torch.clear_autocast_cache()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(enabled)
        torch.clear_autocast_cache()


class _Unrecorded:
    """A step in which no kernel can assert. What would have asserted counts as an error, as it is one on the CPU."""

    def __init__(self, program: Program, launch: Launch = launch_plainly) -> None:
        self.run, self.results, self._inner = Run(program), list[StepResult](), launch
        self.gradients: list[Peak] = []
        self._refusals: list[Refusal] = []
        self.error: Exception | None = None
        self.narrow: set[torch.dtype] = set()
        self.draws = False
        self.run.undo.launch = self._launch

    def step(self) -> bool:
        """False if it raised."""
        try:
            self.run.step(self._take)
        except Exception as error:
            raise_if_out_of_memory(error)
            self.error = error
            return False
        return True

    def _take(self, result: StepResult) -> None:
        if result.role != "gradient":
            return self.results.append(result)
        with outside_modes():
            return self.gradients.append(Peak(result.tensor))

    def was_refused(self) -> bool:
        return any(each.holds() for each in self._refusals)

    def _launch(self, op: Op, args: Any, kwargs: Any) -> Any:
        args, refusals = made_safe(op, args)
        self._refusals += refusals
        self.draws = self.draws or (is_random(op) and _draws(op, args, kwargs))
        if (dtype := getattr(result := self._inner(op, args, kwargs), "dtype", None)) in NARROW:
            self.narrow.add(dtype)
        if op is torch.ops.aten._is_all_true.default and not result.is_meta:  # a distribution validates with it
            self._refusals.append(Refusal("", Later(~result)))
        return result


def _draws(op: Op, args: Any, kwargs: Any) -> bool:
    """Attention is tagged as random whether or not it has dropout."""
    return "attention" not in op.name() or bool(
        kwargs.get("dropout_p") or any(type(each) is float and each for each in args)
    )


class PlainRun(NamedTuple):
    """Of a step that was run without recording."""

    fails: bool | None
    """Whether it left Inf or NaN, or failed one of PyTorch's domain checks. None if it raised any other error."""
    narrow: frozenset[torch.dtype] = frozenset()
    """The floats of fewer than 32 bits in which it computed."""
    draws: bool = False
    """Whether it drew random numbers."""


def outcome_of(program: Program, launch: Launch = launch_plainly) -> PlainRun:
    plain = _Unrecorded(program, launch)
    with plain.run.isolated():
        fails: bool | None
        if plain.step():
            with outside_modes():
                peaks = peaks_of([result.tensor for result in plain.results] + plain.run.undo.written())
                peaks += (each.read() for each in plain.gradients)
                fails = not all(map(math.isfinite, peaks)) or plain.was_refused()
        else:
            fails = True if plain.error and (is_refusal(plain.error) or TOO_LARGE in str(plain.error)) else None
    plain.results.clear()  # they hold the activations, which need not wait for the garbage collector
    return PlainRun(fails, frozenset(plain.narrow), plain.draws)


def runs_clean(program: Program) -> bool:
    """Whether a step, run without recording, raises nothing and leaves only finite values."""
    return outcome_of(program).fails is False


def outputs_of(program: Program) -> dict[str, torch.Tensor] | None:
    """What the forward pass gives, or None if it raises."""
    plain = _Unrecorded(replace(program, forward_only=True))
    with plain.run.isolated():
        if not plain.step() or plain.was_refused():
            return None
        with outside_modes():
            return {each.name: dense(each.tensor).clone() for each in plain.results if each.role != "buffer"}
