"""Compile a Dynamo graph with hooks on its joint and partitioned forms. Importing this loads Inductor."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import boxed_nop
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext
from torch._inductor import config as inductor_config, memory
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.graph import GraphLowering
from torch._inductor.scheduler import Scheduler

from fxnan._torch.cache import attach_note, cached_apart, without_cache
from fxnan._torch.patches import patched
from fxnan._torch.provenance import Boxed, example_of, size_hint


class Hooks(Protocol):
    cache_key: str

    def see_joint(self, graph: fx.Graph) -> None:
        """Forward and backward in one graph, before any pattern has replaced a node and lost its source line."""

    def instrument(self, module: fx.GraphModule, *, is_backward: bool) -> Any:
        """Add outputs to one half of the graph, and say what was done."""

    def wrapper_for(self, done: Any) -> Callable[[Boxed], Boxed]:
        """It takes those outputs off again."""

    def note_of(self, done: Any) -> bytes | None:
        """For the cache. The forward half's note also holds what came of `see_joint`."""

    def recall(self, note: bytes) -> Any:
        """In place of `see_joint` and `instrument`."""


def compile_with_inductor(
    module: fx.GraphModule, inputs: Sequence[Any], hooks: Hooks, mode: str | None, options: dict[str, Any] | None
) -> Callable[..., Any]:
    def compile_half(half: fx.GraphModule, half_inputs: Any, **settings: Any) -> Any:
        own, count = set(half.graph.nodes), len(half.graph.output_node().args[0])  # type: ignore[arg-type]
        wrap = hooks.wrapper_for(done := hooks.instrument(half, is_backward=settings.get("is_backward", False)))
        compiled = _compile_unmoved(own, half, half_inputs, settings)
        if (context := TracingContext.try_get()) is not None and context.output_strides:
            del context.output_strides[count:]
        if getattr(compiled, "current_callable", None) is None:
            return _boxed(wrap(compiled))
        attach_note(compiled, hooks.note_of(done))
        compiled.current_callable = wrap(compiled.current_callable)  # CUDA graphs need the object itself
        return compiled

    patches = dict(torch._TorchCompileInductorWrapper(mode, options, None).config)
    users_pass = patches.get("joint_custom_pre_pass", inductor_config.joint_custom_pre_pass)
    patches["joint_custom_pre_pass"] = _JointPass(hooks, users_pass)
    with cached_apart(hooks.cache_key, lambda note: hooks.wrapper_for(hooks.recall(note))):
        return compile_fx(module, inputs, compile_half, patches)  # type: ignore[return-value]


def compile_with_aot_eager(module: fx.GraphModule, inputs: Sequence[Any], hooks: Hooks) -> Callable[..., Any]:
    def partition(joint: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        hooks.see_joint(joint.graph)
        return min_cut_rematerialization_partition(joint, *args, **kwargs)

    def compile_half(half: fx.GraphModule, half_inputs: Any, is_backward: bool = False) -> Boxed:
        wrap = hooks.wrapper_for(hooks.instrument(half, is_backward=is_backward))
        return _boxed(wrap(boxed_nop(half, half_inputs)))

    def compile_inference(whole: fx.GraphModule, whole_inputs: Any) -> Boxed:
        hooks.see_joint(whole.graph)
        return compile_half(whole, whole_inputs)

    backend = aot_autograd(
        fw_compiler=compile_half,
        bw_compiler=lambda half, half_inputs: compile_half(half, half_inputs, is_backward=True),
        inference_compiler=compile_inference,
        partition_fn=partition,
        keep_inference_input_mutations=True,
    )
    with without_cache():
        return backend(module, inputs)


def _compile_unmoved(own: set[fx.Node], half: fx.GraphModule, inputs: Any, settings: dict[str, Any]) -> Any:
    """Keep the kernels of the graph's `own` nodes, and their order, and let an accelerator's flags only join them.

    A 16-bit value is rounded where it passes from one kernel to another, so other kernels would give other results.
    """
    added = {node for node in half.graph.nodes if node not in own and not example_of(node).is_cpu}
    flags = added.intersection(half.graph.output_node().all_input_nodes)
    handicaps = itertools.count(0, sum(size_hint(example_of(flag).numel()) for flag in flags))

    def run_node(original: Any, lowering: Any, node: fx.Node) -> Any:
        """Inductor may store a value because it has a second user, so a flag must not count as one."""
        users, node.users = node.users, {user: None for user in node.users if node in added or user not in added}
        result, node.users = original(lowering, node), users
        return result

    def is_flag(kernel: Any) -> bool:
        return all(part.node is not None and not added.isdisjoint(part.node.origins) for part in kernel.get_nodes())

    def can_fuse(with_flags: bool, original: Any, scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        return any(map(is_flag, args[:2])) == with_flags and original(scheduler, *args, **kwargs)

    def fuse_nodes(original: Any, scheduler: Any, kernels: Any) -> Any:
        for with_flags in False, True:
            with patched(Scheduler, "can_fuse", partial(can_fuse, with_flags)):
                kernels = original(scheduler, kernels)
        return kernels

    def peak_of(original: Any, order: Any, peak: int, method: str) -> Any:
        """Inductor takes the first order with the lowest peak. They often tie, and a flag's bytes must not decide."""
        return original(order, peak + next(handicaps), method)

    with (
        patched(GraphLowering, "run_node", run_node),
        patched(Scheduler, "fuse_nodes", fuse_nodes),
        patched(memory, "PeakMemoryResult", peak_of),
    ):
        return compile_fx_inner(half, inputs, **settings)


def _boxed(function: Boxed) -> Boxed:
    function._boxed_call = True  # type: ignore[attr-defined]
    return function


class _JointPass(CustomGraphPass):
    """Only looks. Inductor calls it on each subgraph first, and on the whole graph last."""

    def __init__(self, hooks: Hooks, users_pass: Any) -> None:
        self._hooks = hooks
        self._users_passes = list(filter(None, users_pass if isinstance(users_pass, list | tuple) else [users_pass]))

    def __call__(self, graph: fx.Graph) -> None:
        for each in self._users_passes:
            each(graph)
        self._hooks.see_joint(graph)

    def uuid(self) -> Any:
        """None turns Inductor's cache off, as a pass of the user's without a key of its own must."""
        keys = [each.uuid() if isinstance(each, CustomGraphPass) else None for each in self._users_passes]
        return None if None in keys else ("fxnan", *keys)
