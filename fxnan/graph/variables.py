"""What a function reaches without being given it: the variables of its closure, globals, and what those hold."""

import contextlib
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import torch
from torch import nn

from fxnan._torch.modules import owner_of
from fxnan.graph.holdings import attributes_of, is_in_a_library, is_users

_DEPTH = 4


class Slot(NamedTuple):
    """A variable, an item or an attribute, with what it held when it was found."""

    name: str
    value: Any
    get: Callable[[], Any]
    put: Callable[[Any], None]


def modules_near(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[nn.Module]:
    """The module that is called; or else those that the function is given, names, or has on its `self`."""
    if (owner := owner_of(function)) is not None:
        return [owner]
    held = getattr(getattr(function, "__self__", None), "__dict__", {})
    named = (each.value for each in variables_of(getattr(function, "__func__", function)))
    near = (*args, *kwargs.values(), *named, *held.values())
    return list(dict.fromkeys(each for each in near if isinstance(each, nn.Module)))


def tensors_near(thing: Any, seen: set[int], depth: int = _DEPTH, path: str = "") -> Iterator[Slot]:
    """The tensors that the user's own function, class or object keeps outside any module, and may replace."""
    if id(thing) in seen or isinstance(thing, nn.Module):
        return
    if not isinstance(thing, MethodType):  # one is made for each lookup, so its id means nothing
        seen.add(id(thing))
    for slot in _slots(thing, path):
        if isinstance(slot.value, torch.Tensor):
            yield slot
        elif depth and not isinstance(slot.value, int | float | str | None):
            yield from tensors_near(slot.value, seen, depth - 1, slot.name)
    if isinstance(thing, MethodType):
        yield from (slot for each in (thing.__func__, thing.__self__) for slot in tensors_near(each, seen, depth))
    elif callable(thing) and not isinstance(thing, type):
        yield from tensors_near(type(thing), seen, depth)


def _slots(thing: Any, path: str) -> Iterator[Slot]:
    if isinstance(thing, FunctionType):
        yield from () if is_in_a_library(thing.__code__.co_filename) else variables_of(thing)
    elif isinstance(thing, type):
        for name, value in list(vars(thing).items()) if is_users(thing) else ():
            yield Slot(f"{thing.__name__}.{name}", value, partial(getattr, thing, name), partial(setattr, thing, name))
    elif (table := attributes_of(thing)) is not None:
        yield from (_item(table, key, f"{path}.{key}".lstrip(".")) for key in list(table))


def variables_of(function: Any) -> Iterator[Slot]:
    if isinstance(function, FunctionType):
        code, field = function.__code__, "cell_contents"
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # it has no value yet
                yield Slot(name, cell.cell_contents, partial(getattr, cell, field), partial(setattr, cell, field))
        yield from (_item(function.__globals__, name, name) for name in code.co_names if name in function.__globals__)


def _item(table: dict[Any, Any], key: Any, name: str) -> Slot:
    return Slot(name, dict.get(table, key), partial(dict.get, table, key), partial(operator.setitem, table, key))
