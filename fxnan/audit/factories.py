"""Import the user's factory, call it, and turn what it gives into the arguments of `analyze`."""

import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from fxnan._util.files import nearest_hint
from fxnan.analysis.pipeline import analyze
from fxnan.audit.hubs import Arguments, drawn
from fxnan.audit.targets import HUBS, Input, Target
from fxnan.errors import InputError
from fxnan.findings import Frame
from fxnan.graph.program import argument_names


def factory_of(target: Target) -> Callable[[], Any]:
    sys.path[:0] = [str(each) for each in (target.folder, target.folder / "src") if each.is_dir()]
    sys.argv = [target.source]  # a script may parse its flags as it is imported
    found: Any = _from_file(Path(target.source)) if os.path.isabs(target.source) else _from_name(target.source)
    for name in target.member.split("."):
        if not hasattr(found, name):
            own = [key for key, each in vars(found).items() if callable(each) and not key.startswith("_")]
            raise InputError(f"nothing there is called `{name}`" + f"; {nearest_hint(name, own)}" * bool(own))
        found = getattr(found, name)
    if isinstance(found, torch.nn.Module):
        return lambda: found
    if not callable(found):
        raise InputError(
            f"`{target.member}` must be a function that returns (model, example_input), not {_type(found)}"
        )
    try:
        inspect.signature(found).bind()
    except TypeError as error:
        raise InputError(f"a factory is called with no arguments, and `{target.member}` is {error}") from None
    factory: Callable[[], Any] = found
    return factory


def definition_of(factory: Callable[[], Any]) -> Frame | None:
    """It is blamed for the ops that no line of the user's calls, such as those of an `nn.Sequential`."""
    function = inspect.unwrap(factory.__init__ if isinstance(factory, type) else factory)  # type: ignore[misc]
    code = getattr(function, "__code__", None)
    if code is None or code.co_filename == __file__:
        return None
    return Frame(code.co_filename, code.co_firstlineno, code.co_name)


def arguments_from(made: Any, target: Target) -> Arguments:
    if isinstance(made, Mapping):
        arguments, known = dict(made), inspect.signature(analyze).parameters
        if (key := next((key for key in arguments if key not in known), None)) is not None:
            raise InputError(f"the factory's dict has `{key}`, which analyze lacks; {nearest_hint(str(key), known)}")
    elif isinstance(made, tuple | list) and len(made) == 2:
        arguments = {"model": made[0], "example_input": made[1]}
    else:
        arguments = {"model": made} if callable(made) else {}
    if "model" not in arguments:
        wanted = "(model, example_input), or a dict of the arguments of analyze with `model`"
        raise InputError(f"the factory must return {wanted}, not {_type(made)}")
    if target.ranges:
        arguments["ranges"] = {**(arguments.get("ranges") or {}), **target.ranges}
    if target.inputs:
        arguments |= _with_inputs(arguments, target.inputs)
    if "example_input" not in arguments:
        raise InputError("the factory gives no example; return (model, example_input), or pass --input x=2x3x224x224")
    return arguments


def _with_inputs(arguments: Arguments, inputs: Mapping[str, Input]) -> Arguments:
    """Each replaces the argument of its name, whose dtype and device it keeps, or is added as a keyword."""
    example = arguments.get("example_input", {})
    args = () if isinstance(example, Mapping) else example if type(example) is tuple else (example,)
    named = dict(
        example if isinstance(example, Mapping) else zip(argument_names(arguments["model"], args), args, strict=True)
    )
    is_for_loss = "target" in inputs and "target" not in named and arguments.get("loss_fn") is not None
    old = named | ({"target": arguments.get("target")} if is_for_loss else {})
    like = {name: each for name, each in old.items() if isinstance(each, torch.Tensor)}
    typed = {n: each._replace(dtype=each.dtype or like[n].dtype) if n in like else each for n, each in inputs.items()}
    new = {n: t.to(like[n].device) if n in like else t for n, t in drawn(typed, arguments.get("ranges") or {}).items()}
    changed: Arguments = {"target": new.pop("target")} if is_for_loss else {}
    is_positional = bool(args) and new.keys() <= named.keys()
    return changed | {"example_input": tuple((named | new).values()) if is_positional else named | new}


def _from_name(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name is None or not f"{name}.".startswith(f"{error.name}."):
            raise
        hint = nearest_hint(name, HUBS)
        raise InputError(f"no module is called `{error.name}`" + f"; {hint}" * hint.endswith("?")) from None


def _from_file(path: Path) -> ModuleType:
    """A file of a package is imported as part of it, so that its relative imports work."""
    if not path.is_file():
        raise InputError(f"{path} is no file")
    top = next(folder for folder in path.parents if not (folder / "__init__.py").exists())
    sys.path.insert(0, str(top))
    if top != path.parent:
        return importlib.import_module(".".join(path.relative_to(top).with_suffix("").parts).removesuffix(".__init__"))
    name = f"{path.stem}_audited" if path.stem in sys.modules else path.stem
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise InputError(f"{path} is no Python file")
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _type(value: Any) -> str:
    return (
        f"a {type(value).__name__} of {len(value)}" if isinstance(value, tuple | list | dict) else type(value).__name__
    )
