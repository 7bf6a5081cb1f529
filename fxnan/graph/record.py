"""Record one step of a program as a `Step`."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, TypeVar

import torch
from torch import fx
from torch.overrides import TorchFunctionMode

from fxnan._torch.autograd import base_of, version_of
from fxnan._torch.ops import outside_modes
from fxnan.errors import InputError
from fxnan.findings import Site
from fxnan.graph.aliases import tensors_in
from fxnan.graph.checks import is_overwritten
from fxnan.graph.devices import raise_if_out_of_memory
from fxnan.graph.limits import launch_within
from fxnan.graph.program import Program
from fxnan.graph.raw import RawWrites
from fxnan.graph.recorder import Observer, Place, Recorder
from fxnan.graph.run import Run, StepResult
from fxnan.graph.sites import stack_inside
from fxnan.graph.step import Conflict, Info, Sink, Source, Step, info

Watcher = TypeVar("Watcher", bound=Observer)
_LIFTS = (torch.ops.aten.lift_fresh.default, torch.ops.aten.lift_fresh_copy.default)


def record(
    program: Program, keep_whole: Callable[[Any], bool], new_observer: Callable[[], Watcher]
) -> tuple[Step, Watcher]:
    """Record the step. If the program raises, the step ends there and holds the error."""
    observer = new_observer()
    step = _RecordedRun(program, keep_whole, observer).record(follow_saved=False)
    if is_overwritten(step.error):
        # Hooks on saved tensors let backward go on, but torch.func refuses them, so they are the second try.
        observer = new_observer()
        step = _RecordedRun(program, keep_whole, observer).record(follow_saved=True)
    return step, observer


class _RecordedRun:
    def __init__(self, program: Program, keep_whole: Callable[[Any], bool], observer: Observer) -> None:
        self._run = Run(program)
        if program.most_elements is not None:
            self._run.undo.launch = partial(launch_within, program.most_elements)
        self._recorder = Recorder(
            self._locate, self._identify, keep_whole, observer, program.inputs, as_cuda=program.as_cuda
        )
        self._raw = self._recorder.raw = RawWrites(self._recorder.add_raw_write)
        self._step = self._recorder.step
        self._inputs = {id(tensor): name for name, tensor in self._run.program.inputs.items()}

    def record(self, *, follow_saved: bool) -> Step:
        saved = self._following_saved_tensors() if follow_saved else contextlib.nullcontext()
        with self._run.isolated():
            try:
                with self._recorder, _PythonReads(self._recorder, self._raw), saved:
                    self._run.step(self._add_sink)
            except InputError:
                raise
            except Exception as error:
                raise_if_out_of_memory(error)
                self._step.error = error
            self._add_written_sources()
        self._step.notes += self._run.notes
        self._step.graph.output([sink.node for sink in self._step.sinks])
        return self._step

    def _locate(self) -> Place:
        stack = stack_inside(Run.step.__code__)
        site = Site(stack=self._run.program.caller + stack, module=self._run.modules.current)
        return Place(site, bool(stack), self._run.is_updating)

    def _identify(self, tensor: torch.Tensor) -> Source:
        key = id(tensor)
        if key in self._inputs:
            return Source("input", self._inputs[key], tensor)
        if key in self._run.tangents:
            return self._run.tangents[key]
        role, name = self._run.modules.tensors.get(key, ("weight" if tensor.requires_grad else "constant", ""))
        return Source(role, name, tensor)

    def _add_sink(self, result: StepResult) -> None:
        with outside_modes():
            self._raw.before(None, [result.tensor])
            self._step.sinks.append(Sink(self._recorder.aliases.node_of(result.tensor), result.role, result.name))

    def _add_written_sources(self) -> None:
        """A tensor that the step reads and then changes, in whichever way, has other values in the next step."""
        rebound = {sink.name for sink in self._step.sinks if sink.role == "buffer"}
        replaced = {id(old): (name, new) for name, old, new in self._run.modules.replaced()}
        for node, source in list(self._step.sources.items()):
            if (tensor := source.tensor) is None or not self._outlives_the_step(node, source):
                continue
            is_written = self._recorder.aliases.last_write(tensor) is not None or self._run.undo.made(tensor)
            name, new = replaced.get(id(tensor), (source.name, tensor if is_written else None))
            source.moves = new is not None or source.name in rebound
            if new is not None:
                if source.role == "constant":
                    source.role, source.name = "buffer", name or self._run.modules.name_of_held(tensor) or node.name
                is_weight = tensor.requires_grad and source.role == "weight"
                self._add_sink(StepResult(new, "weight" if is_weight else "buffer", source.name))

    def _outlives_the_step(self, node: fx.Node, source: Source) -> bool:
        if source.role != "constant":
            return source.role in ("buffer", "weight")
        is_new = any(user.target in _LIFTS for user in node.users)  # as by `torch.tensor`
        return not is_new and id(source.tensor) in self._run.undo.outside and node not in self._recorder.filled

    @contextlib.contextmanager
    def _following_saved_tensors(self) -> Iterator[None]:
        def pack(tensor: torch.Tensor) -> tuple[torch.Tensor, int, Info, str]:
            name = self._run.modules.tensors.get(id(base_of(tensor)), ("", ""))[1]
            with outside_modes():
                return tensor.detach(), version_of(tensor), self._recorder.describe("autograd"), name

        def unpack(packed: tuple[torch.Tensor, int, Info, str]) -> torch.Tensor:
            tensor, version, saver, name = packed
            if (ago := version_of(tensor) - version) and (write := self._recorder.aliases.last_write(tensor, ago)):
                reader = self._recorder.describe(saver.op)
                self._step.conflicts.append(Conflict(info(write), reader if reader.forward else saver, name))
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            yield


class _PythonReads(TorchFunctionMode):
    """Sees what Python takes from a tensor without an op of the dispatcher's: its values, or its address."""

    _CONVERSIONS = frozenset({torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__})
    _ADDRESSES = frozenset({torch.Tensor.data_ptr, torch.Tensor.__dlpack__, torch.Tensor.numpy, torch.Tensor.__array__})
    _BACKWARDS = ("backward", "grad")
    _NUMBERS = frozenset(getattr(torch.Tensor, name) for name in ("item", "__float__", "__int__", "__complex__"))
    _FROM_LISTS = frozenset({torch.tensor, torch.as_tensor, torch.asarray, torch.Tensor.new_tensor, torch.Tensor.new})
    _TESTS = frozenset({torch.Tensor.__bool__, torch.Tensor.item})

    def __init__(self, recorder: Recorder, raw: RawWrites) -> None:
        super().__init__()
        self._recorder, self._raw = recorder, raw

    def _read(self, tensors: Iterable[torch.Tensor], how: str) -> None:
        with outside_modes():
            for tensor in tensors:
                self._recorder.read(tensor, how)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in self._CONVERSIONS:
            with outside_modes():
                self._raw.before(None, args[:1])
                self._recorder.read(args[0], function.__name__.strip("_"))
                if args[0].is_meta:
                    args = self._recorder.stand_in(args[0]), *args[1:]
        if function in self._FROM_LISTS:  # it reads each tensor in a list as a number, with no op
            lists = [each for each in (*args, *(kwargs or {}).values()) if isinstance(each, list | tuple)]
            self._read(tensors_in(lists), function.__name__)
        if function in self._ADDRESSES:
            self._raw.expose(args[0], self._recorder.describe(""))
        reads, kwargs = self._recorder.step.reads, kwargs or {}
        count = len(reads)
        outer = self._raw.call
        self._raw.call = None if getattr(function, "__name__", "") in self._BACKWARDS else object()
        try:
            result = function(*args, **kwargs)
        finally:
            self._raw.call = outer
        if len(reads) == count and (function in self._NUMBERS or function is torch.Tensor.__dlpack__):
            self._read(args[:1], function.__name__.strip("_"))  # as inside `torch.Tensor([a, b])`, which hides its ops
        if len(reads) > count and isinstance(result, bool) and function in self._TESTS:
            self._recorder.took_branch(result)
        if function is torch.nn.functional.one_hot and (*args[1:], kwargs.get("num_classes", -1))[0] != -1:
            del reads[count:]  # it reads the labels only to validate them
        return result
