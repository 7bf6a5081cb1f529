"""Test each cause of a fault in turn, from the plainest evidence to the least plain, and give advice that fits it."""

import contextlib
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from fxnan import kinds
from fxnan._torch.interception import listener
from fxnan._torch.ops import outside_modes, unwatched
from fxnan._util.progress import progress
from fxnan.errors import GuardWarning
from fxnan.findings import Cause, Diagnosis, Event
from fxnan.graph import sites
from fxnan.graph.devices import is_out_of_memory
from fxnan.kinds.kind import KINDS
from fxnan.ranges.floats import dtype_name
from fxnan.runtime.blame import SPOILED_STATE
from fxnan.runtime.diagnosis import experiments
from fxnan.runtime.diagnosis.divergence import Trends
from fxnan.runtime.diagnosis.suspects import Batch, Suspects, place_of
from fxnan.runtime.diagnosis.transient import Comparison
from fxnan.runtime.diagnosis.trial import Trial
from fxnan.runtime.finite import FiniteCheck
from fxnan.runtime.journal.entries import name_of as function_name
from fxnan.runtime.journal.models import names_in_running_code
from fxnan.runtime.state import STATE

_ABSURD_WEIGHT = 1e8
_OUT_OF_RANGE = (kinds.LOG_DOMAIN, kinds.NEGATIVE_ROOT, kinds.BCE_DOMAIN, kinds.INVERSE_DOMAIN, kinds.FAILED_CHECK)
_NOTHING_COUNTS = (kinds.EMPTY_MEAN, kinds.ZERO_DENOMINATOR)
_READ_ON = "read what was ruled out above, and run the step under fxnan.watch(), which checks each op as it runs"


def diagnosed(event: Event, trial: Callable[[], Trial] = Trial, weights: Sequence[torch.Tensor] = ()) -> Event:
    """`weights` are those that the step trains. It never raises, since the fault must be reported all the same."""
    if event.diagnosis is not None or event.kind == kinds.INPLACE_WRITE.name:
        return event
    if (journal := listener()) is not None:
        journal.stretch.is_spoiled = True
    try:
        with outside_modes(), contextlib.nullcontext() if journal is None else journal.suspended():
            step = trial()
            with unwatched():
                return _Inquiry(event, step, weights, journal).conclude()
    except Exception as error:
        if not is_out_of_memory(error):
            warnings.warn(f"fxnan could not diagnose a fault: {error!r}", GuardWarning, stacklevel=1)
        words = "the experiments ran out of memory" if is_out_of_memory(error) else "the experiments failed"
        return replace(event, diagnosis=Diagnosis(cause="unknown", summary=words))


class _Inquiry:
    def __init__(self, event: Event, trial: Trial, weights: Sequence[torch.Tensor], journal: Any) -> None:
        if not event.op and event.phase != "update" and (born := trial.birth()) is not None:
            event = replace(born, reaches=event.reaches or born.reaches, spoiled=event.spoiled or born.spoiled)
        self._event, self._trial, self._batch, self._journal = event, trial, Batch(trial), journal
        self._weights = list(weights or (() if trial.model is None else trial.model.parameters()))
        self._history = STATE.histories.find(self._weights)
        has_finite_weights = event.phase != "update" and event.kind != kinds.ARRIVED.name
        self._growth = None if self._history is None else Trends(self._history, has_finite_weights=has_finite_weights)
        self._kind = KINDS[event.kind]
        self._evidence: list[str] = []
        self._ruled_out: dict[Cause, str] = {}

    def conclude(self) -> Event:
        tests: list[Callable[[], Event | None]] = [self._shock, self._divergence, self._update]
        if self._event.phase != "update":
            tests = [self._spoiled_state, self._spoiled_batch, self._unrepeated, self._absurd_batch, *tests[:2]]
            tests += [self._unfit_samples, self._precision, self._first_weights, self._code]
        with progress("diagnosing a fault", len(tests)) as show:
            for count, test in enumerate(tests):
                show(count, "")
                if (event := test()) is not None:
                    return event
        raise AssertionError("the last test always has a verdict")

    def _verdict(self, cause: Cause, summary: str, fix: str = "", **more: Any) -> Event:
        """Without a `fix`, the advice for the op stands."""
        ruled_out = tuple(f"{other}: {why}" for other, why in self._ruled_out.items() if other != cause)
        diagnosis = Diagnosis(cause=cause, summary=summary, evidence=tuple(self._evidence), ruled_out=ruled_out, **more)
        return replace(self._event, diagnosis=diagnosis, fix=fix or self._event.fix)

    @cached_property
    def _name_of(self) -> Callable[[object], str]:
        return names_in_running_code(self._trial.model)

    @cached_property
    def _fails_earlier(self) -> bool | None:
        fails = experiments.fails_on_earlier_batch(self._trial)
        if fails is not None:
            self._evidence.append(f"with the same weights, the batch before {'fails too' if fails else 'is finite'}")
        return fails

    def _update(self) -> Event:
        if SPOILED_STATE in self._event.cause:
            return self._verdict("weights", "the optimizer's state held the value before its first step in this run")
        if not self._event.op:
            return self._verdict("optimizer", "the gradients were spoiled between backward() and the update")
        return self._verdict("optimizer", "the forward and the backward pass were finite, and the update was not")

    def _spoiled_state(self) -> Event | None:
        """A weight or a buffer that held the value before the step."""
        event = self._event
        if self._kind is not kinds.ARRIVED or not event.cause.startswith(("weight", "buffer")):
            return None
        name, sizes = (
            f"`{event.source}`" if event.source else "a weight",
            self._history.first_sizes if self._history else {},
        )
        spoiled = [self._weights[at] for at in FiniteCheck(self._weights).read()]
        trained = [each for each in spoiled if math.isfinite(sizes.get(id(each), math.nan))]
        if not trained or event.cause.startswith("buffer"):
            self._evidence.append("no update in this run was seen to write the value")
            fix = f"mend the checkpoint or the initialisation that {name} comes from, or load an earlier checkpoint"
            return self._verdict("weights", f"{name} was spoiled before this run trained it", fix)
        self._ruled_out["weights"] = f"{name} was finite when training began"
        if (by_optimizer := STATE.updates.fault_among(trained)) is not None:
            self._event = by_optimizer
            return self._shock() or self._divergence() or self._update()
        if (found := self._shock() or self._divergence()) is not None:
            return found
        if self._journal is not None and (writer := self._journal.writer_of(trained[0])) is not None:
            stack, kind = sites.caller_among(writer.positions), kinds.UPDATE.name
            self._event = replace(
                event, stack=stack, phase="update", kind=kind, op=function_name(writer.function).strip("_")
            )
            fix = "look for a division by 0 or the root of a negative number in this update, and check its step size"
            return self._verdict("optimizer", f"this line was the last to write {name}, after finite gradients", fix)
        fix = f"look at what writes to {name} between two steps, such as a checkpoint that is loaded"
        return self._verdict("unknown", f"{name} was spoiled between two steps, by code that fxnan did not see", fix)

    def _spoiled_batch(self) -> Event | None:
        event, noted = self._event, self._trial.noted
        is_written = self._kind is kinds.CONSTANT and noted is not None and noted.is_preparation(event.frame)
        if not event.op and self._trial.program is None and (found := self._batch.spoiled(None)) is not None:
            self._evidence.append(f"the step could not be run again without it, because {self._trial.obstacle}")
            return self._data(found, self._batch)
        if not (self._kind is kinds.ARRIVED or is_written) or "incoming gradient" in event.cause:
            if event.op and self._kind is not kinds.ARRIVED:
                self._ruled_out["weights"] = "the value was born in this step"
            return None
        suspects = self._batch.spoiled(event.source) or Suspects(event.source, event.samples, (), "Inf or NaN")
        if noted is not None and (leak := noted.leak_of(suspects.field)) is not None:
            self._event = replace(event, stack=leak)
            summary = f"the script tests `{suspects.field}` for NaN, and yet passes its NaN to this line"
            fix = "replace the NaN first, as with nan_to_num(): a mask on the result does not protect the gradient"
            return self._verdict("code", summary, fix, field=suspects.field)
        self._is_cured_without(suspects)
        return self._data(suspects, self._batch)

    def _is_cured_without(self, suspects: Suspects) -> bool | None:
        """Where no row would be left, an earlier batch stands in."""
        fails = experiments.fails_without(self._trial, suspects.rows, self._batch.size) if suspects.rows else None
        if fails is None:
            return None if self._fails_earlier is None else not self._fails_earlier
        rows = "that row" if len(suspects.rows) == 1 else "those rows"
        self._evidence.append(f"without {rows} of the batch, the step {'still fails' if fails else 'is finite'}")
        return not fails

    def _data(self, suspects: Suspects, batch: Batch, *, lead: str = "", keeps_fix: bool = False) -> Event:
        indices, samples = batch.samples(suspects)
        verb = "hold" if len(indices or suspects.rows) > 1 else "holds"
        place = place_of(suspects._replace(field=None) if f"`{suspects.field}`" in samples else suspects)
        place = place.replace(",", " in", 1) if place.startswith(",") else place
        first, comma, rest = suspects.holding.partition(",")
        summary = f"{lead}{samples} {verb} {first}{place}{comma}{rest}" if first else f"{samples} cannot be used"
        subject = f"`{suspects.field}`" if suspects.field else "the value"
        fix = (
            f"mend or drop {samples}"
            if indices
            else f"mend the code, the file or the environment that {subject} comes from"
        )
        if len(suspects.rows) == batch.size > 1 and suspects.field:
            fix = f"every row has it, so mend the code or the file that makes the values{place_of(suspects)}"
        if batch is self._batch and suspects.rows:
            self._event = replace(self._event, samples=self._event.samples or tuple(suspects.rows))
        more = {"dataset_indices": tuple(indices), "field": suspects.field, "columns": tuple(suspects.columns)}
        return self._verdict("data", summary, "" if keeps_fix else fix, **more)

    def _unrepeated(self) -> Event | None:
        """A fault that an uncompiled second run does not show."""
        trial = self._trial
        if self._event.replayed:
            self._ruled_out["transient"] = "it fails again when run again"
            self._ruled_out |= {"compiler": "it fails uncompiled too"} if trial.is_compiled else {}
            return None
        if trial.again.fails is not False:
            why = trial.obstacle if trial.program is None else "its code raised an error"
            self._evidence += [f"the step could not be run again, because {why}"] * (trial.again.fails is None)
            return None
        self._evidence.append("from the same batch, weights and random state, a second run is finite")
        if trial.is_compiled and (fails := experiments.fails_compiled(trial)) is not False:
            if fails and not (trial.again.draws and not experiments.fails_compiled(trial, reseeds=False)):
                fix = "leave this function uncompiled, with torch.compiler.disable, and report it as the compiler's bug"
                return self._verdict("compiler", "the compiled step fails again, and the uncompiled one does not", fix)
            trial.doubts.append("compiled code draws other random numbers" if fails else "it could not run compiled")
        comparison = Comparison(trial) if trial.roots and not (trial.doubts or trial.is_compiled) else None
        trial.doubts += ["it took another path"] * (comparison is not None and not comparison.is_same)
        if trial.doubts:
            self._evidence[-1] = f"a second run is finite, but that proves nothing, because {trial.doubts[0]}"
            return self._shock() or self._divergence() or self._verdict("unknown", "it did not happen again", _READ_ON)
        if comparison is not None and not self._event.op and (seen := comparison.sighting()) is not None:
            self._event = replace(self._event, stack=seen.site.stack, module=seen.site.module, cause=seen.words)
        self._ruled_out = {"code": "the same ops on the same operands are finite", "data": "the batch is the same"}
        fix = (
            "suspect a race or unwritten memory in a custom kernel, and then the hardware; a skipped step loses nothing"
        )
        return self._verdict("transient", "the step failed once, and does not when it is run again", fix)

    def _absurd_batch(self) -> Event | None:
        earlier = self._trial.earlier()
        if (suspects := self._batch.absurd({} if earlier is None else earlier.inputs)) is not None:
            cured = self._is_cured_without(suspects)
            if cured or (cured is None and self._kind.goal == "overflow"):
                return self._data(suspects, self._batch)
        elif self._trial.inputs:
            self._ruled_out["data"] = "the batch holds no absurd value"
        return None

    def _shock(self) -> Event | None:
        """An absurd sample that left the loss finite, and threw the weights so far that a later step failed."""
        if self._history is None or self._history.shock is None or not self._has_diverged or self._growth is None:
            return None
        step, (suspects, batch) = self._history.shock
        if abs(step - self._growth.onset) > 1:
            return None
        self._evidence = self._growth.evidence()
        return self._data(suspects, batch, lead=f"the run was thrown off at step {step}, where ")

    @cached_property
    def _has_diverged(self) -> bool:
        is_overflow = self._kind.goal == "overflow" or self._kind in (kinds.UPDATE, kinds.ARRIVED, kinds.UNEXPLAINED)
        is_narrow = bool(self._trial.again.narrow) if self._growth and self._event.phase != "update" else False
        return self._growth is not None and self._growth.is_divergence(is_overflow=is_overflow, is_narrow=is_narrow)

    def _divergence(self) -> Event | None:
        if (growth := self._growth) is None or self._history is None or not growth.rises:
            return None
        if not self._has_diverged:
            self._ruled_out |= {"divergence": "nothing had grown far in the steps before"} if self._history.step else {}
            return None
        self._evidence = growth.evidence()
        self._ruled_out |= (
            {"data": "the batch before fails too"} if experiments.fails_on_earlier_batch(self._trial) else {}
        )
        reason, module = growth.reason(self._batch.typical_size()), growth.module(self._name_of)
        summary = f"growth began at step {growth.onset}{f' in `{module}`' * bool(module)}; most likely {reason.words}"
        return self._verdict("divergence", summary, reason.advice, onset=growth.onset, module=module)

    def _unfit_samples(self) -> Event | None:
        """Samples whose values are finite, and still of no use."""
        if self._kind in _NOTHING_COUNTS and (suspects := self._batch.unlabelled()) is not None:
            _ = self._fails_earlier
            return self._data(suspects, self._batch, keeps_fix=self._is_in_library)
        for suspects in self._batch.out_of_bounds() if self._kind in _OUT_OF_RANGE else ():
            is_where_it_failed = set(self._event.samples) <= set(suspects.rows)
            if is_where_it_failed and experiments.fails_without(self._trial, suspects.rows, self._batch.size) is False:
                self._evidence.append("without that part of the batch, the step is finite")
                return self._data(suspects, self._batch)
        return None

    @property
    def _is_in_library(self) -> bool:
        return self._event.frame is not None and self._event.frame.in_library

    def _precision(self) -> Event | None:
        trial, event = self._trial, self._event
        if trial.again.fails and not trial.again.narrow:
            self._ruled_out["precision"] = "the step has no float narrower than float32"
        elif (fails := experiments.fails_in_float32(trial)) is True:
            self._ruled_out["precision"] = "it fails in float32 too"
        elif fails is False:
            dtype = min(map(dtype_name, trial.again.narrow), key=lambda name: name != "float16")
            has_range = self._kind.goal == "overflow" and dtype == "float16"
            other = (
                "move from float16 to bfloat16"
                if has_range
                else f"keep {f'`{event.module}`' if event.module else 'this line'} in float32"
            )
            fix = event.fix if other.split()[-1] in event.fix else f"{event.fix}; or {other}"
            return self._verdict("precision", f"the step fails in {dtype}, and is finite in float32", fix)
        return None

    def _first_weights(self) -> Event | None:
        """Weights that were finite when they were loaded or initialised, and far too large."""
        if self._kind is not kinds.OVERFLOW or self._history is None or not self._history.first_sizes:
            return None
        size, key = max((size, key) for key, size in self._history.first_sizes.items() if not math.isnan(size))
        if size >= _ABSURD_WEIGHT:
            name = self._name_of(self._history.subjects[key]())
            fix = f"mend the checkpoint or the initialisation that `{name}` comes from"
            return self._verdict("weights", f"`{name}` held absurd values before this run trained it", fix)
        if not self._history.step and self._event.phase == "forward" and self._is_deep_growth():
            self._evidence.append("with a tenth of each weight, the step is finite")
            fix = "initialise the weights on a smaller scale, as torch.nn.init.kaiming_normal_ does, or add norm layers"
            return self._verdict("weights", "the initial weights make the activations grow from layer to layer", fix)
        return None

    def _is_deep_growth(self) -> bool:
        """Whether the op overflowed only because its operand was vast already."""
        is_vast = any(max(-each.low, each.high) > 1e15 for each in self._event.operands)
        return is_vast and experiments.fails_with_smaller_weights(self._trial, 10) is False

    def _code(self) -> Event:
        event, batch = self._event, self._batch
        if not event.op:
            return self._verdict("unknown", "the evidence decides nothing")
        if self._kind is kinds.OVERFLOW and self._trial.program is None and self._growth is None:
            return self._verdict("unknown", "a value overflowed, and nothing is known of the steps before")
        rows = event.samples if batch.size > 1 else (0,) * batch.size
        is_few = 0 < len(rows) <= max(batch.size // 4, 1)
        suspects = batch.blank(rows) if is_few else None
        if suspects is None or not self._is_cured_without(suspects):
            return self._verdict("code", "an op left its domain on ordinary data and weights")
        if suspects.field and self._is_in_library:
            return self._data(suspects, batch, keeps_fix=True)
        indices, samples = batch.samples(suspects)
        holding = f", with {suspects.holding}{place_of(suspects)}" * bool(suspects.field)
        self._ruled_out.pop("data", None)
        summary = f"the op leaves its domain on {samples}{holding}"
        return self._verdict("code", summary, dataset_indices=tuple(indices), field=suspects.field)
