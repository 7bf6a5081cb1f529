"""Decide where a second run starts: at the tensors that reach the model, or further back in the data's preparation."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, cast

import torch

from fxnan._torch.autograd import base_of, version_of
from fxnan._torch.ops import NoCollectives
from fxnan.errors import INTERNAL_ERRORS
from fxnan.graph.run import NARROW
from fxnan.runtime.journal.batches import Origin
from fxnan.runtime.journal.entries import (
    Call,
    NotedTensor,
    Stretch,
    Trait,
    calls_behind,
    is_constant,
    name_of,
    traits_of,
)
from fxnan.runtime.journal.rerun import results_of
from fxnan.runtime.state.snapshot import is_plain
from fxnan.runtime.state.surroundings import quietly

_LONGEST_PREPARATION = 200  # calls
_SHUFFLES = ("index_select", "gather", "take_along_dim", "flip", "flipud", "roll", "sort")
SELECTIONS = ("__getitem__", "index_select")


class Selection(NamedTuple):
    """A script has taken these rows from a tensor by hand, to make a batch."""

    table: torch.Tensor
    rows: list[int]


class Preparation:
    """Knows the calls that touch only data. Each tensor that a model reads was kept, so they need not run again."""

    def __init__(self, stretch: Stretch) -> None:
        self._stretch = stretch
        self._overwritten = {value for call in stretch.calls for value in call.written}
        self._tensors: dict[NotedTensor, torch.Tensor | None] = {}
        self._unseen_sizes: set[torch.Size] = set()

    def note_argument(self, value: NotedTensor) -> None:
        """A model's argument that comes from outside PyTorch, as from a replay buffer, gives the size of a batch."""
        while value.call is not None and traits_of(value.call.function)[0] is Trait.MOVES:
            value = value.call.operands[0]
        if value.call is None and (tensor := self.tensor_of(value)) is not None and tensor.shape[:1] > (1,):
            self._unseen_sizes.add(tensor.shape[:1])

    def tensor_of(self, value: NotedTensor) -> torch.Tensor | None:
        """Give the tensor as it was made, which takes another call if it is gone or has been overwritten."""
        if value not in self._tensors:
            tensor = value.reference() if value.kept is None else value.kept
            if not value.is_weight and (tensor is None or value in self._overwritten or self.has_changed(value)):
                tensor = None if value.call is None or value.is_derived else self._made_again(value, value.call)
            self._tensors[value] = tensor
        return self._tensors[value]

    def has_changed(self, value: NotedTensor) -> bool:
        """Tell whether anything has written to a tensor since it was kept. A weight may move."""
        return value.kept is not None and not value.kept.requires_grad and version_of(value.kept) != value.version

    def is_short(self, value: NotedTensor) -> bool:
        return len(calls_behind([value], self._stretch)) <= _LONGEST_PREPARATION

    def source_of(self, value: NotedTensor) -> Origin | Selection | None:
        """Find the loader or the table from which the value has its rows."""
        size = None if value.kept is None else value.kept.shape[:1]
        lineage = [value]
        while lineage[-1].origin is None and (call := lineage[-1].call) and call.operands:
            lineage.append(next((value for value in call.operands if value.origin), call.operands[0]))
        if (origin := lineage[-1].origin) is not None:
            return origin
        selections = map(self.selection_of, lineage if len(lineage) <= _LONGEST_PREPARATION else [])
        return next((found for found in selections if found is not None and size in (None, (len(found.rows),))), None)

    def unshuffled(self, value: NotedTensor, rows: Sequence[int]) -> Sequence[int] | None:
        """Give the rows of the loader's or the table's batch behind these. The loop may have sorted or mixed them."""
        behind = calls_behind([value], self._stretch)
        batches = [noted for call in behind for noted in call.operands if noted.origin or self._is_batch(noted, value)]
        later = calls_behind([value], self._stretch, stop_at=batches)
        if not any(_moves_rows(call) for call in later if call is not value.call or not self._is_batch(value, value)):
            return rows
        made = self.tensor_of(value) if value.kept is None else value.kept
        for batch in (tensor for tensor in map(self.tensor_of, batches) if tensor is not None and made is not None):
            if made is not None and batch.shape == made.shape and is_plain(batch) and rows:
                flat, wanted = (part.detach().to(made).reshape(len(made), -1) for part in (batch, made))
                alike = [flat.isclose(wanted[row], 0, 0, equal_nan=True).all(1).nonzero().flatten() for row in rows]
                if all(len(found) == 1 for found in alike):
                    return [int(found) for found in alike]
                if not (wanted[list(rows)].isfinite().all() or flat.isfinite().all()):
                    return (~flat.isfinite().all(1)).nonzero().flatten().tolist()
        return None

    def selection_of(self, value: NotedTensor) -> Selection | None:
        if value.call is None or name_of(value.call.function) in ("split", "chunk", "tensor_split"):
            return _slice_behind(value.reference())
        call = value.call
        if name_of(call.function) not in SELECTIONS or call.kwargs or value.is_derived:
            return None
        table, *rest = call.args
        index = rest[-1] if len(rest) == 1 or rest[0] == 0 else None
        index = index[0] if type(index) is tuple and index else index
        index = self.tensor_of(index) if isinstance(index, NotedTensor) else index
        if index is None or (table := self.tensor_of(table)) is None or not table.dim():
            return None
        try:
            is_mask = not isinstance(index, slice) and (index := torch.as_tensor(index).cpu()).dtype == torch.bool
            rows = torch.arange(len(table), device="cpu")[index]
        except INTERNAL_ERRORS:  # it is an index of another kind
            return None
        return Selection(table, rows.tolist()) if rows.dim() == 1 and len(rows) < len(table) and not is_mask else None

    def start_of(self, value: NotedTensor, *, only_batches: bool) -> tuple[list[Call], list[NotedTensor]] | None:
        """Give the calls that make the value and the operands that they start from, or None if they cannot run.

        With `only_batches`, whatever does not come from a loader or a table is taken as it is.
        """
        if value.call is None or not self.is_short(value):
            return None
        every = calls_behind([value], self._stretch)
        if any(call.is_derived or not call.has_ended for call in every):
            return None
        values = {value, *(value for call in every for value in call.operands)}
        cuts = {noted for noted in values if noted.call is None or self._is_batch(noted, value) or _is_a_copy(noted)}
        cuts |= set(filter(_is_a_slab, values))
        varying = {noted for noted in values if noted.origin or (noted in cuts and self._is_batch(noted, value))}
        if only_batches and not varying:
            sources = ((noted, self.tensor_of(noted)) for noted in values if noted.call is None)
            varying = {noted for noted, rows in sources if rows is not None and rows.shape[:1] in self._unseen_sizes}
        if only_batches and not varying and self._is_made_up(value, values):
            varying = {value for value in values if value.call is not None}
        if varying:  # a blank that the batch fills in place, as for a one-hot code, is no input of its own
            varying |= {noted for noted in values & self._overwritten if is_constant(noted, Stretch())}
        for call in every:
            if varying.intersection(call.operands):
                varying.update(value for value in values if value.call is call)
        cuts |= {value for value in values if (only_batches and value not in varying) or not self._can_be_made(value)}
        calls = calls_behind([value], self._stretch, stop_at=cuts)
        starts = list(dict.fromkeys(value for call in calls for value in call.operands if value in cuts))
        return (calls, starts) if calls and self._gives(value, calls, starts) else None

    def _is_batch(self, value: NotedTensor, end: NotedTensor) -> bool:
        selection, source = self.selection_of(value), self.source_of(end)
        return bool(selection and not isinstance(source, Origin) and (source is None or source.rows == selection.rows))

    def _is_made_up(self, value: NotedTensor, lineage: set[NotedTensor]) -> bool:
        """Tell whether it is drawn at random, row by row, as a batch is and the statistics of a data set are not."""
        drawn = {value for value in lineage if any(call.random for call in calls_behind([value], self._stretch))}
        shapes = {None if (tensor := self.tensor_of(value)) is None else tensor.shape[:1] for value in drawn}
        return value in drawn and len(shapes) == 1 and all(value.call is not None for value in lineage)

    def _can_be_made(self, value: NotedTensor) -> bool:
        return value.call is not None and all(self.tensor_of(noted) is not None for noted in value.call.operands)

    def _made_again(self, value: NotedTensor, call: Call) -> torch.Tensor | None:
        given = {value: self.tensor_of(value) for value in call.operands}
        return self._outcome(value, [call], given)

    def _gives(self, value: NotedTensor, calls: Sequence[Call], starts: Iterable[NotedTensor]) -> bool:
        """Try whether the calls give the value again, since the journal does not see every write."""
        made = self._outcome(value, calls, {start: self.tensor_of(start) for start in starts})
        kept = self.tensor_of(value) if value.kept is None else value.kept
        if made is None or kept is None or (made.shape, made.device) != (kept.shape, kept.device) or not is_plain(made):
            return False
        return bool(((made == kept) | (made.isnan() & kept.isnan())).all())

    def _outcome(self, value: NotedTensor, calls: Sequence[Call], given: dict[NotedTensor, Any]) -> torch.Tensor | None:
        if any(tensor is None for tensor in given.values()):
            return None
        written = {value for call in calls for value in call.written}
        copies = {key: tensor.clone() if key in written else tensor for key, tensor in given.items()}
        try:
            with NoCollectives(), quietly():
                return cast(torch.Tensor, results_of(calls, copies, [value])[0])
        except INTERNAL_ERRORS:
            return None


def _is_a_slab(value: NotedTensor) -> bool:
    """Recognise one batch of a tensor that holds them all, as in `x[step]`."""
    call, tensor = value.call, value.reference() if value.kept is None else value.kept
    is_picked = call is not None and name_of(call.function) == "__getitem__" and type(call.args[1]) is int
    return is_picked and call is not None and call.operands[0].call is None and tensor is not None and tensor.dim() > 1


def _moves_rows(call: Call) -> bool:
    if (name := name_of(call.function)) != "__getitem__":
        return name in _SHUFFLES
    first = call.args[1][0] if type(call.args[1]) is tuple and call.args[1] else call.args[1]
    return first not in (slice(None), Ellipsis)


def _is_a_copy(value: NotedTensor) -> bool:
    """Tell whether it is a loader's tensor, as moved to a device. A cast to a narrow float can fail, and is no copy."""
    tensor = value.reference() if value.kept is None else value.kept
    return value.origin is not None and tensor is not None and tensor.dtype not in NARROW


def _slice_behind(tensor: torch.Tensor | None) -> Selection | None:
    """Recognise a run of whole rows, as `split` gives."""
    table = None if tensor is None else base_of(tensor)
    if tensor is None or table is None or not tensor.dim() or tensor.layout is not torch.strided:
        return None
    if table.shape[1:] != tensor.shape[1:] or table.stride() != tensor.stride() or not 0 < len(tensor) < len(table):
        return None
    first = (tensor.storage_offset() - table.storage_offset()) // max(table.stride(0), 1)
    return Selection(table, list(range(first, first + len(tensor))))
