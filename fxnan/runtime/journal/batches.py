"""Know which loader gave a tensor, and find the samples of the user's data set behind the rows of a batch."""

import contextlib
import ctypes
import functools
import hashlib
import operator
import weakref
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.data import Subset, TensorDataset, default_collate

from fxnan._torch.autograd import untraced
from fxnan._torch.loaders import Draw
from fxnan._torch.weak import Ref
from fxnan.graph.generators import drawing_from, random_state, seed_everything
from fxnan.graph.nested import named_tensors
from fxnan.runtime.state.surroundings import leaving_alone

_ONLY_TENSORS = frozenset({torch.Tensor})
_RECENT = "fxnan_recent"
_MOST_RECENT = 16  # a trainer fetches all the batches of a step ahead


class Origin(NamedTuple):
    """A loader gave a tensor in this draw."""

    draw: Draw
    field: str
    """The tensor stands under this key or number in the batch."""


class Batches:
    """Remembers the origins of tensors. Each entry ends with its tensor or its iterator."""

    def __init__(self) -> None:
        self._origins: dict[int, tuple[Ref[torch.Tensor], Draw, object]] = {}
        self._iterators: weakref.WeakSet[Any] = weakref.WeakSet()

    @untraced
    def note_batch(self, batch: Any, draw: Draw, iterator: object) -> None:
        try:
            is_flat, origins = type(batch) is list and _ONLY_TENSORS.issuperset(map(type, batch)), self._origins
            for field, tensor in enumerate(batch) if is_flat else named_tensors(batch).items():
                origins[id(tensor)] = Ref(tensor, functools.partial(origins.pop, id(tensor))), draw, field
            if (recent := vars(iterator).get(_RECENT)) is None:
                recent = vars(iterator)[_RECENT] = deque(maxlen=_MOST_RECENT)
                self._iterators.add(iterator)
            recent.append(draw)
        except Exception:  # a batch may be any object, and its loader must go on
            return

    def note(self, tensor: torch.Tensor, origin: Origin) -> None:
        self._origins[id(tensor)] = Ref(tensor, functools.partial(self._origins.pop, id(tensor))), *origin

    def origin_of(self, tensor: torch.Tensor) -> Origin | None:
        noted = self._origins.get(id(tensor))
        return None if noted is None else Origin(noted[1], str(noted[2]))

    def search_for(self, tensor: torch.Tensor) -> Origin | None:
        """Load the last batches again to find the origin of a copy that was made unseen, as on a device."""
        recent = (draw for iterator in list(self._iterators) for draw in reversed(vars(iterator)[_RECENT]))
        draws = [draw for draw in recent if draw.collate and draw.indices]
        values = tensor.detach().cpu() if draws else tensor
        for draw in draws:
            for field, loaded in _loaded(draw, draw.indices).items():
                if loaded.shape == values.shape and _is_start_of(loaded, values):
                    return Origin(draw, field)
        return None


BATCHES = Batches()


def samples_behind(origin: Origin, tensor: torch.Tensor, rows: Sequence[int]) -> list[int]:
    """Give the rows' indices in the data set under any `Subset`, or nothing if they cannot be told."""
    draw = origin.draw
    try:
        indices = list(map(operator.index, draw.indices))
    except TypeError:  # one sample is the whole batch, or the keys are no numbers
        return [unwrapped_index(draw.dataset, draw.indices)] if isinstance(draw.indices, int) else []
    is_in_order = tensor.shape[:1] == (len(indices),)
    chosen = [indices[row] for row in rows] if is_in_order else []
    if draw.collate not in (None, default_collate) and len(indices) > 1:  # it may sort, drop or join the samples
        chosen = _matching(origin, indices, tensor.detach().cpu(), rows, chosen)
    return sorted({unwrapped_index(draw.dataset, index) for index in (indices if len(indices) == 1 else chosen)})


def are_clean_when_loaded(origin: Origin, indices: Sequence[int]) -> bool:
    """Tell whether each of these samples of the data set under any `Subset` is finite in one of a few more loads."""
    draw, dataset = origin.draw, origin.draw.dataset
    while isinstance(dataset, Subset):
        dataset = dataset.dataset

    def is_clean(index: int, seed: int) -> bool:
        with drawing_from(random_state()), leaving_alone((), (), [dataset]):
            seed_everything(seed)
            tensor = _loaded(draw._replace(dataset=dataset), [index]).get(origin.field)
        return tensor is not None and bool(tensor.isfinite().all())

    can_load = draw.collate is not None and bool(indices) and not isinstance(dataset, torch.Tensor | TensorDataset)
    return can_load and all(any(is_clean(index, seed) for seed in range(3)) for index in indices[:4])


def _matching(
    origin: Origin, indices: list[int], tensor: torch.Tensor, rows: Sequence[int], guess: list[int]
) -> list[int]:
    """Find the samples that give these rows when collated alone or, if augmentation hides that, that hold a NaN."""
    alone = {index: _loaded(origin.draw, [index]).get(origin.field) for index in indices}
    known = {index: part for index, part in alone.items() if part is not None and part.dim() == tensor.dim()}
    by_shape: dict[torch.Size, dict[str, list[int]]] = {}
    for index, part in known.items():
        if len(part) == 1:
            by_shape.setdefault(part.shape[1:], {}).setdefault(_mark_of(part[0].to(tensor)), []).append(index)
    found = []
    for at, row in enumerate(rows):
        starts = ((tensor[row][tuple(map(slice, shape))], marks) for shape, marks in by_shape.items())
        fitting = [index for start, marks in starts for index in marks.get(_mark_of(start), ())]
        found += guess[at : at + 1] if guess and guess[at] in fitting else fitting[:1]
    if len(found) == len(rows):
        return found
    return [index for index, part in known.items() if not (part.isfinite().all() or tensor.isfinite().all())] or guess


def _mark_of(sample: torch.Tensor) -> str:
    """Give a digest of a sample's bytes, which lie on the host."""
    copy = sample.detach().clone(memory_format=torch.contiguous_format)
    return hashlib.sha256(ctypes.string_at(copy.data_ptr(), copy.nbytes)).hexdigest()


def _loaded(draw: Draw, indices: Sequence[int]) -> Mapping[str, torch.Tensor]:
    assert draw.collate is not None
    with drawing_from(random_state()), contextlib.suppress(Exception):  # the data set may work only in its workers
        return named_tensors(draw.collate([draw.dataset[index] for index in indices]))
    return {}


def _is_start_of(part: torch.Tensor, whole: torch.Tensor) -> bool:
    """Tell whether the whole is the part with padding."""
    if any(own > other for own, other in zip(part.shape, whole.shape, strict=True)):
        return False
    start, part = whole[tuple(map(slice, part.shape))], part.to(whole)
    return bool(((start == part) | (start.isnan() & part.isnan())).all())


def unwrapped_index(dataset: Any, index: int) -> int:
    while isinstance(dataset, Subset):
        dataset, index = dataset.dataset, int(dataset.indices[index])
    return index


def more_batches(draw: Draw, count: int) -> Iterator[tuple[Draw, Mapping[str, torch.Tensor]]]:
    """Load batches of the same size that are spread evenly over the data set."""
    if draw.collate is not None and draw.indices is not None and hasattr(draw.dataset, "__len__"):
        total, size = len(draw.dataset), len(draw.indices)
        for start in range(0, total, max(size, total // count)):
            indices = range(start, min(start + size, total))
            yield draw._replace(indices=indices), _loaded(draw, indices)
