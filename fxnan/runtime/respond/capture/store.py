"""Write a capture: one folder, which appears whole or not at all, within a limit on size and count."""

import contextlib
import json
import os
import re
import secrets
import shutil
import time
from collections.abc import Hashable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import torch

from fxnan._torch.autograd import storage_of
from fxnan._torch.modules import unwrapped, users_path
from fxnan._torch.ops import is_wrapper
from fxnan._torch.tensors import local
from fxnan.findings import Event
from fxnan.graph.aliases import Layout
from fxnan.graph.nested import named_tensors
from fxnan.graph.program import argument_names
from fxnan.ranges.floats import dtype_name
from fxnan.report.stored import event_to_json
from fxnan.runtime.journal.step import ModelCall
from fxnan.runtime.respond.capture.encoding import pack
from fxnan.runtime.state.snapshot import weights_of

FORMAT, VERSION = "fxnan-capture", 1
EVENT_FILE, TENSOR_FILE = "event.json", "tensors.pt"
FROZEN = "frozen weights"
LEAST_BYTES = 2**17
"""This is enough for the event and the state of the random numbers."""
_NAME = re.compile(r"fault-\d{8}T\d{6}\.\d{6}-[0-9a-f]{6}")
_LONGEST_WRITE = 3600  # seconds
_OVERHEAD = 2**10  # what the two files spend on a tensor beside its data, at most
_SALT = secrets.randbits(24)


def captures_in(directory: Path) -> list[Path]:
    """List the captures, of which the oldest comes first."""
    return sorted(folder for folder in directory.iterdir() if _NAME.fullmatch(folder.name) and folder.is_dir())


def write_capture(
    directory: Path, event: Event, call: ModelCall | None, most: int, most_bytes: int
) -> tuple[Path, list[str]]:
    """Give its folder, and the names of what is not in it."""
    document, tensors = _contents(event, call, most_bytes)
    name = f"fault-{datetime.now(UTC):%Y%m%dT%H%M%S.%f}-{_own_mark()}"
    draft, final = directory / f".{name}.part", directory / name
    try:
        draft.mkdir(parents=True)
        with open(draft / EVENT_FILE, "wb") as text, open(draft / TENSOR_FILE, "wb") as data:
            text.write(_dumped(document))
            torch.save(tensors, data)
            for file in (text, data):
                file.flush()
                os.fsync(file.fileno())
        draft.rename(final)
    except BaseException:
        shutil.rmtree(draft, ignore_errors=True)
        raise
    _prune(directory, final, most)
    return final, document["omitted"]


def _own_mark() -> str:
    """Give the ending of the names of this process's captures."""
    return f"{(_SALT + os.getpid()) % 16**6:06x}"


def _prune(directory: Path, newest: Path, most: int) -> None:
    """This process's first capture stays, since later faults are often its consequences. Another rank may prune too."""
    first = next((folder for folder in captures_in(directory) if folder.name.endswith(_own_mark())), None)
    older = sorted((path for path in captures_in(directory) if path != newest), key=lambda folder: folder == first)
    for folder in older[: max(len(older) + 1 - most, 0)]:
        shutil.rmtree(folder, ignore_errors=True)
    for draft in directory.glob(".fault-*.part"):  # left by a process that was killed
        with contextlib.suppress(OSError):
            if _NAME.fullmatch(draft.stem[1:]) and time.time() - draft.stat().st_mtime > _LONGEST_WRITE:
                shutil.rmtree(draft)


def _dumped(document: Any) -> bytes:
    return json.dumps(document, allow_nan=False).encode()


class _Tensors:
    """Keeps copies on the CPU, for as long as there is room. Tied weights are stored once."""

    def __init__(self, room: int) -> None:
        self.room = room
        self.kept: dict[str, torch.Tensor] = {}
        self._keys: dict[Hashable, str] = {}

    def keep(self, tensor: torch.Tensor) -> str | None:
        if not _is_storable(tensor):
            return None
        if (identity := _identity(tensor)) not in self._keys:
            if _size(tensor) > self.room:
                return None
            self.room -= _size(tensor)
            self._keys[identity] = key = str(len(self.kept))
            copy = tensor.detach().to("cpu", copy=True)
            copy = copy if type(copy) is torch.Tensor else copy.as_subclass(torch.Tensor).clone()
            self.kept[key] = copy.requires_grad_(tensor.requires_grad and not isinstance(tensor, torch.nn.Parameter))
        return self._keys[identity]

    def have_room_for(self, tensors: list[torch.Tensor], *, beside: int) -> bool:
        if not all(map(_is_storable, tensors)):
            return False
        sizes = {_identity(tensor): _size(tensor) for tensor in tensors}
        return sum(size for identity, size in sizes.items() if identity not in self._keys) + beside <= self.room


def _text_size(name: str, value: Any) -> int:
    """Measure the value in the JSON file if none of its tensors has room, which is when it takes the most."""
    omitted: list[str] = []
    return len(_dumped([pack(value, name, lambda _: None, omitted), omitted]))


def _is_storable(tensor: torch.Tensor) -> bool:
    """A subclass such as a sharded tensor is not, since its class would have to be loaded with it."""
    is_special = tensor.is_meta or tensor.is_nested or tensor.is_mkldnn or tensor.is_quantized
    return not (is_special or is_wrapper(type(tensor)))


def _identity(tensor: torch.Tensor) -> Hashable:
    return storage_of(tensor), Layout.of(tensor), tensor.is_conj()


def _size(tensor: torch.Tensor) -> int:
    if tensor.layout == torch.strided:
        return tensor.numel() * tensor.itemsize + _OVERHEAD
    return local(tensor).numel() * (tensor.itemsize + 8 * tensor.dim()) + 8 * max(tensor.shape) + 3 * _OVERHEAD


def _contents(event: Event, call: ModelCall | None, most_bytes: int) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """The batch comes first, then what trains with the buffers, the frozen weights, and what only a replay needs."""
    omitted: list[str] = []
    document: dict[str, Any] = {"format": FORMAT, "version": VERSION, "torch": str(torch.__version__)}
    document |= {"event": event_to_json(event), "omitted": omitted}
    tensors = _Tensors(most_bytes - len(_dumped(document)) - 4 * _OVERHEAD)

    def add(name: str, value: Any) -> None:
        if (text := _text_size(name, value)) <= tensors.room:
            tensors.room -= text
            document[name] = pack(value, name, tensors.keep, omitted)
        else:
            omitted.append(name)

    if call is None:
        omitted += ["random", "args", "kwargs", "state"]
        return document, {}
    document["autocast"] = {device: dtype_name(dtype) for device, dtype in call.autocast.items()}
    document["names"] = argument_names(unwrapped(call.model), call.args) if callable(call.model) else None
    for name in ("random", "args", "kwargs", "others"):
        add(name, getattr(call, name))
    if call.module is not None:
        state, changing = _state_of(call.module, call), _state_of(call.module, call, with_frozen=False)
        if tensors.have_room_for(list(state.values()), beside=_text_size("state", state)):
            add("state", state)
        elif changing and tensors.have_room_for(list(changing.values()), beside=_text_size("state", changing)):
            add("state", changing)
            omitted.append(FROZEN)
        else:
            omitted.append("state")
    models = {"models": [_state_of(model, call, with_frozen=FROZEN not in omitted) for model in call.models]}
    step: dict[str, Any] = {}
    for part in (call.step, models if len(call.models) > 1 else {}, {"optimizers": list(map(_kept, call.optimizers))}):
        if tensors.have_room_for(list(named_tensors(part).values()), beside=_text_size("step", part)):
            tensors.room -= _text_size("step", part)
            step |= {name: pack(value, name, tensors.keep, []) for name, value in part.items()}
    document["step"] = step
    return document, tensors.kept


def _state_of(model: torch.nn.Module, call: ModelCall, *, with_frozen: bool = True) -> dict[str, torch.Tensor]:
    state = {users_path(key): value for key, value in model.state_dict().items() if torch.is_tensor(value)}
    for key, weight in model.named_parameters(remove_duplicate=False):
        if not (with_frozen or weight.requires_grad):
            state.pop(users_path(key), None)
        elif id(weight) in call.gathered:
            state[users_path(key)] = call.gathered[id(weight)]
    return state


def _kept(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    weights = weights_of(optimizer)
    state = {number: optimizer.state[weight] for number, weight in enumerate(weights) if weight in optimizer.state}
    return {"kind": type(optimizer).__name__, "weights": [weight.detach() for weight in weights], "state": state}
