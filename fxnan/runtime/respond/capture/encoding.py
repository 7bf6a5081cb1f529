"""Turn what a capture holds into plain JSON with the tensors set aside, and back."""

import collections
import dataclasses
import math
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import torch

from fxnan.findings import Attempt, Diagnosis, Event, Frame, Link, Operand
from fxnan.graph.nested import attributes_of, is_record

_DEEPEST = 32  # a container may refer back to itself
_SEQUENCES = {"tuple": tuple, "list": list}


def event_from_json(data: Mapping[str, Any]) -> Event:
    given = {field.name: _tuples(data[field.name]) for field in dataclasses.fields(Event) if field.name in data}
    given["stack"] = _stack(data["stack"])
    given["operands"] = tuple(map(_operand, data["operands"]))
    given["chain"] = tuple(Link(**{**link, "stack": _stack(link["stack"])}) for link in data["chain"])
    if diagnosis := data.get("diagnosis"):
        fields = {key: _tuples(value) for key, value in diagnosis.items()}
        fields["tried"] = tuple(map(_attempt, fields.get("tried", ())))
        given["diagnosis"] = Diagnosis(**fields)
    return Event(**given)


def _attempt(data: Mapping[str, Any]) -> Attempt:
    losses = {name: None if data[name] is None else float(data[name]) for name in ("loss", "control_loss")}
    return Attempt(**{**data, **losses, "curve": tuple((step, float(loss)) for step, loss in data["curve"])})


def _tuples(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


def _stack(frames: list[dict[str, Any]]) -> tuple[Frame, ...]:
    return tuple(Frame(**{**frame, "span": _tuples(frame["span"])}) for frame in frames)


def _operand(data: Mapping[str, Any]) -> Operand:
    value = None if data["value"] is None else float(data["value"])
    return Operand(shape=tuple(data["shape"]), low=float(data["low"]), high=float(data["high"]), value=value)


def pack(value: Any, name: str, keep: Callable[[torch.Tensor], str | None], omitted: list[str], depth: int = 0) -> Any:
    """`keep` stores a tensor and gives its key, or None. What cannot be stored is None, and is named in `omitted`."""

    def inner(key: object, item: Any) -> Any:
        return pack(item, f"{name}.{key}", keep, omitted, depth + 1)

    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else {"float": repr(float(value))}
    if isinstance(value, torch.Tensor):
        if (key := keep(value)) is not None:
            return {"tensor": key}
    elif depth < _DEEPEST:
        if isinstance(value, list | tuple) and not hasattr(value, "_fields"):
            return {"list" if isinstance(value, list) else "tuple": [inner(*pair) for pair in enumerate(value)]}
        if isinstance(value, tuple):
            return {"fields": {key: inner(key, item) for key, item in value._asdict().items()}}  # type: ignore[attr-defined]
        if isinstance(value, Mapping):
            return {"dict": [[inner("key", key), inner(key, item)] for key, item in value.items()]}
        if is_record(value):
            return {"record": {key: inner(key, item) for key, item in attributes_of(value).items()}}
    omitted.append(name)
    return None


def unpack(data: Any, tensors: Mapping[str, torch.Tensor]) -> Any:
    """Build nothing but Python's own containers, since the user's classes would have to be imported."""
    if not isinstance(data, dict):
        return data
    ((kind, content),) = data.items()
    if kind == "tensor":
        return tensors[content]
    if kind == "float":
        return float(content)
    if kind == "dict":
        return {unpack(key, tensors): unpack(item, tensors) for key, item in content}
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](unpack(item, tensors) for item in content)
    items = {key: unpack(item, tensors) for key, item in content.items()}
    if kind == "fields":  # `namedtuple` accepts nothing but identifiers
        return collections.namedtuple("Fields", items, rename=True)(*items.values())
    if kind == "record":
        return SimpleNamespace(**items)
    raise ValueError(f"no kind of value is called {kind!r}")
