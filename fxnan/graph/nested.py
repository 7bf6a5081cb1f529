"""Reach the tensors inside nested arguments and outputs, each under a dotted name."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch


def map_tensors(change: Callable[[str, torch.Tensor], Any], value: Any, name: str = "") -> Any:
    """A copy of `value` with `change(name, tensor)` in place of each tensor."""

    def inner(key: object, item: Any) -> Any:
        return map_tensors(change, item, _join(name, key))

    if isinstance(value, torch.Tensor):
        return change(name, value)
    if isinstance(value, list | tuple):
        if hasattr(value, "_fields"):
            return type(value)(*(inner(key, item) for key, item in zip(value._fields, value, strict=True)))
        return type(value)([inner(key, item) for key, item in enumerate(value)])
    if isinstance(value, Mapping):
        mapping: Any = copy.copy(value) if hasattr(value, "__setitem__") else {}
        for key, item in value.items():
            mapping[key] = inner(key, item)
        return mapping
    if is_record(value):
        record = copy.copy(value)
        for key, item in attributes_of(value).items():
            object.__setattr__(record, key, inner(key, item))
        return record
    return value


def named_tensors(value: Any, name: str = "", around: tuple[int, ...] = ()) -> dict[str, torch.Tensor]:
    """`around` has the ids of the containers on the way, since one may refer back to another."""
    if isinstance(value, torch.Tensor):
        return {name: value}
    if id(value) in around:
        return {}
    items: Mapping[Any, Any] = {}
    if isinstance(value, list | tuple):
        items = dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    elif isinstance(value, Mapping):
        items = value
    elif is_record(value):
        items = attributes_of(value)
    inner = (named_tensors(item, _join(name, key), (*around, id(value))) for key, item in items.items())
    return {path: tensor for each in inner for path, tensor in each.items()}


def _join(name: str, key: object) -> str:
    return f"{name}.{key}" if name else str(key)


def is_record(value: Any) -> bool:
    """A dataclass, or another plain object that holds tensors, such as a distribution."""
    if isinstance(value, type | torch.nn.Module):
        return False
    return dataclasses.is_dataclass(value) or any(isinstance(a, torch.Tensor) for a in attributes_of(value).values())


def attributes_of(value: Any) -> dict[str, Any]:
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return dict(getattr(value, "__dict__", {}))
