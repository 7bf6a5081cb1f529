"""Run a tape again under the recorder, on its own memory, so that the trace back can see the values."""

import contextlib
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import fx

from fxnan._torch import ops
from fxnan._torch.autograd import Storage, has_no_memory, storage_of, without_autocast
from fxnan._torch.tensors import local
from fxnan.errors import INTERNAL_ERRORS
from fxnan.findings import Site
from fxnan.graph.devices import raise_if_out_of_memory
from fxnan.graph.generators import drawing_from
from fxnan.graph.raw import UNINITIALISED
from fxnan.graph.recorder import Autograd, Place, Recorder
from fxnan.graph.sites import stack_of
from fxnan.graph.step import Role, Source
from fxnan.graph.tensors import dense, peaks_of
from fxnan.ranges.registry import has_rule
from fxnan.runtime.eager.tape import Memory, Tape, TapedOp, View
from fxnan.trace.tracer import Tracer


class _Unknown(Exception):
    """The replay does not have an operand's values."""


class _AsNoted(Autograd):
    entry: TapedOp

    def running(self) -> int | None:
        return self.entry.running

    def is_enabled(self) -> bool:
        return self.entry.has_gradients

    def differentiates(self, args: Any) -> bool:
        return self.entry.is_differentiated

    def new_numbers(self) -> range:
        return self.entry.numbers


class Replay:
    """It writes to none of the user's tensors, and leaves the random numbers as they were."""

    def __init__(
        self, tape: Tape, site_of: Callable[[TapedOp], Site], names: Mapping[Memory | None, tuple[Role, str]]
    ) -> None:
        self.tracer, self._engine = Tracer(waits=False), _AsNoted()
        self._recorder = Recorder(self._locate, self._identify, has_rule, self.tracer, {}, self._engine)
        self.step = self._recorder.step
        self.entries: dict[fx.Node, TapedOp] = {}
        """The op from which each node comes."""
        self.strays: list[Source] = []
        """Tensors that the step made, and that the recorder could not tie to their op."""
        self._tape, self._site_of, self._names = tape, site_of, names
        self._storages: dict[Memory, torch.UntypedStorage | None] = {}
        self._memories: dict[Storage, Memory] = {}
        self._others: dict[int, torch.Tensor] = {}
        self._blank: set[Memory] = set()
        self._final: set[Memory] = set()
        self._roles: dict[Memory, Role] = {}

    def run(self, wanted: Iterable[View | torch.Tensor], *, scale: float = 1.0, refused: TapedOp | None = None) -> None:
        """Keeps the `wanted` results for `node_of`. Backward starts from 1 / `scale`.

        Of the ops that raised, only `refused` is run, and the replay ends there. The user has caught the other errors.
        """
        entries = self._tape.entries
        entries = entries if refused is None else entries[: entries.index(refused) + 1]
        last_use = {view.memory: entry for entry in entries for view in (*entry.operands, *entry.outputs)}
        kept = {view.memory for view in wanted if isinstance(view, View)}
        with torch.no_grad(), without_autocast():
            self._final = self._finite_without_a_copy()
            for entry in entries:
                self._engine.entry = entry
                try:
                    if entry.results is not None or entry is refused:
                        self._run(entry, scale)
                except (_Unknown, *INTERNAL_ERRORS) as error:  # what depends on this op is unknown too
                    raise_if_out_of_memory(error)
                    self._storages.update(dict.fromkeys(self._changed_by(entry)))
                self._claim_nodes(entry)
                for view in (*entry.operands, *entry.outputs):
                    if last_use[view.memory] is entry and view.memory not in kept:
                        self._storages.pop(view.memory, None)

    def node_of(self, value: View | torch.Tensor) -> fx.Node | None:
        try:
            return self._recorder.aliases.node_of(self._rebuilt(value))
        except _Unknown:
            return None

    def _run(self, entry: TapedOp, scale: float) -> None:
        if torch.Tag.data_dependent_output in getattr(entry.op, "tags", ()):  # it gave Python a number, and would wait
            return None
        if entry.op == torch.ops.aten.lift_fresh.default:
            self._roles.update((view.memory, "constant") for view in entry.operands if not view.shape)
        self._blank.difference_update(view.memory for view, _ in entry.writes)
        is_blank = ops.qualified_name(entry.op) in UNINITIALISED
        reads = () if is_blank or ops.is_view(entry.op) else entry.operands
        if (
            ops.is_collective(entry.op)
            or not isinstance(entry.op, ops.Op)
            or any(v.memory in self._blank for v in reads)
        ):
            raise _Unknown
        for tensor in ops.written_tensors(entry.op, entry.args, entry.kwargs):  # those that are no `View`
            if id(tensor) not in self._others:
                self._others[id(tensor)] = tensor.clone()
                local(self._others[id(tensor)]).nan_to_num_(0, 0, 0)  # as for any memory without a copy
        args, kwargs = self._rebuilt(entry.args), {key: self._rebuilt(value) for key, value in entry.kwargs.items()}
        if any(view.memory in self._final for view, _ in entry.writes) and _only_writes(entry):
            return None
        if entry.is_seed:
            self._roles.update((view.memory, "seed") for view in entry.outputs)
            return self._bind(entry.results, [entry.op(*args, **kwargs) / scale])
        drawing = contextlib.nullcontext() if entry.random is None else drawing_from(entry.random)
        with drawing, torch.set_grad_enabled(entry.has_gradients):  # an LSTM's kernel looks at the mode
            result = self._recorder.__torch_dispatch__(entry.op, (), args, kwargs)
        self._bind(entry.results, result if isinstance(result, list | tuple) else [result])
        if is_blank:
            self._blank.update(view.memory for view in entry.outputs if 0 not in view.shape)
        return None

    def _changed_by(self, entry: TapedOp) -> set[Memory]:
        """After a collective this rank's own values stand in: DDP sends buffers that hardly differ."""
        made = {view.memory for view in entry.outputs} - {view.memory for view in entry.operands}
        written = set() if ops.is_collective(entry.op) else {view.memory for view, _ in entry.writes}
        return (made | written) - self._final

    def _bind(self, noted: Any, value: Any) -> None:
        if isinstance(noted, View):
            tensor = dense(value) if has_no_memory(value) else value
            self._storages[noted.memory], self._memories[storage_of(tensor)] = tensor.untyped_storage(), noted.memory
        elif isinstance(noted, torch.Tensor):
            self._others[id(noted)] = value
        elif isinstance(noted, list):
            for each in zip(noted, value, strict=True):
                self._bind(*each)

    def _rebuilt(self, value: Any) -> Any:
        if isinstance(value, View):
            if value.memory not in self._storages and value.memory in self._tape.sources:
                self._storages[value.memory] = self._as_it_was(value)
            if (tensor := value.on(self._storages.get(value.memory))) is None:
                raise _Unknown
            self._memories[storage_of(tensor)] = value.memory
            return tensor
        if isinstance(value, torch.Tensor):
            return self._others.get(id(value), value).detach()
        return list(map(self._rebuilt, value)) if isinstance(value, list) else value

    def _as_it_was(self, view: View) -> torch.UntypedStorage | None:
        """A source's memory. Where it was overwritten without a copy, what it holds now has to do.

        If that is finite, the writes are left out. Otherwise one of them may be the fault, and they run on zeros.
        """
        present = view.memory()
        if view.memory not in self._tape.overwritten:
            return present
        if (old := self._tape.overwritten[view.memory]) is not None or present is None:
            return None if old is None else old.clone()
        storage: torch.UntypedStorage = present.clone()
        if view.memory not in self._final:
            _whole(storage, view.dtype).nan_to_num_(0, 0, 0)
        return storage

    def _finite_without_a_copy(self) -> set[Memory]:
        lost = {memory for memory, old in self._tape.overwritten.items() if old is None and memory() is not None}
        dtypes = {
            view.memory: view.dtype for each in self._tape.entries for view, _ in each.writes if view.memory in lost
        }
        peaks = peaks_of([_whole(memory(), dtype) for memory, dtype in dtypes.items()])
        return {memory for memory, peak in zip(dtypes, peaks, strict=True) if math.isfinite(peak)}

    def _claim_nodes(self, entry: TapedOp) -> None:
        for node in reversed(self.step.graph.nodes):
            if node in self.entries:
                break
            self.entries[node] = entry

    def _locate(self) -> Place:
        entry = self._engine.entry
        return Place(self._site_of(entry), bool(stack_of(entry.positions)), in_optimizer=False)

    def _identify(self, tensor: torch.Tensor) -> Source:
        memory = self._memories.get(storage_of(tensor))
        if memory is not None and memory in self._roles:
            return Source(self._roles[memory], "")
        source = Source(*self._names.get(memory, ("input", "")))
        if memory is not None and memory not in self._tape.sources:
            self.strays.append(source)
        return source


def _whole(storage: Any, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage)


def _only_writes(entry: TapedOp) -> bool:
    """Whether the op does nothing but write. A batch norm also has results of its own."""
    written = {view.memory for view, _ in entry.writes}
    return all(view.memory in written for view in entry.outputs)
