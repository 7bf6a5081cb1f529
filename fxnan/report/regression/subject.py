"""How a test gets the model back, by building it or from a pickle, and what it has to import for that."""

import inspect
import io
import os
import pickle
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import FunctionType
from typing import Any

import torch
from torch import nn

from fxnan.errors import InputError
from fxnan.findings import Frame
from fxnan.graph.generators import drawing_from, random_state, seed_everything
from fxnan.graph.program import Program

BUILD_SEED = 0
_SIMPLE = (bool, int, float, str, type(None), torch.dtype)


def own_builder(program: Program) -> Callable[[], Any] | None:
    """The model's class, if calling it with no arguments gives a model like this one; the test then runs `__init__`."""
    model = program.model
    if not isinstance(model, nn.Module) or "<" in type(model).__qualname__:
        return None
    try:
        inspect.signature(type(model)).bind()
        return type(model) if _outline(built(type(model))) == _outline(model) else None
    except Exception:  # the user's `__init__` may need more than its signature says
        return None


def built(build: Callable[[], Any]) -> Any:
    """As the test will build it."""
    with drawing_from(random_state()):
        seed_everything(BUILD_SEED)
        return build()


def _outline(model: nn.Module) -> list[Any]:
    outline: list[Any] = [(name, t.shape, t.dtype, t.device) for name, t in model.state_dict().items()]
    for name, module in model.named_modules():
        settings = {key: item for key, item in vars(module).items() if isinstance(item, _SIMPLE) and key != "training"}
        outline.append((name, type(module), settings))
    return outline + [weight.requires_grad for weight in model.parameters()]


def differences(model: nn.Module, fresh: Any) -> dict[str, torch.Tensor]:
    """The entries of the state dict that a freshly built model lacks. A checkpoint is thus not stored again."""
    if not isinstance(fresh, nn.Module):
        raise InputError(f"build must return the model, not {type(fresh).__name__}")
    ours, theirs = model.state_dict(), fresh.state_dict()
    if odd := sorted(ours.keys() ^ theirs.keys()):
        raise InputError(f"build makes another model than the one analysed: only one of them has `{odd[0]}`")
    tensors = {name: tensor for name, tensor in ours.items() if isinstance(tensor, torch.Tensor)}
    for name, tensor in tensors.items():
        if (tensor.shape, tensor.dtype, tensor.device) != (theirs[name].shape, theirs[name].dtype, theirs[name].device):
            raise InputError(
                f"build makes another model than the one analysed: `{name}` differs in shape, dtype or device"
            )
    return {name: tensor for name, tensor in tensors.items() if not torch.equal(tensor, theirs[name])}


def names_behind(value: Any, what: str, hint: str = "") -> dict[str, set[str]]:
    """For each module that unpickling the value imports, the top-level names that it takes from there."""
    pickler = _Listing(io.BytesIO())
    try:
        pickler.dump(value)
    except (pickle.PicklingError, AttributeError, TypeError, RuntimeError) as error:
        advice = f"define it with `def` or `class` at the top level of a file{hint}"
        raise InputError(f"a test cannot import {what} ({error}); {advice}") from error
    return pickler.names


class _Listing(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.names: dict[str, set[str]] = {}

    def persistent_id(self, value: Any) -> int | None:
        if isinstance(value, type | FunctionType):
            self.names.setdefault(value.__module__, set()).add(value.__qualname__.partition(".")[0])
        return 0 if isinstance(value, torch.Tensor) else None


def import_lines(names: Mapping[str, set[str]], folder: Path) -> list[str]:
    """Statements for a pytest fixture in `folder`. Paths are relative, so that the test runs in any checkout."""
    roots: dict[str, None] = {}
    scripts = []
    for name, wanted in sorted(names.items()):
        file = getattr(sys.modules.get(name), "__file__", None)
        if name == "__main__" and not (file and os.path.isfile(file)):
            raise InputError(
                f"a test cannot import `{min(wanted)}`, which comes from a notebook or a prompt; move it to a file"
            )
        if not file or Frame(file, 0, "").in_library:
            continue
        root = _root_of(name, Path(file))
        roots[f"monkeypatch.syspath_prepend({_from(folder, root or Path(file).parent)})"] = None
        if root is None:
            scripts += [
                f"monkeypatch.setitem(sys.modules, {name!r}, types.ModuleType({name!r}))",
                f"run_definitions({_from(folder, Path(file))}, set({sorted(wanted)!r}), sys.modules[{name!r}])",
            ]
    return [*roots, *scripts]


def _root_of(module: str, file: Path) -> Path | None:
    """The folder from which `import` finds the file under that name. A script has none."""
    parts, stem = module.split("."), file.parent if file.name == "__init__.py" else file.with_suffix("")
    return stem.parents[len(parts) - 1] if module != "__main__" and list(stem.parts[-len(parts) :]) == parts else None


def _from(folder: Path, path: Path) -> str:
    relative = Path(os.path.relpath(path.resolve(), folder.resolve())).as_posix()
    return "HERE" if relative == "." else f"HERE / {relative!r}"
