"""Fit the ranges that the user has declared to the steps of a script."""

import math
from collections.abc import Mapping, Sequence

from fxnan.audit.step import ScriptStep
from fxnan.audit.targets import Declared
from fxnan.errors import InputError
from fxnan.ranges.inputs import input_ranges
from fxnan.runtime.journal.entries import Call, NotedTensor, Stretch


class DeclaredRanges:
    """Holds the ranges that the user has declared. Each must name an input of at least one step."""

    def __init__(self, declared: Mapping[str, Declared]) -> None:
        self._declared = declared
        self._unused: dict[str, InputError | None] = dict.fromkeys(declared)

    def step_for(
        self, roots: list[NotedTensor], stretch: Stretch, units: Sequence[Call], *, is_last: bool
    ) -> ScriptStep:
        """The step keeps the journal's names, such as `input.1`, if the ranges use one."""
        step = ScriptStep(roots, stretch, units)
        if step.obstacle:
            raise InputError(f"the script's first step cannot be analysed, because {step.obstacle}")
        if errors := _misfits(step, self._declared):
            noted = ScriptStep(roots, stretch, units, is_as_noted=True)
            step = noted if _misfits(noted, self._declared).keys() < errors.keys() else step
        self._unused = {key: errors.get(key) for key in self._unused.keys() - self.of(step).keys()}
        if is_last:
            self.check_keys()
        return step

    def of(self, step: ScriptStep) -> dict[str, Declared]:
        unknown = _misfits(step, dict.fromkeys(self._declared, (-math.inf, math.inf)))
        return {key: given for key, given in self._declared.items() if key not in unknown}

    def check_keys(self) -> None:
        for error in filter(None, self._unused.values()):
            raise error


def _misfits(step: ScriptStep, declared: Mapping[str, Declared]) -> dict[str, InputError]:
    errors = {}
    for key, given in declared.items():
        try:
            input_ranges(step.program.inputs, {key: given})
        except InputError as error:
            errors[key] = error
    return errors
