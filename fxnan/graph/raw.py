"""Notice what a kernel outside PyTorch writes to a tensor's memory, as hand-written Triton and CUDA kernels do.

The dispatcher does not see such a kernel. So blank and constant memory, and any whose address Python asks for, has a
copy kept, and is compared with it when an op reads it.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from fxnan._torch.autograd import Storage, storage_of
from fxnan._torch.ops import is_view, outside_modes, qualified_name
from fxnan.graph.aliases import Layout, tensors_in
from fxnan.graph.step import Info

UNINITIALISED = tuple(
    f"aten::{name}"
    for name in ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
)
_FILLS = {"aten::zero", "aten::fill"}
_CONSTANT = {f"aten::{form.format(name)}" for name in ("zeros", "ones", "full") for form in ("{}", "{}_like", "new_{}")}
_MAKERS = {*UNINITIALISED, *_CONSTANT}
_PATTERN = 0x35  # in each byte of blank memory: a small, odd number in every dtype, which no kernel is likely to write
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def raw_kernel(*seen: torch.Tensor) -> torch.Tensor:
    """The target of the node for what such a kernel wrote, from the tensors that it may have read. It has no rule."""
    raise RuntimeError("a kernel outside PyTorch cannot be run again")


@dataclass
class _Watched:
    tensor: torch.Tensor
    copy: torch.Tensor
    """Of the whole of its memory."""
    place: Info
    is_fresh: bool
    """It is blank or constant, so whoever takes its address means to fill it."""
    call: object
    """The call of a torch function that made it, if any."""
    is_exposed: bool = False

    def pair(self, view: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """A view's elements as bits: now, and in the copy."""
        layout = Layout.of(view)
        old = self.copy.view(view.dtype).as_strided(layout.shape, layout.stride, layout.offset)
        return _bits(view), _bits(old)


class RawWrites:
    def __init__(self, on_write: Callable[[torch.Tensor, list[torch.Tensor] | None, Info], None]) -> None:
        """`on_write` is given a tensor that was written, the tensors that the kernel may have read, and its place.

        Those are None if one call of PyTorch's made and filled it, as `ctc_loss` does with a list of lengths.
        """
        self.call: object = None
        """Stands for the call of a torch function that is running."""
        self._on_write = on_write
        self._watched: dict[Storage, _Watched] = {}
        self._exposed: list[torch.Tensor] = []
        """The arguments of the last kernel."""
        self._is_launching = False

    def expose(self, tensor: torch.Tensor, place: Info) -> None:
        """Python has the tensor's address, or an array on its memory."""
        if not _is_plain(tensor):
            return
        self._exposed, self._is_launching = [*self._exposed * self._is_launching, tensor], True
        with outside_modes():
            watched = self._watched.get(storage_of(tensor)) or self._watch(tensor, place, is_fresh=False)
        watched.place, watched.is_exposed = place, True
        if not (watched.is_fresh or Layout.of(watched.tensor) == Layout.of(tensor)):
            watched.tensor = _whole(tensor)

    def before(self, op: Any, operands: Iterable[torch.Tensor]) -> None:
        """The op is about to use these. With no op, they are results of the step."""
        if not self._watched or is_view(op) or qualified_name(op) in _MAKERS:
            return
        for tensor in filter(_is_plain, operands):
            if (watched := self._watched.get(storage_of(tensor))) is not None and self._was_written(watched, tensor):
                del self._watched[storage_of(tensor)]
                is_torchs = self.call is not None and watched.call is self.call
                self._on_write(watched.tensor, None if is_torchs else self._exposed * watched.is_exposed, watched.place)

    def after(self, op: Any, operands: Any, written: list[torch.Tensor], result: Any, place: Info) -> None:
        if is_view(op) or not ((name := qualified_name(op)) in _MAKERS or self._watched):
            return
        with outside_modes():
            if name in _MAKERS:
                if _is_plain(result) and not written:
                    if name in UNINITIALISED:
                        _whole(result).view(torch.uint8).fill_(1 if result.dtype == torch.bool else _PATTERN)
                    self._watch(result, place, is_fresh=True)
                return
            self._is_launching = False
            for tensor in filter(_is_plain, tensors_in(operands)):
                if (watched := self._watched.get(storage_of(tensor))) is None:
                    continue
                if name not in _FILLS and Layout.of(tensor).covers(Layout.of(watched.tensor)):
                    del self._watched[storage_of(tensor)]
                elif any(tensor is each for each in written):
                    now, old = watched.pair(tensor)
                    old.copy_(now)

    def _watch(self, tensor: torch.Tensor, place: Info, *, is_fresh: bool) -> _Watched:
        watched = self._watched[storage_of(tensor)] = _Watched(
            tensor.detach(), _whole(tensor).clone(), place, is_fresh, self.call
        )
        return watched

    def _was_written(self, watched: _Watched, view: torch.Tensor) -> bool:
        """On the example a kernel may write just the zeros that were there."""
        if watched.is_fresh and watched.is_exposed:
            return True
        with outside_modes():
            is_resized = view.untyped_storage().nbytes() != watched.copy.nbytes
            return not (view.is_meta or is_resized or torch.equal(*watched.pair(view)))


def _is_plain(tensor: Any) -> bool:
    is_dense = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_dense and not (tensor.is_nested or tensor.is_quantized) and tensor.numel() > 0


def _whole(tensor: torch.Tensor) -> torch.Tensor:
    with outside_modes():
        return tensor.detach().as_strided([tensor.untyped_storage().nbytes() // tensor.itemsize], [1], 0)


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    """So that NaN equals itself."""
    plain = tensor.detach().conj() if tensor.is_conj() else tensor.detach()
    plain = torch.view_as_real(plain) if plain.is_complex() else plain
    return plain.view(_BITS[plain.itemsize])
