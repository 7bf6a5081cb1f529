"""The table of causes. Each reads a `Case`, may run experiments, and knows nothing of the others.

Several can hold at once: a NaN in the batch also makes an op leave its domain. The one of the lowest rank is then
given, and plainer evidence has a lower rank.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from fxnan import kinds
from fxnan.findings import Cause
from fxnan.graph.sites import caller_among
from fxnan.ranges.floats import dtype_name
from fxnan.report.text import where
from fxnan.runtime.diagnosis import experiments
from fxnan.runtime.diagnosis.case import Case, NotShown, Shown, Verdict
from fxnan.runtime.diagnosis.events import WATCH_IT
from fxnan.runtime.diagnosis.origins import empty_rows, maker_of
from fxnan.runtime.diagnosis.suspects import Culprits, Suspects, place_of
from fxnan.runtime.history.history import past_of
from fxnan.runtime.journal.batches import Origin, are_clean_when_loaded
from fxnan.runtime.journal.step import SHARDED
from fxnan.runtime.state.finite import spoiled_among

_ABSURD_WEIGHT, _VAST_OPERAND = 1e8, 1e15
_OUT_OF_RANGE = (kinds.LOG_DOMAIN, kinds.NEGATIVE_ROOT, kinds.BCE_DOMAIN, kinds.INVERSE_DOMAIN, kinds.FAILED_CHECK)
_NOTHING_COUNTS = (kinds.EMPTY_MEAN, kinds.ZERO_DENOMINATOR)
_FINITE_AGAIN = "from the same batch, weights and random state, a second run is finite"
Test = Callable[[Case], Verdict]
CAUSES: dict[int, tuple[Cause, Test]] = {}
"""The key is the rank."""


def cause(name: Cause, *, rank: int) -> Callable[[Test], Test]:
    def enter(test: Test) -> Test:
        assert rank not in CAUSES, f"two causes have rank {rank}"
        CAUSES[rank] = name, test
        return test

    return enter


@cause("code", rank=5)
def carried_over(case: Case) -> Verdict:
    """The model is given a spoiled result of its own, from a step that has been reported."""
    if (unit := next((call for call in case.trial.noted.units if call.carries_fault), None)) is None:
        return NotShown()
    summary = "the script carries a result of the faulty step before into this one"
    fix = "reset what the loop carries from step to step, such as a hidden state, when it is not finite"
    place = {"stack": caller_among(unit.positions), "cause": "this call is given Inf or NaN", "samples": ()}
    return Shown(summary, fix, place=place | {"kind": kinds.ARRIVED.name, "op": "", "operands": (), "index": None})


@cause("weights", rank=10)
def spoiled_from_the_start(case: Case) -> Verdict:
    """A weight, a buffer or an optimizer's state held the value before this run trained it."""
    event, name = case.event, _source(case)
    if event.arrived_in == "optimizer":
        return Shown("the optimizer's state held the value before its first step in this run")
    if not case.came_in_state:
        is_born = event.op and not case.is_update and case.kind is not kinds.ARRIVED
        return NotShown("the value was born in this step" if is_born else "")
    if case.spoiled_in_training:
        return NotShown(f"{name} was finite when training began")
    made = maker_of(case.trial.noted.root, event.source) if event.arrived_in == "buffer" and event.source else None
    if made is not None:
        fix = f"mend the values from which this line makes {name}"
        fix += ", or the checkpoint if you have loaded one" if made[1] else "; no checkpoint holds it"
        evidence = [f"it was first read at {where(event.frame)}"]
        return Shown(f"{name} has been spoiled since it was made", fix, evidence, place={"stack": (made[0],)})
    fix = f"mend the checkpoint or the initialisation that {name} comes from, or load an earlier checkpoint"
    return Shown(f"{name} was spoiled before this run trained it", fix, ["no update in this run was seen to write it"])


@cause("code", rank=20)
def leak_past_a_mask(case: Case) -> Verdict:
    """The script expects NaN in its data and masks the result, which does not protect the gradient."""
    suspects = _arrived_with_the_batch(case)
    if suspects is None or (stack := case.trial.noted.leak_of(suspects.field)) is None:
        return NotShown()
    summary = f"the script tests `{suspects.field}` for NaN, and yet passes its NaN to this line"
    fix = "replace the NaN first, as with nan_to_num(): a mask on the result does not protect the gradient"
    return Shown(summary, fix, details={"field": suspects.field}, place={"stack": stack})


@cause("code", rank=19)
def leak_past_a_given_mask(case: Case) -> Verdict:
    """The batch comes with a mask that is 0 just where its NaN are, and the step multiplies by it."""
    suspects = _arrived_with_the_batch(case)
    if suspects is None or (mask := case.batch.mask_for(suspects.field)) is None or case.trial.program is None:
        return NotShown()
    name, program = suspects.field, case.trial.program
    cleaned = program.with_inputs(lambda own, values: values.nan_to_num(0, 0, 0) if own == name else values)
    if case.trial.run(cleaned).fails is not False:
        return NotShown()
    summary = f"`{mask}` is meant to remove the NaN in `{name}`, but 0 times NaN is NaN"
    place = {"stack": stack} if (stack := case.trial.noted.first_use_of(name)) else {}
    fix = f"replace the NaN first, with `{name}.nan_to_num()`"
    return Shown(summary, fix, details={"field": name}, place=place, is_tried=True)


@cause("data", rank=21)
def spoiled_batch(case: Case) -> Verdict:
    """The batch holds Inf or NaN."""
    if (suspects := _arrived_with_the_batch(case)) is not None:
        is_cured, evidence = case.is_cured_without(suspects)
        shown, source = _blame_samples(case, suspects, evidence, is_cured=is_cured), None
        if suspects.field in case.trial.inputs:
            source = case.trial.source_of(suspects.field or "")
        if isinstance(source, Origin) and are_clean_when_loaded(source, shown.details["dataset_indices"]):
            fix = (
                "mend the random transform in the data set that can make it, as by a root or a log of a negative value"
            )
            summary = f"{shown.summary}, which a random transform has made"
            evidence = [*evidence, "loaded again with other random numbers, it is finite"]
            return replace(shown, summary=summary, fix=fix, evidence=evidence, is_tried=False)
        return shown
    is_unexplained = not (case.is_update or case.event.op) and case.trial.program is None
    if is_unexplained and (suspects := case.batch.spoiled(None)) is not None:
        evidence = [f"the step could not be run again without it, because {case.trial.obstacle}"]
        return _blame_samples(case, suspects, evidence)
    return NotShown()


@cause("compiler", rank=30)
def compiler(case: Case) -> Verdict:
    """The step fails again when compiled, whatever random numbers it draws, and is finite uncompiled."""
    if case.event.replayed and case.lies_in_the_step:
        return NotShown("it fails uncompiled too" if case.trial.noted.is_compiled else "")
    if not (case.did_not_recur and case.fails_compiled):
        return NotShown()
    if case.trial.again.draws and not experiments.fails_compiled(case.trial, reseeds=False):
        return NotShown()
    fix = "leave this function uncompiled, with torch.compiler.disable, and report it as the compiler's bug"
    return Shown("the compiled step fails again, and the uncompiled one does not", fix, [_FINITE_AGAIN])


@cause("transient", rank=31)
def transient(case: Case) -> Verdict:
    """The same ops on the same operands are finite when they run again."""
    trial = case.trial
    if case.lies_in_the_step and case.event.replayed:
        return NotShown("it fails again when run again")
    if case.lies_in_the_step and trial.again.fails is None:
        reason = trial.obstacle if trial.program is None else "its code raised an error"
        reason = "the step needs other ranks" if trial.needs_other_ranks else reason
        is_split = reason == SHARDED or trial.needs_other_ranks
        what = "no experiment could be run" if is_split else "the step could not be run again"
        return NotShown(evidence=[f"{what}, because {reason}"])
    if not case.did_not_recur:
        return NotShown()
    if case.doubt:
        return NotShown(evidence=[f"a second run is finite, but that proves nothing, because {case.doubt}"])
    return Shown(
        "the step failed once, and does not when it is run again",
        "suspect a race or unwritten memory in a custom kernel, and then the hardware; a skipped step loses nothing",
        [_FINITE_AGAIN, "so are two more, and their finite values are those of the first"],
        place={} if case.comparison is None or case.event.op else case.comparison.sighting(),
        rules_out={"code": "the same ops on the same operands are finite", "data": "the batch is the same"},
    )


@cause("data", rank=40)
def absurd_batch(case: Case) -> Verdict:
    """A few values of the batch dwarf the others, and the step is finite without them."""
    if not (case.lies_in_the_step and case.trial.inputs):
        return NotShown()
    if (suspects := case.batch.absurd()) is None:
        return NotShown("the batch holds no absurd value")
    if _has_crept_up(case, suspects):
        return NotShown(f"`{suspects.field}` has grown from step to step, as what a model feeds back to itself does")
    is_cured, evidence = case.is_cured_without(suspects)
    if is_cured or (is_cured is None and case.kind.goal == "overflow"):
        return _blame_samples(case, suspects, evidence, is_cured=is_cured)
    return NotShown(evidence=evidence)


@cause("data", rank=45)
def targets_out_of_range(case: Case) -> Verdict:
    """The loss takes probabilities as its target, and has no lower bound for any other."""
    losses = () if case.history is None else case.history.of("loss")
    is_falling = any(sample.total < 0 for series in losses for sample in series.recent)
    if not (is_falling and case.lies_in_the_step) or not (found := experiments.targets_out_of_range(case.trial)):
        return NotShown()
    (loss, value), fields = found, case.batch.fields.items()
    field = next((name for name, values in fields if values.is_floating_point() and (values == value).any()), None)
    summary = f"a target of {loss} is {value:g}, and outside 0 to 1 that loss has no lower bound"
    how = f"divide it by {value:g}" if value > 1 else "map -1 to 0, or leave such rows out"
    return Shown(
        summary, f"bring {f'`{field}`' if field else 'the target'} into 0 to 1: {how}", details={"field": field}
    )


@cause("data", rank=50)
def earlier_shock(case: Case) -> Verdict:
    """An absurd sample left the loss finite, and threw the weights so far that a later step failed."""
    if case.history is None or case.history.shock is None or case.trends is None:
        return NotShown()
    step, culprits = case.history.shock
    if case.event.spoiled == ("optimizer",) and step == case.history.step - 1:
        return _blame_samples(case, culprits.suspects, [], earlier=culprits)
    if not case.has_diverged or abs(step - case.trends.onset) > 1 or _has_crept_up(case, culprits.suspects):
        return NotShown()
    lead = f"the run was thrown off at step {step}, where "
    shown = _blame_samples(case, culprits.suspects, case.trends.evidence(), earlier=culprits, lead=lead)
    return replace(shown, details={**shown.details, "onset": step})


@cause("divergence", rank=51)
def divergence(case: Case) -> Verdict:
    """Magnitudes grew over several steps."""
    if (trends := case.trends) is None or case.history is None or not trends.rises:
        return NotShown()
    if not case.has_diverged:
        is_calm = case.history.step > case.history.first_step and max(map(trends.factor, trends.rises)) < 10
        return NotShown("nothing had grown far in the steps before" if is_calm and trends.factor("weights") < 2 else "")
    reason, module = trends.reason(case.name_of, case.batch.typical_size()), trends.module(case.name_of)
    where = f" in `{module}`" if module else ""
    return Shown(
        f"growth began at step {trends.onset}{where}; most likely {reason.words}",
        reason.advice,
        trends.evidence(),
        details={"onset": trends.onset, "module": module},
        rules_out={"data": "an earlier batch fails too"} if case.fails_on_earlier_batch else {},
    )


@cause("optimizer", rank=60)
def update(case: Case) -> Verdict:
    """Finite gradients gave a spoiled weight."""
    if not case.is_update:
        return NotShown()
    if case.event.spoiled == ("gradients",):
        return Shown("the gradients were spoiled between backward() and the update")
    return Shown("the forward and the backward pass were finite, and the update was not")


@cause("data", rank=70)
def unfit_samples(case: Case) -> Verdict:
    """Some samples are finite and still of no use: they have no label, or a value outside the range of all others."""
    if case.lies_in_the_step and case.kind in _NOTHING_COUNTS and (suspects := case.batch.unlabelled()) is not None:
        return _blame_samples(case, suspects, case.is_cured_without(suspects)[1], keeps_fix=case.is_in_library)
    for suspects in case.batch.out_of_bounds() if case.lies_in_the_step and case.kind in _OUT_OF_RANGE else ():
        is_where_it_failed = set(case.event.samples) <= set(suspects.rows)
        if is_where_it_failed and experiments.fails_without(case.trial, suspects.rows, case.batch.size) is False:
            return _blame_samples(case, suspects, ["without that part of the batch, the step is finite"], is_cured=True)
    return NotShown()


@cause("weights", rank=75)
def untrained_token(case: Case) -> Verdict:
    """The batch has a token whose embedding is all 0, and each norm layer multiplies its gradient."""
    if not (case.lies_in_the_step and case.event.phase == "backward" and case.kind.goal == "overflow"):
        return NotShown()
    for name, weight, is_empty in empty_rows(case.trial.noted.root):
        for field, tokens in case.batch.fields.items():
            hits = torch.isin(tokens, is_empty.nonzero().cpu()) if tokens.dtype is torch.int64 else None
            if hits is None or not (tokens.dim() and hits.any()):
                continue
            trained = weight.where(~is_empty[:, None], weight[~is_empty][0])
            if experiments.fails_with_weights(case.trial, {name: trained}) is False:
                token, rows = int(tokens[hits][0]), hits.reshape(len(hits), -1).any(1).nonzero().flatten().tolist()
                indices, samples = case.batch.samples(Suspects(field, rows))
                summary = f"row {token} of `{name}` is all 0, as that of an untrained token is, and it is in {samples}"
                fix = f"give that row the values of a trained token, or pad with another token than {token}"
                return Shown(summary, fix, details={"dataset_indices": tuple(indices), "field": field}, is_tried=True)
    return NotShown()


@cause("precision", rank=80)
def precision(case: Case) -> Verdict:
    """The step fails in a narrow float, and is finite in float32."""
    trial, event = case.trial, case.event
    if not (case.lies_in_the_step and trial.again.fails):
        return NotShown()
    if not trial.again.narrow:
        return NotShown("the step has no float narrower than float32")
    if (fails := experiments.fails_in_float32(trial)) is not False:
        return NotShown("it fails in float32 too" if fails else "")
    dtype = min(map(dtype_name, trial.again.narrow), key=lambda name: name != "float16")
    subject = f"`{event.module}`" if event.module else "this line"
    summary = f"the step fails in {dtype}, and is finite in float32"
    if dtype == "float16" and case.kind.goal == "overflow" and experiments.fails_in_bfloat16(trial) is False:
        return Shown(summary, "move from float16 to bfloat16", is_tried=True)
    is_said = case.kind is kinds.OVERFLOW and (case.is_in_library or dtype != "float16")  # by the advice for the op
    return Shown(summary, event.fix if is_said else f"{event.fix}; or keep {subject} in float32")


@cause("weights", rank=90)
def first_weights(case: Case) -> Verdict:
    """The weights were finite when they were loaded or initialised, and far too large."""
    history = case.history
    if not case.lies_in_the_step or case.kind is not kinds.OVERFLOW or history is None or not history.first_sizes:
        return NotShown()
    size, key = max((size, key) for key, size in history.first_sizes.items() if not math.isnan(size))
    if size >= _ABSURD_WEIGHT:
        name = case.name_of(history.subjects[key]())
        fix = f"mend the checkpoint or the initialisation that `{name}` comes from"
        return Shown(f"`{name}` held absurd values before this run trained it", fix)
    is_first_pass = history.step == history.first_step and case.event.phase == "forward"
    is_vast = any(max(-operand.low, operand.high) > _VAST_OPERAND for operand in case.event.operands)
    if is_first_pass and is_vast and experiments.fails_with_smaller_weights(case.trial, 10) is False:
        fix = "initialise the weights on a smaller scale, as torch.nn.init.kaiming_normal_ does, or add norm layers"
        evidence = ["with a tenth of each weight, the step is finite"]
        return Shown("the initial weights make the activations grow from layer to layer", fix, evidence)
    return NotShown()


@cause("data", rank=100)
def blank_samples(case: Case) -> Verdict:
    """A library's op fails on a few samples that hold nothing, and the user can mend only the data."""
    suspects = _few_failing_rows(case) if case.is_in_library else None
    if suspects is None or not suspects.field:
        return NotShown()
    is_cured, evidence = case.is_cured_without(suspects)
    return _blame_samples(case, suspects, evidence, keeps_fix=True) if is_cured else NotShown()


@cause("code", rank=101)
def code(case: Case) -> Verdict:
    """An op left its domain on ordinary data and weights."""
    if not (case.lies_in_the_step and case.event.op) or case.kind is kinds.ARRIVED or _is_lone_overflow(case):
        return NotShown()
    suspects = _few_failing_rows(case)
    if case.trial.again.draws and case.trial.again.fails and not case.trial.fails_afresh():
        evidence = ["with other random numbers, the same batch is finite"]
        return Shown("an op left its domain on a random draw, for which no sample is to blame", evidence=evidence)
    is_cured, evidence = (False, []) if suspects is None else case.is_cured_without(suspects)
    if suspects is None or not is_cured:
        return Shown("an op left its domain on ordinary data and weights", evidence=evidence)
    indices, samples = case.batch.samples(suspects)
    holding = f", with {suspects.holding}{place_of(suspects)}" if suspects.field else ""
    details = {"dataset_indices": tuple(indices), "field": suspects.field}
    return Shown(f"the op leaves its domain on {samples}{holding}", "", evidence, details, rules_out={"data": ""})


@cause("unknown", rank=1000)
def unknown(case: Case) -> Verdict:
    """This always holds, and says what stood in the way."""
    if case.spoiled_in_training:
        fix = f"look at what writes to {_source(case)} between two steps, such as a checkpoint that is loaded"
        return Shown(f"{_source(case)} was spoiled between two steps, by code that fxnan did not see", fix)
    if case.did_not_recur:
        fix = "read what was ruled out above, and run the step under fxnan.watch(), which checks each op as it runs"
        return Shown("it did not happen again", fix)
    if spoiled_among(case.trial.noted.strays):
        return Shown("the value was computed from weights, by code that fxnan did not see", WATCH_IT)
    if _is_lone_overflow(case):
        return Shown("a value overflowed, and nothing is known of the steps before")
    return Shown("the evidence decides nothing")


def _source(case: Case) -> str:
    return f"`{case.event.source}`" if case.event.source else "a weight"


def _is_lone_overflow(case: Case) -> bool:
    return case.kind is kinds.OVERFLOW and case.trial.program is None and case.trends is None


def _arrived_with_the_batch(case: Case) -> Suspects | None:
    """The value was in an input, or a line that prepares the batch wrote it there."""
    event = case.event
    is_written = case.kind is kinds.CONSTANT and case.trial.noted.is_preparation(event.frame)
    if not (is_written or event.arrived_in in ("input", "constant")) or spoiled_among(case.trial.noted.strays):
        return None
    return case.batch.spoiled(event.source) or Suspects(event.source, event.samples, (), "Inf or NaN")


def _has_crept_up(case: Case, suspects: Suspects) -> bool:
    """Tell whether an input that comes from no loader or table has grown through each of the last steps."""
    past, name = past_of(case.history), suspects.field
    if past is None or name not in case.trial.inputs or case.trial.source_of(name or "") is not None:
        return False
    shape, peaks = (now := case.trial.inputs[name or ""]).shape, []
    for recording in filter(None, (part.recording for step in past.last_steps(4) for part in step.backwards[:1])):
        alike = (data for old in recording.data.values() if (data := old.tensor()).shape == shape)
        peaks.append(max((data.abs().max().item() for data in alike if data.dtype == now.dtype), default=0.0))
    return len(peaks) == 4 and all(after > 1.05 * before > 0 for before, after in itertools.pairwise(peaks))


def _few_failing_rows(case: Case) -> Suspects | None:
    size = case.batch.size
    rows = case.event.samples if size > 1 else range(size)
    is_few = case.lies_in_the_step and bool(case.event.op) and 0 < len(rows) <= max(size // 4, 1)
    return case.batch.blank(tuple(rows)) if is_few else None


def _blame_samples(
    case: Case,
    suspects: Suspects,
    evidence: Sequence[str],
    *,
    earlier: Culprits | None = None,
    lead: str = "",
    keeps_fix: bool = False,
    is_cured: bool | None = None,
) -> Shown:
    _, indices, samples, size = earlier or case.batch.culprits(suspects)
    verb = "hold" if len(indices or suspects.rows) > 1 else "holds"
    place = place_of(suspects._replace(field=None) if f"`{suspects.field}`" in samples else suspects)
    value, comma, remark = suspects.holding.partition(",")
    summary = f"{lead}{samples} {verb} {value}{place}{comma}{remark}" if value else f"{samples} cannot be used"
    subject = f"`{suspects.field}`" if suspects.field else "the value"
    fix = f"mend the code, the file or the environment that {subject} comes from"
    if indices:
        fix = f"mend or drop {samples}"
    if len(suspects.rows) == size > 1 and suspects.field:
        fix = f"every row has it, so mend the code or the file that makes the values{place_of(suspects)}"
    details = {"dataset_indices": tuple(indices), "field": suspects.field, "columns": tuple(suspects.columns)}
    rows = {"samples": case.event.samples or tuple(suspects.rows)} if earlier is None else {}
    is_tried = bool(is_cured and suspects.rows and not keeps_fix) and len(suspects.rows) < size
    return Shown(summary, "" if keeps_fix else fix, evidence, details, rows, is_tried=is_tried)
