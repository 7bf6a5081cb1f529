"""Check one batch of a trainer's evaluation, for its callback."""

import contextlib
from collections.abc import Iterator, Sequence

import torch

from fxnan.findings import Event
from fxnan.runtime.compiled.monitor import this_thread
from fxnan.runtime.journal.entries import Call
from fxnan.runtime.journal.journal import Journal, Reader, journal_for
from fxnan.runtime.policy import Action, Policy, announce, choose
from fxnan.runtime.script.passes import Passes


class _Evaluator(Reader):
    def __init__(self, journal: Journal, policy: Policy) -> None:
        self._passes, self._outer = Passes(journal, policy), journal.reader

    def after_unit(self, call: Call, results: Sequence[torch.Tensor]) -> None:
        self._passes.note_results(call, results)

    def after_read(self, call: Call) -> None:
        self._passes.note_read(call)

    def after_pass(self) -> None:
        self._passes.judge()

    def hear(self, event: Event, action: Action, message: str) -> None:
        self._outer.hear(event, action, message)


@contextlib.contextmanager
def evaluation(policy: Policy) -> Iterator[None]:
    """The policy also takes the faults that a guard catches meanwhile."""
    with journal_for(lambda journal: _Evaluator(journal, policy), takes_over=True) as journal:
        thread = this_thread.state
        outer, thread.supervisor = thread.supervisor, lambda event: announce(event, choose(policy, event), policy)
        try:
            yield
        finally:
            thread.supervisor = outer
        with journal.suspended():
            journal.end_pass()
