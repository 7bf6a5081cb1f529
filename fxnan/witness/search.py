"""The search behind `confirm=True`: patterns first, then descents over the inputs, and only then over the weights."""

import itertools
import random
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from fxnan._util.progress import progress
from fxnan.graph.run import runs_clean
from fxnan.hazards.faults import OpLine
from fxnan.ranges.floats import format_of
from fxnan.witness.draws import promising_seeds
from fxnan.witness.evidence import Evidence, Suspect, failures_of
from fxnan.witness.guided import Guide, Recording
from fxnan.witness.patterns import in_turns, input_patterns
from fxnan.witness.shrink import shrunk
from fxnan.witness.space import Point, Space, changes, is_vouched
from fxnan.witness.words import describe

_STEPS_IN_A_BUDGET, _LEAST_SECONDS, _MOST_SECONDS = 100, 5.0, 120.0
_PATTERNS_END, _INPUTS_END, _WEIGHTS_END = 0.25, 0.5, 0.9
"""The parts of the budget by which each stage gives way to the next. The rest is for shrinking."""
_UNPROMPTED = 56
"""How many patterns are tried although no finding waits for a witness: they can show what the ranges assumed away."""
_OTHER_SEEDS, _SEEDS_IN_A_TURN = 2, 32

Stream = Iterator[Point | None]


@dataclass(frozen=True)
class Outcome:
    evidence: dict[OpLine, Evidence]
    """The best for each spot at which a run failed, here or before the search."""
    budget: float
    timed_out: bool

    @property
    def failure(self) -> str:
        """What to say of a finding that has no witness."""
        if self.timed_out:
            return f"the search found no failing input in its {self.budget:g} s, which proves nothing; raise budget="
        return "the search tried all that it knows and found no failing input, which proves nothing"


def search(space: Space, suspects: Mapping[OpLine, Suspect], budget: float | None) -> Outcome:
    """By default the budget, in seconds, is the time of 100 steps, within limits."""
    if budget is None:
        start = time.monotonic()
        runs_clean(space.program)
        budget = round(min(max(_STEPS_IN_A_BUDGET * (time.monotonic() - start), _LEAST_SECONDS), _MOST_SECONDS))
    with progress("searching for failing inputs", budget) as show, torch.inference_mode(False):
        return _Search(space, suspects, budget, show).run()


@dataclass(frozen=True)
class _Find:
    evidence: Evidence
    point: Point
    by_chance: bool
    """The run fails only with some random numbers."""

    @cached_property
    def doubt(self) -> tuple[bool, bool]:
        """The search goes on while there is any, since real data seldom holds subnormal values."""
        return self.by_chance, any(map(_has_subnormals, self.point.values()))


class _Search:
    def __init__(
        self, space: Space, suspects: Mapping[OpLine, Suspect], budget: float, show: Callable[[float, str], None]
    ) -> None:
        assert space.program.seed is not None
        self._space, self._suspects, self._seed = space, suspects, space.program.seed
        self._budget, self._show, self._start = budget, show, time.monotonic()
        self._finds: dict[OpLine, _Find] = {}
        self._tried: set[int] = set()

    def run(self) -> Outcome:
        for spot, suspect in self._suspects.items():
            for evidence in suspect.seen[:1]:
                self._keep(spot, evidence, self._space.point_of(evidence.program))
        guides = self._guides()
        stages = [
            (in_turns(self._patterns(), *map(self._other_seeds, self._suspects)), _PATTERNS_END),
            (in_turns(*(self._while_open(spot, guide.over_inputs()) for spot, guide in guides.items())), _INPUTS_END),
            (in_turns(*(self._while_open(spot, guide.over_weights()) for spot, guide in guides.items())), _WEIGHTS_END),
        ]
        cut_short = [stream for stream, end in stages if not self._drain(stream, end)]
        has_ended = not self._is_wanting() or self._drain(in_turns(*cut_short), _WEIGHTS_END)
        best = {spot: self._polished(spot, find) for spot, find in self._finds.items()}
        return Outcome(best, self._budget, timed_out=not has_ended)

    def _guides(self) -> dict[OpLine, Guide]:
        recordings: dict[int, Recording] = {}
        guides = {}
        for spot, suspect in self._suspects.items():
            if self._is_open(spot):
                seeded = replace(suspect.path.program, seed=self._seed)
                recording = recordings.setdefault(id(suspect.path), Recording(seeded))
                guides[spot] = Guide(suspect.faults, recording, self._space, self._seed)
        return guides

    def _patterns(self) -> Stream:
        points = input_patterns(list(self._space.inputs.values()), random.Random(self._seed))
        yield from itertools.islice(points, _UNPROMPTED)
        yield from itertools.takewhile(lambda _: self._is_wanting(), points)

    def _other_seeds(self, spot: OpLine) -> Stream:
        """It keeps what it finds itself, since a point has no seed."""
        for count, seed in enumerate(promising_seeds(self._suspects[spot], self._seed)):
            if spot in self._finds:
                return
            for evidence in () if seed is None else failures_of(replace(self._space.program, seed=seed), vouched=True):
                self._keep(OpLine.of(evidence.fault), evidence, {})
            if seed is not None or count % _SEEDS_IN_A_TURN == 0:
                yield None

    def _while_open(self, spot: OpLine, stream: Stream) -> Stream:
        while self._is_open(spot):
            try:
                yield next(stream)
            except StopIteration:
                return

    def _is_open(self, spot: OpLine) -> bool:
        return spot not in self._finds or any(self._finds[spot].doubt)

    def _is_wanting(self) -> bool:
        return any(map(self._is_open, self._suspects))

    def _has_time(self, end: float) -> bool:
        spent = time.monotonic() - self._start
        self._show(spent, f"{len(self._finds)} of {len(self._suspects.keys() | self._finds.keys())} confirmed")
        return spent < end * self._budget

    def _drain(self, stream: Stream, end: float) -> bool:
        """Whether the stream ran out before its time did."""
        while self._has_time(end):
            try:
                point = next(stream)
            except StopIteration:
                return True
            if point is not None and self._is_new(point := changes(point)):
                for evidence in self._failures(point):
                    self._keep(OpLine.of(evidence.fault), evidence, point)
        return False

    def _is_new(self, point: Point) -> bool:
        mark = hash(frozenset((each, _fingerprint(value)) for each, value in point.items()))
        is_new = bool(point) and mark not in self._tried
        self._tried.add(mark)
        return is_new

    def _failures(self, point: Point) -> list[Evidence]:
        """Only the user's own model, run as it is and inside the assumptions, can give evidence."""
        if not all(each.admits(value) for each, value in point.items()):
            return []
        return failures_of(self._space.program_at(point), vouched=is_vouched(point))

    def _failure_at(self, spot: OpLine, point: Point) -> _Find | None:
        evidence = next((each for each in self._failures(point) if OpLine.of(each.fault) == spot), None)
        return None if evidence is None else _Find(evidence, point, self._is_by_chance(evidence))

    def _is_by_chance(self, evidence: Evidence) -> bool:
        seeds = ((self._seed + 1 + count) % 2**32 for count in range(_OTHER_SEEDS * evidence.is_random))
        return any(runs_clean(replace(evidence.program, seed=seed)) for seed in seeds)

    def _keep(self, spot: OpLine, evidence: Evidence, point: Point) -> None:
        """Changed weights count only at a spot that is suspected: any net overflows if its weights are extreme."""
        if self._is_open(spot) and (spot in self._suspects or not evidence.program.state):
            find = _Find(evidence, point, self._is_by_chance(evidence))
            if spot not in self._finds or find.doubt < self._finds[spot].doubt:
                self._finds[spot] = find

    def _polished(self, spot: OpLine, find: _Find) -> Evidence:
        def fails(point: Point) -> bool:
            nonlocal find
            smaller = self._failure_at(spot, changes(point)) if self._has_time(1.0) else None
            if smaller is None or smaller.doubt > find.doubt:
                return False
            find = smaller
            return True

        if find.point:
            shrunk(find.point, fails)
        words = describe(find.point, self._space)
        if find.by_chance and (words or find.evidence.program.seed != self._seed):
            words = f"{words or 'the example'}, after torch.manual_seed({find.evidence.program.seed})"
        return replace(find.evidence, words=words)


def _has_subnormals(value: torch.Tensor) -> bool:
    is_wide = value.is_floating_point() and value.dtype != torch.float16  # in float16 they are everyday values
    return is_wide and bool(((value != 0) & (value.abs() < format_of(value.dtype).normal)).any())


def _fingerprint(value: torch.Tensor) -> tuple[int, int]:
    """Sums of its bytes, plain and by position. A clash only skips a candidate."""
    data = value.reshape(-1).contiguous().view(torch.uint8).int()
    places = torch.arange(len(data), dtype=torch.int32, device=data.device)
    return int(data.sum()), int((data * (places % 8191)).sum())
