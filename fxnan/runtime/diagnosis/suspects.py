"""Find the rows of a batch that hold what the others do not, and the samples of the data set behind them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch.utils.data import default_collate

from fxnan.graph.later import Later
from fxnan.hazards.causes import number_text
from fxnan.report.text import listed
from fxnan.runtime.diagnosis.trial import Trial
from fxnan.runtime.journal.batches import Origin, samples_behind
from fxnan.runtime.journal.inputs import Selection
from fxnan.runtime.journal.models import variable_for
from fxnan.runtime.state.snapshot import holds_plain_floats, is_plain

_ABSURD_FACTOR, _ABSURD_SIZE, _LEAST_ABSURD = 100.0, 1e15, 50.0
_LEAST_PEERS = 12  # values that keep a bound, before one that breaks it is suspect
_MOST_ELEMENTS, _MOST_AT_ONCE = 2**27, 2**20


class Suspects(NamedTuple):
    field: str | None
    rows: Sequence[int]
    """There are none if the field has no dimension for the batch."""
    columns: Sequence[int] = ()
    holding: str = ""
    """This is wrong with them, as in "NaN"."""


class Culprits(NamedTuple):
    """Stands for the suspects of a batch, and keeps none of its tensors."""

    suspects: Suspects
    indices: list[int]
    words: str
    batch_size: int


class Batch:
    """Holds the inputs of a step on the host."""

    def __init__(self, trial: Trial) -> None:
        self._trial, self.size = trial, trial.batch_size or 0
        if [tensor.dim() for tensor in trial.inputs.values()] == [1] and not trial.source_of(*trial.inputs):
            self.size = 0  # it is one observation

    @cached_property
    def fields(self) -> dict[str, torch.Tensor]:
        return _on_host(self._trial.inputs)

    def spoiled(self, first: str | None) -> Suspects | None:
        """Find NaN or Inf. A field with nothing but -inf is a mask, unless it is the one to look at `first`."""
        for name in sorted(self.fields, key=lambda name: name != first):
            bad = ~(values := self.fields[name]).isfinite()
            if (bad if name == first else bad & ~(values.real < 0)).any():
                return self._at(name, bad, number_text(values[bad][0].real.item()))
        return None

    def mask_for(self, name: str | None) -> str | None:
        """Find the field of zeros and ones that is 0 wherever this one is not finite, and nowhere else."""
        bad = ~self.fields[name].isfinite() if name in self.fields else None
        for other, mask in self.fields.items() if bad is not None and not bad.all() else ():
            if bad is not None and other != name and mask.dim() and ((mask == 0) | (mask == 1)).all():
                shape = mask.squeeze().shape
                if bad.squeeze().shape[: len(shape)] == shape:
                    holes = bad.reshape(mask.numel(), -1).any(1)
                    is_only_there = mask.dtype == torch.bool or mask.numel() > self.size or holes.sum() > 1
                    if is_only_there and torch.equal(holes, mask.flatten() == 0):
                        return other
        return None

    def absurd(self) -> Suspects | None:
        """Find the values that dwarf those of the other rows, or those of an earlier batch."""
        olds, inputs = self._trial.earlier_inputs, self._trial.inputs
        inputs = self.fields if sum(map(torch.numel, inputs.values())) <= _MOST_AT_ONCE else inputs
        now = _on_host({name: _row_sizes(values) for name, values in inputs.items() if _has_rows(values)})
        before = _on_host({name: _row_sizes(olds[name]) for name in now if name in olds and _has_rows(olds[name])})
        found = list[tuple[float, Suspects]]()
        for name, peaks in now.items():
            levels = [peaks[peaks > 0].quantile(0.7, interpolation="lower").item()] if (peaks > 0).sum() > 2 else []
            levels += [before[name].max().item() or math.inf] if name in before else []
            limit = _ABSURD_FACTOR * min(levels, default=math.inf)
            if peaks.max() <= max(min(limit, _ABSURD_SIZE), _LEAST_ABSURD) or name not in self.fields:
                continue
            values = self.fields[name]
            sizes = values.abs().nan_to_num_(0, 0, 0)
            limit = min(limit, math.inf if values.max() <= 0 else _ABSURD_SIZE)
            if (bad := sizes > max(limit, _LEAST_ABSURD)).any():
                worst, rest = values.flatten()[sizes.argmax()].item(), sizes[~bad]
                usual = min(levels) if levels and min(levels) * _ABSURD_FACTOR < abs(worst) else None
                usual = usual or (rest.max().item() if rest.numel() else 0)
                words = number_text(worst) + (f", where the usual size is {usual:.3g}" if usual else "")
                found.append((abs(worst) / limit, self._at(name, bad, words)))
        return max(found, key=lambda pair: pair[0], default=(0, None))[1]

    def out_of_bounds(self) -> Iterator[Suspects]:
        """Find the few values below 0 or above 1, in a field whose others are not."""
        for name, values in self._floats():
            bounds = {"below 0": values < 0, "above 1": (values > 1) if bool((values >= 0).all()) else None}
            for words, bad in bounds.items():
                if bad is not None and bad.any() and values.numel() - bad.sum() >= _LEAST_PEERS:
                    found = self._at(name, bad, f"{number_text(values[bad][0].item())}, and no other is {words}")
                    if 0 < len(found.rows) <= self.size // 4 and bad.float().mean() <= 0.1:
                        yield found

    def unlabelled(self) -> Suspects | None:
        """Recognise a batch in which every label is a negative placeholder. A language model skips a row's first."""
        for name, values in self.fields.items():
            if not (values.is_floating_point() or values.is_complex()) and values.dim() and values.dtype != torch.bool:
                read = values[:, 1:] if values.dim() == 2 and values.shape[1] > 1 else values
                if (label := read.flatten()[0].item()) < 0 and bool((read == label).all()):
                    return Suspects(name, range(len(values)), (), f"no label but {label}")
        return None

    def blank(self, rows: Sequence[int]) -> Suspects:
        """Give the rows, with the field in which they alone are uniform, if there is one."""
        for name, values in self.fields.items():
            if values.dim() > 1 and len(values) == self.size > max(rows, default=0) and not values.is_complex():
                flat = values.flatten(1)
                if flat.shape[1] > 1 and (flat == flat[:, :1]).all(1).nonzero().flatten().tolist() == list(rows):
                    return Suspects(name, rows, (), f"nothing but {flat[rows[0], 0].item()}")
        return Suspects(None, rows)

    def typical_size(self) -> tuple[float, str]:
        """Give the median of the rows' largest values, for the field in which that is greatest."""
        rows = ((_row_sizes(field), name) for name, field in self._floats() if field.max() > 0)
        return max(((peaks.median().item(), name) for peaks, name in rows), default=(0.0, ""))

    def samples(self, suspects: Suspects) -> tuple[list[int], str]:
        """Give the suspects' indices in the data set, and words for them."""
        names = [name for name, tensor in self._trial.inputs.items() if tensor.shape[:1] == (self.size,)]
        for name in [*filter(None, [suspects.field]), *names] if suspects.rows or self.size == 1 else ():
            source = self._trial.source_of(name) if name in self._trial.inputs else None
            if source is not None and (rows := self._trial.noted.rows_in_source(name, suspects.rows)) is None:
                break
            if isinstance(source, Origin) and rows is not None:
                is_traced = rows is suspects.rows or source.draw.collate is default_collate
                if is_traced and (indices := samples_behind(source, self._trial.inputs[name], rows)):
                    return indices, f"{_counted('sample', indices)} of the data set"
            elif isinstance(source, Selection) and rows is not None and len(source.rows) == self.size:
                indices, table = sorted({source.rows[row] for row in rows}), variable_for(source.table)
                return indices, f"{_counted('row', indices)} of {f'`{table}`' if table else 'the table'}"
        return [], f"{_counted('row', suspects.rows)} of the batch" if suspects.rows else "the batch"

    def culprits(self, suspects: Suspects) -> Culprits:
        return Culprits(suspects, *self.samples(suspects), self.size)

    def _floats(self) -> Iterator[tuple[str, torch.Tensor]]:
        return ((name, data) for name, data in self.fields.items() if data.is_floating_point() and data.dim())

    def _at(self, name: str, bad: torch.Tensor, holding: str) -> Suspects:
        if self.size not in bad.shape[:2]:
            return Suspects(name, (), (), holding)
        bad = bad.movedim(bad.shape.index(self.size), 0)  # a sequence may have time first
        rows = bad.reshape(self.size, -1).any(1).nonzero().flatten().tolist()
        columns = bad.any(0).nonzero().flatten().tolist() if bad.dim() == 2 else []
        return Suspects(name, rows, columns if len(columns) < bad.shape[-1] else (), holding)


def _has_rows(values: torch.Tensor) -> bool:
    return holds_plain_floats(values) and values.dim() > 0 and values.numel() > 0


def _row_sizes(values: torch.Tensor) -> torch.Tensor:
    """Give the largest finite magnitude in each row. A healthy run calls this, so it copies little at a time."""
    parts = values.detach().split(max(_MOST_AT_ONCE // values[0].numel(), 1))
    return torch.cat([part.abs().nan_to_num_(0, 0, 0).reshape(len(part), -1).amax(1) for part in parts])


def _on_host(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Fetch them all with one wait."""
    pending = {}
    for name, tensor in tensors.items():
        if is_plain(tensor) and 0 < tensor.numel() <= _MOST_ELEMENTS:
            is_narrow = tensor.is_floating_point() and tensor.itemsize < 4
            pending[name] = Later(tensor.detach().float() if is_narrow else tensor.detach())
    return {name: later.on_host() for name, later in pending.items()}


def _counted(noun: str, numbers: Sequence[int]) -> str:
    return f"{noun}s {listed(numbers)}" if len(numbers) > 1 else f"{noun} {listed(numbers)}"


def place_of(suspects: Suspects) -> str:
    """Say where in a sample the suspects are, as in " in `x`, column 5"."""
    parts = [f"`{suspects.field}`"] if suspects.field else []
    parts += [_counted("column", suspects.columns)] if suspects.columns else []
    return f" in {', '.join(parts)}" if parts else ""
