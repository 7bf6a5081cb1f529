"""Jot down the calls of a step that repeats the one before. They are noted in full only if something needs them."""

import abc
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from fxnan._torch import autograd, interception
from fxnan._torch.interception import Keywords, Listener
from fxnan._torch.weak import Ref
from fxnan.errors import INTERNAL_ERRORS
from fxnan.graph.generators import torch_random_state
from fxnan.graph.sites import positions_to_caller
from fxnan.runtime.journal.entries import LONGEST_STRETCH, Call
from fxnan.runtime.journal.ledger import SCALARS, SMALL, Ledger
from fxnan.runtime.journal.models import facts_of

FLAT = SCALARS | {torch.Tensor, nn.Parameter}


class Jotter(Ledger, Listener):
    """A jotting keeps its tensors alive, so the journal catches up once they take more than a little room."""

    def __init__(self) -> None:
        super().__init__()
        self.unit: Call | None = None
        self.plain_models: dict[int, Ref[nn.Module]] = {}
        """The reader has found that a step of these, by id, repeats itself. Such a step is only jotted down."""
        self._room, self._stateless, self._draws = 0, False, True

    @abc.abstractmethod
    def catch_up(self) -> None: ...

    @abc.abstractmethod
    def keep_state(self, model: Any) -> object: ...

    @abc.abstractmethod
    def _after_unit(self, call: Call, result: Any) -> None: ...

    def trust(self, models: Sequence[nn.Module]) -> None:
        """Have the steps of these models jotted down. What has been jotted must not outlive any of them."""
        self.plain_models = {id(model): Ref(model, self._drop_jottings) for model in models}
        self._stateless = all(facts_of(model).state.is_idle for model in models)
        self._draws = any(facts_of(model).draws for model in models)

    def _drop_jottings(self, _: object) -> None:
        self.jottings, self.plain_models = [], {}

    def _jot(self, function: Any, args: Any, kwargs: Any, *, draws: bool, is_method: bool = False) -> bool:
        """Jot down a call that is about to run, if that is enough to note it later."""
        try:
            if not FLAT.issuperset(map(type, args[is_method:])):
                args = tuple(argument[:] if type(argument) is list else argument for argument in args)
                parts = (part for given in args for part in (given if type(given) in (list, tuple) else [given]))
                if is_method or not FLAT.issuperset(map(type, parts)):
                    return False
            if not interception.is_ordinary() or (kwargs and not _are_plain(kwargs)):
                return False
            if type(function) is Ref and not self._stateless:
                self.keep_state(function())
            self._room = self._room if self.jottings else SMALL
            random, first = torch_random_state() if draws else None, autograd.next_sequence_number()
            self.jottings.append([function, args, kwargs or None, positions_to_caller(sys._getframe(2)), random, first])
        except INTERNAL_ERRORS:  # it takes the long way, on which the journal can step aside
            return False
        return True

    def _jot_result(self, result: Any) -> Any:
        if not (jottings := self.jottings):  # it has been noted in full while it ran
            if self.unit is not None:
                self._after_unit(self.unit, result)
            return result
        jottings[-1] += autograd.next_sequence_number(), result
        for snapshot in self.stretch.snapshots if type(jottings[-1][0]) is Ref else ():
            snapshot.note_end()
        if not isinstance(jottings[-1][0], type):
            for part in result if type(result) is tuple else [result]:
                is_plain = type(part) is torch.Tensor and part.is_cpu
                self._room -= max(part.numel() * part.itemsize, SMALL // LONGEST_STRETCH) if is_plain else SMALL
        if self._room <= 0:
            self.catch_up()
        return result


def _are_plain(kwargs: Keywords) -> bool:
    return FLAT.issuperset(map(type, kwargs.values())) and not (kwargs.get("inplace") or kwargs.get("out") is not None)
