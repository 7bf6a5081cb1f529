"""Learn which samples of its data set each batch of a `DataLoader` holds."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter

from fxnan._torch import interception
from fxnan._torch.autograd import passed_through
from fxnan._torch.patches import replacing

FETCH = "torch.utils.data.dataloader:_BaseDataLoaderIter.__next__"
_SENT = "fxnan_sent"
_MOST_AHEAD = 4096  # batches that a loader's workers may be preparing


class Draw(NamedTuple):
    """Where a batch came from."""

    dataset: Any
    indices: Any
    """As the sampler gave them: a list, a single index if there is no batching, or None if unknown."""
    collate: Callable[[Any], Any] | None
    """None if the data set made the batch itself."""


@contextlib.contextmanager
def noting_batches(on_batch: Callable[[Any, Draw, object], None]) -> Iterator[None]:
    """`on_batch` also gets the loader's iterator. A listener hears of nothing that a loader does."""
    kind: Any = _BaseDataLoaderIter
    plain_iterate, plain_index, plain_fetch = DataLoader._get_iterator, kind._next_index, kind.__next__

    @passed_through
    def iterate(loader: Any) -> Any:
        options = os.environ.pop("FXNAN_RUN", None) if loader.num_workers else None  # workers are not followed
        try:
            with interception.paused():
                return plain_iterate(loader)
        finally:
            os.environ.update({} if options is None else {"FXNAN_RUN": options})

    def next_index(iterator: Any) -> Any:
        """Workers get their indices ahead of time, each under the number of its batch."""
        index, state = plain_index(iterator), vars(iterator)
        if len(sent := state.setdefault(_SENT, {})) < _MOST_AHEAD:
            sent[state.get("_send_idx", 0)] = index
        return index

    @passed_through
    def fetch(iterator: Any) -> Any:
        own = interception.listener()
        if is_heard := own is not None and not own.is_inside:
            outside = own.suspend()
        try:
            if is_heard:
                own.before_batch()
            batch = plain_fetch(iterator)
            on_batch(batch, _last_draw(iterator), iterator)
            return batch
        finally:
            if is_heard:
                own.resume(outside)

    with (
        replacing(DataLoader, "_get_iterator", iterate),
        replacing(kind, "_next_index", next_index),
        replacing(kind, "__next__", fetch),
    ):
        yield


def _last_draw(iterator: Any) -> Draw:
    state = vars(iterator)
    indices = state.get(_SENT, {}).pop(state.get("_rcvd_idx", 1) - 1, None)
    is_known = state.get("_in_order", True) and state.get("_dataset_kind") == 0
    collate = state.get("_collate_fn") if state.get("_auto_collation") else None
    return Draw(state.get("_dataset"), indices if is_known else None, collate)
