"""Read a capture back, without running any code from it."""

import contextlib
import json
import os
import pickle
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from fxnan.errors import InputError
from fxnan.findings import Event
from fxnan.graph.devices import under_autocast
from fxnan.graph.generators import drawing_from
from fxnan.graph.nested import map_tensors
from fxnan.runtime.respond.capture.encoding import event_from_json, unpack
from fxnan.runtime.respond.capture.store import EVENT_FILE, FORMAT, TENSOR_FILE, VERSION, captures_in

_AUTOCAST_DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32}


@dataclass(frozen=True, kw_only=True, eq=False)
class Capture:
    """A fault as `capture_dir` kept it. The model failed on `model(*args, **kwargs)`."""

    event: Event
    args: tuple[Any, ...] = field(repr=False)
    kwargs: dict[str, Any] = field(repr=False)
    others: tuple[torch.Tensor, ...] = field(repr=False)
    """The step also used these parts of the batch, such as the loss's target."""
    state: dict[str, torch.Tensor] = field(repr=False)
    """This is the model's state dict. It lacks what `omitted` names, which did not fit."""
    omitted: tuple[str, ...]
    """These parts were too large, or of a type that cannot be stored."""
    _names: tuple[str, ...] = field(repr=False)
    _random: Mapping[str, Any] = field(repr=False)
    _autocast: Mapping[str, torch.dtype] = field(repr=False)
    _device: torch.device = field(repr=False)
    _step: Mapping[str, Any] = field(repr=False)

    @property
    def example_input(self) -> Any:
        """These are the arguments, in the form that `analyze` takes."""
        return dict(zip(self._names, self.args, strict=False)) | self.kwargs if self.kwargs else self.args

    @contextlib.contextmanager
    def conditions(self) -> Iterator[None]:
        """Bring back the random numbers and the autocast of the model's call. Put it around the forward pass.

        On another kind of device than it came from, the capture has the same autocast there.
        """
        here, autocast = self._device.type, dict(self._autocast)
        if autocast and here not in autocast:
            autocast = {here: next(iter(autocast.values()))}
        with drawing_from(self._random), under_autocast({key: dtype for key, dtype in autocast.items() if key == here}):
            yield


def load_capture(path: str | os.PathLike[str], *, device: str | torch.device = "cpu") -> Capture:
    """Load what `capture_dir` wrote. No code in the files is run.

    Args:
        path: A capture, as `event.capture` names it; or a `capture_dir`, for the newest capture in it.
        device: Where to put the batch and the state dict.

    Raises:
        InputError: There is no capture, it is damaged, or a later release of fxnan wrote it.
    """
    folder = _folder_of(path)
    try:
        document = json.loads((folder / EVENT_FILE).read_bytes())
        _check_version(document, folder)
        tensors = torch.load(folder / TENSOR_FILE, map_location="cpu", weights_only=True)
        parts = {name: unpack(document.get(name), tensors) for name in ("args", "kwargs", "others", "state")}
        capture = Capture(
            event=replace(event_from_json(document["event"]), capture=str(folder)),
            args=tuple(parts["args"] or ()),
            kwargs=dict(parts["kwargs"] or {}),
            others=tuple(parts["others"] or ()),
            state=dict(parts["state"] or {}),
            omitted=tuple(document["omitted"]),
            _names=tuple(document.get("names") or ()),
            _random=dict(unpack(document.get("random"), tensors) or {}),
            _autocast={key: _AUTOCAST_DTYPES[name] for key, name in document.get("autocast", {}).items()},
            _device=torch.device(device),
            _step={name: unpack(part, tensors) for name, part in document.get("step", {}).items()},
        )
    except InputError:
        raise
    except pickle.UnpicklingError:  # PyTorch's own message suggests loading it unsafely
        raise InputError(f"{folder / TENSOR_FILE} is damaged or holds more than tensors, and was not loaded") from None
    except Exception as error:  # a damaged file can fail in any way
        raise InputError(f"the capture {folder} is damaged: {type(error).__name__}: {error}") from error

    def moved(name: str, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().to(device).requires_grad_(tensor.requires_grad)

    return replace(capture, **{name: map_tensors(moved, getattr(capture, name)) for name in parts})


def _folder_of(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"path must be that of a capture or a capture_dir, not {path!r}")
    folder = Path(path).expanduser().absolute()
    if folder.name in (EVENT_FILE, TENSOR_FILE):
        folder = folder.parent
    if not folder.is_dir():
        raise InputError(f"{folder} is not a directory; give a capture, or the capture_dir that holds it")
    if (folder / EVENT_FILE).exists():
        return folder
    if not (found := captures_in(folder)):
        raise InputError(f"there is no capture in {folder}")
    return found[-1]


def _check_version(document: Any, folder: Path) -> None:
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise InputError(f"{folder / EVENT_FILE} is not the file of an fxnan capture")
    if (version := document["version"]) > VERSION:
        raise InputError(f"{folder} has format version {version}, and this fxnan reads {VERSION}: upgrade it")
