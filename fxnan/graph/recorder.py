"""A dispatch mode that writes every op, forward and backward, into an FX graph."""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple, Protocol

import torch
from torch import fx

from fxnan._torch import autograd, ops
from fxnan.errors import InputError
from fxnan.findings import Site, Unchecked
from fxnan.graph.aliases import Aliases, after_write, tensors_in
from fxnan.graph.checks import Refusal, run_past_check
from fxnan.graph.cuda import may_use_tf32
from fxnan.graph.devices import raise_if_out_of_memory
from fxnan.graph.execute import outputs_in, stand_in
from fxnan.graph.raw import RawWrites, raw_kernel
from fxnan.graph.references import REFERENCES, check_agreement
from fxnan.graph.step import Info, Source, Spec, Step, called_as, info, set_info

aten = torch.ops.aten


def kernel_result(decomposed: torch.Tensor) -> torch.Tensor:
    """The target of the node for an op's real result, which its decomposition gives only up to rounding."""
    return decomposed


class Place(NamedTuple):
    """Where the step is."""

    site: Site
    from_python: bool
    """Whether Python code made the call, rather than autograd."""
    in_optimizer: bool


class Observer(Protocol):
    """Sees the real values while a graph is recorded or replayed."""

    waits: bool
    """Whether each op may wait for an accelerator. If not, a refusal is still undecided when it is reported."""

    def arrived(self, node: fx.Node, source: Source, tensor: torch.Tensor) -> None: ...

    def ran(self, node: fx.Node, args: Any, kwargs: Any, result: Any) -> None: ...

    def refused(self, node: fx.Node, args: Any, refusals: Sequence[Refusal]) -> None: ...


class Recorder(ops.DispatchMode):
    """An op for which `keep_whole` is false is recorded as its decomposition; its real kernel still runs."""

    def __init__(
        self,
        locate: Callable[[], Place],
        identify: Callable[[torch.Tensor], Source],
        keep_whole: Callable[[Any], bool],
        observer: Observer,
        examples: Mapping[str, torch.Tensor],
        *,
        as_cuda: bool = False,
    ) -> None:
        """`examples` are the inputs as the user gave them, which can have values where the step's copies have none."""
        super().__init__()
        self.step = Step()
        self.aliases = Aliases(self._add_source, self._add_update)
        self.place = Info(Site(), "", "forward", None)
        """The description of the op that is running, or that ran last."""
        self.raw: RawWrites | None = None
        """Set it to follow kernels outside PyTorch, which waits for the device and copies some tensors."""
        self.filled: set[fx.Node] = set()
        """The sources that the step made itself, and filled with constants."""
        self._locate = locate
        self._identify = identify
        self._keep_whole = keep_whole
        self._observer = observer
        self._examples = examples
        self._decomposing = False
        self._forward_nodes: dict[int, fx.Node] = {}
        self._next_number, self._as_cuda = autograd.next_sequence_number(), as_cuda
        self._last: tuple[fx.Node, range] | None = None

    def __torch_dispatch__(self, op: ops.Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is aten.detach.default:  # the same elements of the same memory, so the same node
            self.aliases.node_of(args[0])
            return op(*args)
        if op.namespace == "profiler":
            return op(*args, **kwargs)
        if not self._keep_whole(op) and ops.is_composite(op):
            with self:
                return ops.run_composite(op, args, kwargs)
        if self._decomposing:
            return self._record(op, args, kwargs)[1]
        if self.raw is not None:
            self.raw.before(op, tensors_in((args, kwargs)))
        is_verdict = op is aten._linalg_check_errors.default  # on the factorisation just before it
        self.place = self.describe(self.place.op if is_verdict else ops.short_name(op))
        node, result = self._record(op, args, kwargs)
        differentiable = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors_in(args))
        self._claim_autograd_nodes(node, differentiable)
        if self.raw is not None:
            self.raw.after(op, (args, kwargs), ops.written_tensors(op, args, kwargs), result, self.place)
        return result

    def describe(self, op: str) -> Info:
        """Where the running op belongs. A backward op belongs to its forward line."""
        site, from_python, in_optimizer = self._locate()
        if in_optimizer:
            return Info(site, op, "update", None)
        running = autograd.running_node()
        if running is None or (from_python and torch.is_grad_enabled()):  # the latter: a checkpoint recomputes
            return Info(site, called_as(op, site.stack[-1].function if site.stack else ""), "forward", None)
        forward = self._forward_nodes.get(autograd.sequence_number(running))
        if forward is None:
            return Info(site, op, "backward", None)
        outer = info(forward).site
        if from_python:  # a hook, or the backward of a custom Function
            return Info(Site(stack=outer.stack + site.stack[-1:], module=outer.module), op, "backward", None)
        return Info(outer, info(forward).op, "backward", None, forward)

    def read(self, tensor: torch.Tensor, how: str) -> None:
        """Note that the tensor's values went to Python, or decided a shape."""
        site, _, in_optimizer = self._locate()
        if in_optimizer:  # it reads its count of steps
            return
        node = self.aliases.node_of(tensor)
        self.step.suspects = [node]
        self.step.reads.append((node, Unchecked(stack=site.stack, module=site.module, op=how, reason="python value")))

    def stand_in(self, tensor: torch.Tensor) -> torch.Tensor:
        """Values for a tensor on the meta device."""
        node = self.aliases.node_of(tensor)
        with ops.outside_modes():
            return stand_in(tensor, node, self.step, self._examples)

    def add_raw_write(self, tensor: torch.Tensor, seen: list[torch.Tensor] | None, place: Info) -> None:
        """Note that a kernel outside PyTorch has written to the tensor or, with None, that it holds constants."""
        if seen is None:
            self.filled.add(node := self._add_source(tensor))
            self.aliases.bind(tensor, node)
            return
        outer, self.place = self.place, Info(place.site, raw_kernel.__name__, place.phase, None)
        operands = [each for each in seen if autograd.storage_of(each) != autograd.storage_of(tensor)]
        nodes = tuple(map(self.aliases.node_of, operands))
        self.aliases.bind(tensor, self._add(raw_kernel, nodes, {}, operands, tensor), written=True)
        self.place = outer

    def took_branch(self, holds: bool) -> None:
        """Note that the last op gave Python a truth value."""
        assert self._last is not None
        info(self._last[0]).branch = holds

    def _record(self, op: ops.Op, args: Any, kwargs: Any) -> tuple[fx.Node, Any]:
        node_args, node_kwargs = _replace_tensors((args, kwargs), self.aliases.node_of)
        parts = None if self._keep_whole(op) else self._decompose(op, args, kwargs)
        written = ops.written_tensors(op, args, kwargs)
        operands = args
        if written:
            operands = _replace_tensors(args, lambda t: t.clone() if any(t is w for w in written) else t)
        try:
            needs_values = torch.Tag.data_dependent_output in op.tags and args[0].is_meta
            given = _replace_tensors(args, self.stand_in) if needs_values else args
            result, refusals = run_past_check(op, given, kwargs, waits=self._observer.waits)
        except Exception:
            self.step.suspects = [self.aliases.node_of(tensor) for tensor in tensors_in(args)]
            raise

        outputs = outputs_in(result, written)
        if parts is not None and ops.qualified_name(op) in REFERENCES:
            with ops.outside_modes():
                check_agreement(ops.qualified_name(op), parts, outputs)
        if parts is not None and len(parts) == len(outputs) > 0:
            self.place.whole = tuple(self.aliases.node_of(tensor) for tensor in tensors_in(args))
            pieces = _replace_tensors(parts, self.aliases.node_of)
            nodes = [self._add(kernel_result, (p,), {}, (t,), t) for p, t in zip(pieces, outputs, strict=True)]
            node = nodes[0]
        else:
            single = len(outputs) == 1 and not isinstance(result, list | tuple)
            node = self._add(op, node_args, node_kwargs, operands, outputs[0] if single else outputs, kwargs)
            nodes = [node] if single else self._unpack(node, outputs)
        for output, holder in zip(outputs, nodes, strict=True):
            if isinstance(output, torch.Tensor):
                self.aliases.bind(output, holder, written=any(output is w for w in written))
        if refusals:
            with ops.outside_modes():
                self._observer.refused(node, operands, refusals)
        if isinstance(result, bool | int | float | complex) and torch.Tag.data_dependent_output in op.tags:
            self.read(args[0], "item")
        for selector in ops.sized_by(op, args):
            self.read(selector, self.place.op)
        return node, result

    def _decompose(self, op: ops.Op, args: Any, kwargs: Any) -> list[Any] | None:
        """Record the op's decomposition, and give its results."""
        reference = REFERENCES.get(ops.qualified_name(op))
        decomposition = reference or ops.decomposition(op)
        if decomposition is None:
            return None
        outer, self._decomposing = self._decomposing, True
        try:
            with self:
                result = decomposition(*args, **kwargs)
        except Exception as error:
            raise_if_out_of_memory(error)
            if reference is not None:
                name = ops.qualified_name(op)
                raise InputError(f"the rule for {name} raised {type(error).__name__}: {error}") from error
            return None  # the real kernel either copes, and the op is listed as unchecked, or gives a better error
        finally:
            self._decomposing = outer
        return None if result is NotImplemented else outputs_in(result, [])

    def _unpack(self, node: fx.Node, outputs: list[Any]) -> list[fx.Node]:
        return [self._add(operator.getitem, (node, i), {}, (outputs, i), output) for i, output in enumerate(outputs)]

    def _add(self, target: Any, args: Any, kwargs: Any, values: Any, result: Any, named: Any = None) -> fx.Node:
        node = self.step.graph.create_node("call_function", target, tuple(args), kwargs, _name_of(target))
        self._label(node, result)
        info(node).tf32 = may_use_tf32(target, values, as_cuda=self._as_cuda)
        with ops.outside_modes():
            self._observer.ran(node, values, named or {}, result)
        return node

    def _add_source(self, tensor: torch.Tensor) -> fx.Node:
        node = self.step.graph.placeholder(f"source_{len(self.step.sources)}")
        self._label(node, tensor)
        self.step.sources[node] = source = self._identify(tensor)
        with ops.outside_modes():
            self._observer.arrived(node, source, tensor)
        return node

    def _add_update(self, args: tuple[Any, ...], tensor: torch.Tensor) -> fx.Node:
        node = self._add(after_write, args, {}, (), tensor)
        info(node).site = info(args[1]).site
        return node

    def _label(self, node: fx.Node, result: Any) -> None:
        def spec(value: Any) -> Spec | None:
            return Spec.of(value) if isinstance(value, torch.Tensor) else None

        place = self.place
        specs = tuple(map(spec, result)) if isinstance(result, list) else spec(result)
        set_info(node, Info(place.site, place.op, place.phase, specs, place.forward, whole=place.whole))

    def _claim_autograd_nodes(self, node: fx.Node, differentiable: bool) -> None:
        """Tie the autograd nodes made since the last op to the op that they differentiate.

        Autograd makes a node just before its op runs. There are two exceptions, both for in-place ops: they
        may first clone their operand, and on a view they get their final nodes afterwards.
        """
        numbers = range(self._next_number, autograd.next_sequence_number())
        self._next_number = numbers.stop
        self._forward_nodes.update(dict.fromkeys(numbers, node))
        if self._last is not None:
            last, last_numbers = self._last
            if ops.changes_in_place(last.target):
                self._forward_nodes.update(dict.fromkeys(numbers[:-1] if differentiable else numbers, last))
            elif last.target is aten.clone.default and ops.changes_in_place(node.target) and not numbers:
                self._forward_nodes.update(dict.fromkeys(last_numbers, node))
        self._last = node, numbers


@cache
def _name_of(target: Any) -> str:
    """FX would work it out again for each node."""
    return str(target.__name__).replace(".", "_")


def _replace_tensors(value: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    return ops.tree_map_only(torch.Tensor, change, value)
