"""Inputs and ranges as they are written in flags and config, and example tensors that fit them."""

import ast
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from fxnan.documents import nearest_hint
from fxnan.errors import InputError
from fxnan.guarantees import Boxes, Guarantee, Labels, Mask, TokenIds

Declared = tuple[float, float] | Guarantee
_GUARANTEES = {each.__name__.lower(): each for each in (TokenIds, Labels, Mask, Boxes)}
_DTYPES = "float32 float16 bfloat16 float64 int64 int32 int16 int8 uint8 bool float half double long int".split()


class Input(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype | None = None
    """None takes it from the range: integers for ids and labels, booleans for a mask, and otherwise float32."""


def parse_input(given: object) -> Input:
    """`2x3x224x224`, `2x16:int64`, or a list of sizes."""
    text = ",".join(map(str, given)) if isinstance(given, list) else str(given)
    sizes, _, name = (part.strip(" ()[]") for part in text.lower().partition(":"))
    if not re.fullmatch(r"(0*[1-9][0-9]*( *[x,] *0*[1-9][0-9]*)*,?)?", sizes):
        raise InputError(f"{given!r} is no input; write its shape and its dtype, as in 2x3x224x224 or 2x16:int64")
    if (name := name.removeprefix("torch.")) and name not in _DTYPES:
        raise InputError(f"`{name}` is no dtype; {nearest_hint(name, _DTYPES)}")
    return Input(tuple(map(int, re.findall("[0-9]+", sizes))), getattr(torch, name) if name else None)


def parse_range(given: object) -> Declared:
    """`0:1`, `[0, 1]`, or a guarantee such as `TokenIds(30522, pad=0)`."""
    if isinstance(given, str) and (call := re.fullmatch(r"\s*(?:fxnan\.)?([A-Za-z]\w*)\s*(\(.*\))?\s*", given)):
        return _guarantee(call[1], call[2] or "()")
    ends = given if isinstance(given, list) else re.split("[:,]", str(given).strip(" ()[]"))
    try:
        low, high = (float(str(end)) for end in ends)
    except ValueError:
        raise InputError(f"{given!r} is no range; write low:high, as in 0:1, or a guarantee such as Mask()") from None
    if not low <= high:
        raise InputError(f"{given!r} is no range: the low end must come first")
    return low, high


def _guarantee(name: str, arguments: str) -> Guarantee:
    if (kind := _GUARANTEES.get(name.lower())) is None:
        raise InputError(f"`{name}` is no guarantee; {nearest_hint(name, (g.__name__ for g in _GUARANTEES.values()))}")
    try:
        call: Any = ast.parse(f"f{arguments}", mode="eval").body
        named = {each.arg: ast.literal_eval(each.value) for each in call.keywords}
        made: Guarantee = kind(*map(ast.literal_eval, call.args), **named)
    except InputError:
        raise
    except TypeError as error:
        raise InputError(f"{name}{arguments}: {error}") from None
    except (SyntaxError, ValueError, AttributeError):
        raise InputError(f"{name}{arguments}: the arguments must be numbers, True or False") from None
    return made


def drawn(inputs: Mapping[str, Input], ranges: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    return {name: _tensor(name, each, ranges.get(name)) for name, each in inputs.items()}


def _tensor(name: str, wanted: Input, declared: Any) -> torch.Tensor:
    shape, dtype = wanted
    match declared:
        case TokenIds(count) | Labels(count):
            return torch.randint(count, shape).to(dtype or torch.int64)
        case Mask(keep=keep):
            return torch.full(shape, keep, dtype=dtype or torch.bool)
        case Boxes(low, high):
            if shape[-1:] != (4,):
                raise InputError(f"`{name}` holds boxes, so its last size must be 4")
            return torch.tensor([low, low, high, high], dtype=dtype or torch.float32).expand(shape).clone()
    dtype = dtype or torch.float32
    if dtype == torch.bool:
        return torch.ones(shape, dtype=dtype)
    if declared is None:
        return torch.randn(shape).to(dtype) if dtype.is_floating_point else torch.ones(shape, dtype=dtype)
    # Near 0 if the range is wide, since an example should be one that works.
    centre = min(max(0.0, declared[0]), declared[1])
    low, high = max(declared[0], centre - 10), min(declared[1], centre + 10)
    if dtype.is_floating_point:
        return (low + (high - low) * (0.05 + 0.9 * torch.rand(shape, dtype=torch.float64))).to(dtype)
    return torch.randint(math.ceil(low), max(math.floor(high), math.ceil(low)) + 1, shape).to(dtype)
