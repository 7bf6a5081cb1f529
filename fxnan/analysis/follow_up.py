"""What a report can do later with its model: check edits, and write a witness as a test."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from fxnan._torch.ops import unwatched
from fxnan.findings import Finding
from fxnan.fixes.mend import Mending, mend
from fxnan.graph.devices import current_autocast, under_autocast
from fxnan.graph.program import Program
from fxnan.report.regression.writer import write_test
from fxnan.witness.evidence import failures_of
from fxnan.witness.survey import Job, survey


@dataclass(frozen=True)
class WithModel:
    """Keeps the model and the failing runs, and none of the graphs."""

    job: Job
    failing: Sequence[Program]
    autocast: dict[str, torch.dtype] = field(default_factory=current_autocast)

    def diff(self) -> str:
        return self.mending().diff

    def mending(self, leave: Iterable[Finding] = ()) -> Mending:
        with unwatched(), under_autocast(self.autocast):
            found = survey(self.job)
            found.add(each for program in self.failing for each in failures_of(program))
            return mend(self.job, found, leave={(each.file, each.line, each.op) for each in leave})

    def write_test(self, path: Path, findings: list[Finding], build: Callable[[], Any] | None) -> None:
        with unwatched():
            write_test(path, self.job.program, findings, build, self.autocast)
