"""Keep what the calls of a guarded function and of its graphs have to show, until their step has been checked."""

import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import nn
from torch.autograd.graph import Node

from fxnan._torch.autograd import base_of
from fxnan._torch.distributed import is_sharded
from fxnan._torch.frames import Stack
from fxnan._torch.modules import users_path
from fxnan._torch.tensors import are_surely_finite
from fxnan.findings import Frame
from fxnan.graph.joint import InputNames
from fxnan.graph.later import Later
from fxnan.graph.sites import caller_among
from fxnan.graph.step import SinkRole
from fxnan.runtime.compiled.flags import ExitCheck, FlagLayout, Flags
from fxnan.runtime.compiled.plan import GuardedOp, Plan
from fxnan.runtime.compiled.stand_ins import Gone, Outline, is_too_large
from fxnan.runtime.history.history import History
from fxnan.runtime.journal.entries import Call
from fxnan.runtime.journal.models import facts_of
from fxnan.runtime.respond.policy import Policy
from fxnan.runtime.state.finite import FiniteCheck, largest_of
from fxnan.runtime.state.snapshot import CLOCK, Snapshot

NOTE = "fxnan_note"  # the autograd nodes of compiled graphs and checkpoints are Python objects, and can have this
_NO_STACK = Stack()
Half = Literal["forward", "backward"]


@dataclass(eq=False)
class GraphInfo:
    """Holds what all the calls of one graph have in common."""

    policy: Policy
    names: InputNames
    trained: list[int]
    """The weights that need a gradient have these positions among the graph's arguments."""
    differentiated: list[int]
    """The other arguments that need one have these."""
    anchor: int | None
    """The weight or buffer at this position tells apart the modules that share the graph."""
    plan: Plan = field(default_factory=Plan)


@dataclass(slots=True)
class Readings:
    """Holds what one half of a call left behind."""

    layout: FlagLayout
    time: int
    flags: Flags
    storages: dict[int, weakref.ref[torch.UntypedStorage]]
    """By these, the outputs that were handed on are recognised among another call's inputs."""
    check: FiniteCheck | None = None


@dataclass(slots=True, eq=False)
class FunctionCall:
    """Holds a call of a guarded function, which is any number of graphs with uncompiled code around them."""

    compiled: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    unit: Call | None
    """The journal has noted it as this call, or as a part of it."""
    masks: set[tuple[str, str]]
    is_light: bool
    """It is expected to be one graph, so the journal has only sketched it, and its snapshots have no copies."""
    calls: list["GraphCall"] = field(default_factory=list)
    returned: set[tuple[int, str]] | None = None
    """The graphs' outputs that are part of its result stand here, by time and name. With None, all count."""
    made: dict[str, tuple[Later, SinkRole]] = field(default_factory=dict)
    """Each part of its result that uncompiled code made stands here, with its largest value."""

    def note_result(self, calls: Sequence["GraphCall"], result: dict[str, torch.Tensor]) -> None:
        """Sort its result into the outputs of its graphs, and what uncompiled code made."""
        outputs = {id(alive()): (call.time, f"output.{at}") for call in calls for at, alive in call.outputs.items()}
        self.returned = {outputs[id(tensor)] for tensor in result.values() if id(tensor) in outputs} if result else None
        for name, tensor in result.items():
            if id(tensor) not in outputs and (largest := largest_of(tensor)) is not None:
                self.made[name] = largest, "output" if tensor.dim() else "loss"

    def spoiled_results(self) -> Iterator[tuple[SinkRole, str]]:
        for name, (largest, role) in self.made.items():
            if math.isnan(top := largest.read()[0]) or (top == math.inf and (name, role) not in self.masks):
                yield role, name

    def learn_masks(self) -> None:
        """Take +inf in a result of several numbers for a mask from now on."""
        self.masks |= {(name, "output") for name, (largest, _) in self.made.items() if largest.read() == [math.inf]}


class GraphCall:
    def __init__(
        self,
        graph: GraphInfo,
        key: object,
        args: Sequence[Any],
        stack: Stack,
        function: FunctionCall | None,
        *,
        is_part: bool,
    ) -> None:
        """There is no `function` if the user has wrapped the backend. It `is_part` unless it is the whole function."""
        self.graph, self.args, self.stack, self.function, self.is_part = graph, args, stack, function, is_part
        self.upstream = {at: args[at].grad_fn for at in graph.differentiated} if graph.differentiated else {}
        """Each argument that needs a gradient and is no weight has its autograd node here, or None if it is a leaf."""
        self.time, self.first_weight = next(CLOCK), args[graph.trained[0]] if args and graph.trained else None
        self.history: History | None = None
        self.is_fresh = False
        """Its first weight had no gradient as backward reached it, so no step is being accumulated."""
        self.key = key
        """The calls of one graph by one module share it."""
        self.given: dict[Half, tuple[Sequence[str], Sequence[Any]]] = {}
        """It holds the inputs and the incoming gradients, or what stands for them, with their placeholders' names."""
        self.saved: Snapshot | None = None
        """It holds what the graph has overwritten."""
        self.readings: dict[Half, Readings] = {}
        self.outputs: dict[int, weakref.ref[torch.Tensor]] = {}
        self.raised: list[ExitCheck] = []
        """The host has found these flags set."""
        self.node: weakref.ref[Node] | None = None
        self.awaits_gradient = False
        """If so, only a `backward()` that runs through it can raise its alarms."""
        self.replicas: tuple[nn.Module, bool] | None = None
        """This DDP or FSDP module lies around the call. The flag says whether `backward()` will reduce."""

    @property
    def plan(self) -> Plan:
        return self.graph.plan

    @property
    def snapshots(self) -> Sequence[Snapshot]:
        noted = self.function.unit.snapshots if self.function and self.function.unit else ()
        return noted if self.saved is None else (*noted, self.saved)

    @property
    def has_node(self) -> bool:
        """Tell whether a `backward()` can still run through the call's graph."""
        return self.node is not None and self.node() is not None

    @property
    def weights(self) -> list[torch.Tensor]:
        return [self.args[position] for position in self.graph.trained] if self.args else []

    @property
    def caller(self) -> tuple[Frame, ...]:
        return caller_among(self.stack.positions)

    @property
    def inputs(self) -> dict[str, Any]:
        """Give the inputs and incoming gradients that were kept, by placeholder name, as before the graph ran."""
        old = {id(buffer): value for buffer, value in self.saved.pairs()} if self.saved else {}
        kept = ((name, value) for given in self.given.values() for name, value in zip(*given, strict=True))
        inputs = {name: old.get(id(value), value) for name, value in kept if type(value) is not Gone}
        return {name: value.rebuilt() if type(value) is Outline else value for name, value in inputs.items()}

    def has(self, kind: type[Gone]) -> bool:
        """Tell whether such a stand-in has taken the place of an input or an incoming gradient."""
        return any(type(value) is kind for _, values in self.given.values() for value in values)

    @property
    def is_on_cpu(self) -> bool:
        return all(half.flags.is_on_cpu and (not half.check or half.check.is_ready) for half in self.readings.values())

    @property
    def alarms(self) -> list[ExitCheck]:
        return [check for check in self.raised if self.is_alarm(check)]

    def is_alarm(self, exit_check: ExitCheck) -> bool:
        return exit_check.role == "gradient" or (exit_check.name, exit_check.test) not in self.plan.masks

    @property
    def prefix(self) -> str:
        """After a graph break inside a submodule, names in the graph are relative to that submodule."""
        modules = self.stack.modules
        roots = (owner for outermost in modules[-1:] if (owner := facts_of(outermost).owner()) is not None)
        paths = (path for root in roots for path, module in root.named_modules() if module is modules[0])
        return users_path(next(paths, ""))

    def note(self, half: Half, layout: FlagLayout, inputs: Any, outputs: Sequence[Any]) -> Sequence[Any]:
        """Keep what a half has to show, and give its outputs without the flags."""
        readings = self.readings[half] = Readings(layout, next(CLOCK), Flags(layout, outputs[layout.count :]), {})
        for at in layout.handed_on + layout.scalars if self.is_part else layout.handed_on:
            readings.storages[at] = Gone(outputs[at]).storage
        if layout.written or layout.gradients:
            tensors = [*map(inputs.__getitem__, layout.written), *map(outputs.__getitem__, layout.gradients)]
            if not (layout.is_plain and are_surely_finite(tensors)):
                readings.check = FiniteCheck(tensors)
        return outputs[: layout.count]

    def let_go_of_results(self) -> None:
        """After forward, let go of the large inputs that other graphs made, if a second run can make them again."""
        large = (self.args[at] for at, node in self.upstream.items() if node and is_too_large(self.args[at]))
        gone = {id(tensor): Gone(tensor) for tensor in large if call_of(base_of(tensor).grad_fn)}
        is_alone = not self.stack.is_distributed or (self.is_part and not any(map(is_sharded, self.stack.modules)))
        if gone and is_alone and self.function is not None and self.function.unit is not None:
            self._replace(lambda value: gone.get(id(value), value))

    def _replace(self, stand_in: Callable[[Any], Any]) -> None:
        roles = (role for role, _ in self.graph.names)
        self.args = [stand_in(arg) if role == "input" else arg for role, arg in zip(roles, self.args, strict=True)]
        self.given = {half: (names, list(map(stand_in, values))) for half, (names, values) in self.given.items()}

    def takes(self, other: "GraphCall", alarm: ExitCheck) -> bool:
        """Tell whether the value on which `other` raised the alarm is among this call's inputs or gradients."""
        half = half_of(alarm)
        storage = None if alarm.position is None else other.readings[half].storages.get(alarm.position)
        if other is self or storage is None or half not in self.given or (half == "forward" and self.time < other.time):
            return False
        given = (Gone(value) if isinstance(value, torch.Tensor) else value for value in self.given[half][1])
        return any(isinstance(value, Gone) and value.storage is storage for value in given)

    def let_go(self) -> None:
        """Free the inputs and incoming gradients while backward goes on, if it is known already that all is well."""
        if self.is_on_cpu and not self.read():
            self._replace(lambda value: Gone(value) if isinstance(value, torch.Tensor) else value)

    def read(self) -> bool:
        """Say whether there is an alarm. Only the first read of a step has an accelerator to wait for."""
        self.raised = []
        for readings in self.readings.values():
            layout = readings.layout
            self.raised += readings.flags.raised()
            if readings.check is not None and (spoiled := readings.check.read()):
                tests = [*layout.written.values(), *layout.gradients.values()]
                self.raised += (tests[at]["NaN" if math.isnan(spoiled[at]) else "inf"] for at in sorted(spoiled))
        return bool(self.raised and self.alarms)

    @property
    def fired(self) -> list[GuardedOp]:
        """Give the suspects that made or passed on Inf or NaN, in the order in which they ran."""
        return [suspect for half in self.readings.values() for suspect in half.flags.fired()]

    def release(self) -> None:
        """A user who keeps the loss keeps this call, and must not keep the batch with it."""
        self.args, self.given, self.saved, self.readings, self.function = (), {}, None, {}, None
        self.stack, self.replicas, self.upstream, self.first_weight = _NO_STACK, None, {}, None


def call_of(node: Node | None) -> GraphCall | None:
    return getattr(getattr(node, NOTE, None), "call", None)


def half_of(alarm: ExitCheck) -> Half:
    return "backward" if alarm.role == "gradient" else "forward"
