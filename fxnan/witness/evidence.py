"""What real runs showed, and the faults that wait for such a run."""

from dataclasses import dataclass, field

from fxnan._torch.ops import is_random
from fxnan.findings import Witness
from fxnan.graph.program import Program
from fxnan.graph.record import record
from fxnan.graph.run import runs_clean
from fxnan.graph.step import Step
from fxnan.hazards.faults import Fault
from fxnan.ranges.interpreter import Ranges
from fxnan.ranges.registry import has_rule
from fxnan.trace.tracer import Tracer


@dataclass(frozen=True)
class Evidence:
    """A fault that a real run showed, or came close to."""

    fault: Fault
    program: Program
    words: str
    """What is special about the run. Empty for the example."""
    vouched: bool
    """Whether the run used only the example and declared ranges."""
    is_random: bool
    """Whether the step draws random numbers."""

    def witness(self, description: str) -> Witness:
        run = self.program
        seed = run.seed if self.is_random else None
        return Witness(
            description=description, args=run.args, kwargs=run.kwargs, target=run.target, state=run.state, seed=seed
        )


def evidence_in(step: Step, tracer: Tracer, program: Program, words: str, *, vouched: bool) -> list[Evidence]:
    draws = any(is_random(node.target) for node in step.graph.nodes)
    return [Evidence(fault, program, words, vouched, draws) for fault in (*tracer.faults(step), *tracer.close_calls)]


def observe(program: Program, words: str = "", *, vouched: bool = True) -> list[Evidence]:
    """Record the run afresh, since it may take another path than the example."""
    return evidence_in(*record(program, has_rule, Tracer), program, words, vouched=vouched)


def failures_of(program: Program, *, vouched: bool = True) -> list[Evidence]:
    """The model runs plainly first, and is recorded only if it fails."""
    evidence = [] if runs_clean(program) else observe(program, vouched=vouched)
    return [each for each in evidence if not each.fault.is_close_call]


@dataclass(frozen=True)
class Path:
    """One recorded step, and its analysis."""

    program: Program
    step: Step
    ranges: Ranges


@dataclass
class Suspect:
    """Everything that is known against one spot."""

    path: Path
    """The one on which the ranges first allow the fault."""
    possible: list[Fault] = field(default_factory=list)
    seen: list[Evidence] = field(default_factory=list)
    """The best first."""

    @property
    def faults(self) -> list[Fault]:
        return self.possible + [each.fault for each in self.seen]
