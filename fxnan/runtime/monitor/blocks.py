"""Open a door into the monitor for a block of code, and judge what the block leaves behind."""

import contextlib
import re

from fxnan._torch.interception import is_paused
from fxnan.errors import FxnanError, NonFiniteError
from fxnan.graph.checks import TOO_LARGE, is_overwritten, is_refusal
from fxnan.graph.devices import is_the_users
from fxnan.runtime.diagnosis.overwrites import event_for_overwrite
from fxnan.runtime.diagnosis.trial import Trial
from fxnan.runtime.journal.journal import THIS_THREAD
from fxnan.runtime.journal.risky import noting_risky_ops
from fxnan.runtime.monitor import hooks
from fxnan.runtime.monitor.follower import Door, Follower
from fxnan.runtime.monitor.gates import judge_state
from fxnan.runtime.monitor.refusals import confined
from fxnan.runtime.respond.policy import Policy
from fxnan.runtime.respond.rewind import look_back
from fxnan.runtime.respond.updates import UPDATES
from fxnan.runtime.respond.verdict import respond

_ABOUT_NAN = re.compile(r"\b(nans?|infs?)\b|finit|diverge", re.IGNORECASE)


class Block:
    """Follows this thread while it is open. Inside a second run it does nothing."""

    def __init__(self, door: Door, *, is_lazy: bool = False) -> None:
        """If it `is_lazy`, the thread's tensor functions are noted only once it has called a model."""
        self._is_lazy = is_lazy
        self.door, self.journal, self._exits = door, THIS_THREAD.journal, contextlib.ExitStack()
        reader = self.journal.reader
        self.follower = reader if isinstance(reader, Follower) else Follower(self.journal)
        self._before = self.follower.backwards, self.follower.updates

    def __enter__(self) -> "Block":
        journal, follower = self.journal, self.follower
        if is_paused():
            return self
        with contextlib.ExitStack() as exits:
            exits.callback(hooks.detach, self)
            self._leave_routine()
            hooks.attach(self, confines=self.door.policy is not None and not self.door.takes_notes)
            if journal.reader is None:
                exits.enter_context(journal.read_by(follower, is_lazy=self._is_lazy))
            elif not (journal.is_inside or journal.stretch.awaits_backward()):
                journal.do(journal.end_pass)
            follower.doors.append(self.door)
            exits.callback(follower.doors.remove, self.door)
            if self.door.takes_notes and journal.op_mode is None:
                exits.enter_context(noting_risky_ops(journal, confined))
            self._exits = exits.pop_all()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self._exits:
            self._leave_routine()
            if (policy := self.door.policy) is None or self.door not in self.follower.doors:
                return
            if self._is_lazy and not (self.follower.has_seen_anything or self.journal.stretch.owners):
                return
            if error is None or (isinstance(error, SystemExit) and not error.code):
                self.journal.do(self._finish, policy)
            elif isinstance(error, Exception | SystemExit) and not isinstance(error, FxnanError):
                self.journal.do(self._explain, error, policy)

    def start_afresh(self) -> None:
        """Forget all that came before a fork. Tensor functions are noted again once a model has been called."""
        doors, self.follower, self._before = self.follower.doors, Follower(self.journal), (0, 0)
        self.journal.stop()
        self.follower.doors, self.journal.reader, UPDATES.unread = doors, self.follower, []
        self.journal.start()

    def _leave_routine(self) -> None:
        if self.journal.reader is not None and not is_paused():
            self.journal.catch_up()
            self.journal.trust([])

    def _finish(self, policy: Policy) -> None:
        journal, follower, is_watchful = self.journal, self.follower, self.door.is_watchful
        if journal.unit is not None:  # the block lies inside a module, and the one around it will judge
            return
        backwards, updates = follower.backwards - self._before[0], follower.updates - self._before[1]
        is_whole = not (is_watchful or self.door.supervises)
        journal.end_aftermath()
        follower.settle(waits=True)
        follower.council.meet()
        if updates > 1 or is_whole:  # no later step will read the last check
            UPDATES.judge()
        survivors = is_watchful and not (backwards or self.door.supervises)
        if survivors or journal.stretch.results or journal.stretch.owners:
            try:
                follower.passes.judge(policy, with_numbers=not is_watchful, with_survivors=survivors)
                follower.passes.settle()
            finally:
                journal.turn_over()
        for history in list(follower.histories) if is_whole else ():
            judge_state(history, policy)
            look_back(history, policy)

    def _explain(self, error: BaseException, policy: Policy) -> None:
        """One of PyTorch's errors gives way to the fault behind it. The user's own gets the fault as a note."""
        is_torchs, follower = is_refusal(error) or TOO_LARGE in str(error) or is_overwritten(error), self.follower
        try:
            if not is_the_users(error):  # a device that has failed cannot be asked
                follower.settle(waits=True)
                follower.council.meet()
                UPDATES.judge()
            if is_overwritten(error):
                if self.door.is_watchful and (event := event_for_overwrite(self.journal, error, follower.last_update)):
                    respond(event, Trial(self.journal), policy, "raise")
            elif is_torchs or isinstance(error, AssertionError | SystemExit) or _ABOUT_NAN.search(str(error)):
                follower.passes.judge_unfinished(policy, with_data=self.door.is_watchful)
        except NonFiniteError as fault:
            if is_torchs:
                raise fault from error
            error.add_note(str(fault))
