"""Read what a checkpoint holds, one tensor at a time, and run no code from it."""

import io
import json
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import safetensors
import torch

from fxnan._torch.saves import TENSOR_BUILDERS
from fxnan.inspection.finding import DISTRIBUTED, TRAINERS, Saved

Entry = tuple[str, Any]
"""A tensor or a whole number stands under this dotted name."""
_HIDDEN = ("_modules", "_parameters", "_buffers", "_local_tensor")
_DEEPEST = 64


class _Inert:
    """Stands for any class or function that a file names. It only keeps what it is given."""

    def __new__(cls, *args: Any, **kwargs: Any) -> "_Inert":
        thing = super().__new__(cls)
        thing.given, thing.state = list(args), {}
        return thing

    given: list[Any]
    state: dict[Any, Any]

    def __setstate__(self, state: Any) -> None:
        self.state.update(state) if isinstance(state, dict) else self.given.append(state)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.state[key] = value

    def __call__(self, *args: Any) -> "_Inert":
        return _Inert(*args)

    def extend(self, items: list[Any]) -> None:
        self.given += items


class _InertUnpickler(pickle.Unpickler):
    """PyTorch's `weights_only` refuses a whole file for one object in it, such as a script's arguments."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        if (
            builder := (TENSOR_BUILDERS | {"collections.OrderedDict": OrderedDict}).get(f"{module}.{name}")
        ) is not None:
            return lambda *args: builder(*args)  # the file can set attributes on whatever it is given
        return type("Inert", (_Inert,), {})


_INERT: Any = SimpleNamespace(
    __name__="inert", Unpickler=_InertUnpickler, load=lambda file, **options: _InertUnpickler(file, **options).load()
)


def entries_of(saved: Saved) -> Iterator[Entry]:
    """A tensor that is stored in pieces comes once for each. A damaged file may raise any error."""
    if (state := saved.path / TRAINERS).is_file():
        yield "global_step", json.loads(state.read_bytes()).get("global_step")
    for file in saved.files:
        prefix = "optimizer" if "optim" in file.name.lower() else ""
        if file.name == DISTRIBUTED:
            yield from _distributed(file)
        elif file.suffix.lower() == ".safetensors":
            with safetensors.safe_open(file, framework="pt") as tensors:
                for name in tensors.keys():  # noqa: SIM118, it is no dict
                    yield from _walk(tensors.get_tensor(name), f"{prefix}.{name}".lstrip("."), set())
        else:
            yield from _walk(_loaded(file), prefix, set())


def _loaded(file: Any) -> Any:
    if is_zip := zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:
            if any(name.endswith("constants.pkl") for name in archive.namelist()):
                raise ValueError("it is a TorchScript program, which cannot be read without its code")
    if isinstance(file, io.BytesIO):
        file.seek(0)
    return torch.load(file, "cpu", _INERT, weights_only=False, mmap=is_zip and isinstance(file, Path))


def _distributed(metadata: Path) -> Iterator[Entry]:
    with metadata.open("rb") as file:
        pieces = _InertUnpickler(file).load().state["storage_data"]
    for index, place in pieces.items():
        with (metadata.parent / Path(place.state["relative_path"]).name).open("rb") as file:
            file.seek(place.state["offset"])
            yield from _walk(_loaded(io.BytesIO(file.read(place.state["length"]))), index.state["fqn"], set())


def _walk(thing: Any, name: str, seen: set[int], depth: int = 0) -> Iterator[Entry]:
    if isinstance(thing, torch.Tensor) or type(thing) is int:
        yield name, thing
    elif isinstance(thing, Mapping | list | tuple | _Inert) and id(thing) not in seen and depth < _DEEPEST:
        seen.add(id(thing))
        if isinstance(thing, _Inert):
            parts = [*thing.state.items(), *(("", part) for part in thing.given)]
        else:
            parts = list(thing.items() if isinstance(thing, Mapping) else enumerate(thing))
        for key, part in parts:
            is_named = isinstance(key, str | int) and key not in ("", *_HIDDEN)
            yield from _walk(part, f"{name}.{key}".lstrip(".") if is_named else name, seen, depth + 1)
