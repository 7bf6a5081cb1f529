"""Read a script's data, for the ranges of its inputs and for the samples that hold Inf or NaN."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import torch

from fxnan import kinds
from fxnan.audit.targets import Declared
from fxnan.findings import Finding
from fxnan.graph.program import Program
from fxnan.graph.run import outcome_of
from fxnan.graph.sites import caller_among
from fxnan.guarantees import Labels, Mask
from fxnan.hazards.causes import number_text
from fxnan.ranges.inputs import InputRange, input_ranges
from fxnan.runtime.journal.batches import Origin, more_batches, samples_behind
from fxnan.runtime.journal.inputs import Selection
from fxnan.runtime.journal.models import variable_for
from fxnan.runtime.journal.step import NotedStep

_SEEN = "seen in the script's data; --range declares another"
_MOST_VALUES = 2**22  # of the data set, that are read for the inputs' ranges
_MOST_BATCHES = 256
_MOST_TRIED = 8  # batches with Inf or NaN in one input


class _OtherBatch(NamedTuple):
    inputs: dict[str, torch.Tensor]
    source: Origin | Selection


class ScriptData:
    def __init__(self, step: NotedStep) -> None:
        self._step, self._examples = step, step.program.inputs
        sources = {name: step.more_of(value) for value, name in step.names.items()}
        self._tables = {name: source for name, source in sources.items() if isinstance(source, Selection)}
        self._loaded: list[_OtherBatch] = []
        origins = {name: source for name, source in sources.items() if isinstance(source, Origin)}
        for draw in {id(origin.draw): origin.draw for origin in origins.values()}.values():
            fields = {name: origin.field for name, origin in origins.items() if origin.draw is draw}
            size = max(self._examples[name].numel() for name in fields) or 1
            for its_draw, batch in more_batches(draw, min(max(_MOST_VALUES // size, 1), _MOST_BATCHES)):
                inputs = {name: batch[field] for name, field in fields.items() if field in batch}
                self._loaded.append(_OtherBatch(inputs, Origin(its_draw, "")))
        self._fields = {name: origin.field for name, origin in origins.items()}

    def ranges(self, declared: Mapping[str, Declared]) -> dict[str, InputRange]:
        """A range that the user gives goes before the one seen in the data."""
        found = {name: _range_of(example, self._more_of(name)) for name, example in self._examples.items()}
        seen = input_ranges(self._examples, {name: each for name, each in found.items() if each is not None})
        return {
            name: given if given.origin == "declared" or found[name] is None else replace(seen[name], origin=_SEEN)
            for name, given in input_ranges(self._examples, declared).items()
        }

    def spoiled_samples(self, program: Program) -> Iterator[Finding]:
        """A script may expect NaN and mask it, so a sample counts only if the step fails on it."""
        for name in self._examples:
            for batch, _ in zip(self._spoiled_batches(name), range(_MOST_TRIED), strict=False):
                if _fails_on(program, batch.inputs) and outcome_of(program).fails is False:
                    yield self._finding(name, batch)
                    break

    def _more_of(self, name: str) -> list[torch.Tensor]:
        if name in self._tables:
            return [self._tables[name].table]
        return [batch.inputs[name] for batch in self._loaded if name in batch.inputs]

    def _spoiled_batches(self, name: str) -> Iterator[_OtherBatch]:
        yield from (batch for batch in self._loaded if name in batch.inputs and _spoiled_rows(batch.inputs[name]))
        if (own := self._tables.get(name)) is not None:
            for row in _spoiled_rows(own.table):
                rows, alike = [row, *own.rows[1:]], (pair for pair in self._tables.items() if pair[1].rows == own.rows)
                yield _OtherBatch({key: other.table[rows] for key, other in alike}, Selection(own.table, rows))

    def _finding(self, name: str, batch: _OtherBatch) -> Finding:
        values, source = batch.inputs[name], batch.source
        row = _spoiled_rows(values)[0]
        if isinstance(source, Selection):
            table = variable_for(source.table)
            sample = f"row {source.rows[row]} of {f'`{table}`' if table else 'the table'}"
        else:
            indices = samples_behind(source._replace(field=self._fields[name]), values, [row])
            sample = f"sample {indices[0]} of the data set" if indices else "a sample of the data set"
        value = self._step.value_named(name)
        reader = next(call for call in self._step.calls if value in call.operands)
        worst = number_text(values[row][~values[row].isfinite()].flatten()[0].item())
        return Finding(
            stack=caller_among(reader.positions),
            severity="error",
            kind=kinds.ARRIVED.name,
            phase="forward",
            op=name,
            cause=f"{sample} holds {worst} in `{name}`, and the step fails on it",
            fix=f"mend or drop {sample}",
        )


def _fails_on(program: Program, inputs: Mapping[str, torch.Tensor]) -> bool:
    other = program.with_inputs(lambda name, example: inputs[name].to(example) if name in inputs else example)
    return bool(outcome_of(other).fails)


def _spoiled_rows(values: torch.Tensor) -> list[int]:
    if not (values.is_floating_point() and values.layout is torch.strided and values.dim() and values.numel()):
        return []
    return (~values.isfinite()).reshape(len(values), -1).any(1).nonzero().flatten().tolist()


def _range_of(example: torch.Tensor, more: list[torch.Tensor]) -> Declared | None:
    """If no row of a mask or of labels is empty in the script's data, none will be."""
    if example.layout is not torch.strided or example.is_complex() or not example.numel():
        return None
    tensors = [tensor.detach().cpu() for tensor in (example, *more)]
    values = torch.cat([tensor.flatten().double() for tensor in tensors])
    if not (finite := values[values.isfinite()]).numel():
        return None
    low, high = finite.min().item(), finite.max().item()
    if more and example.dim() > 1 and example.shape[-1] > 1:
        is_mask = bool(((values == 0) | (values == 1)).all())
        if is_mask and all(tensor.any(-1).all() for tensor in tensors):
            return Mask(first=all(bool(tensor[..., 0].all()) for tensor in tensors))
        if low == -100 and not example.is_floating_point() and bool(((values >= 0) | (values == low)).all()):
            fewest = min(int((tensor >= 0).flatten(1).sum(1).min()) for tensor in tensors)
            return Labels(max(int(high), 0) + 1, at_least=min(fewest, 2))
    return None if example.dtype == torch.bool else (low, high)
