"""What an audit analyses, and how a target, its inputs and their ranges are written."""

import ast
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from fxnan._util.files import nearest_hint
from fxnan.errors import InputError
from fxnan.findings import Frame
from fxnan.guarantees import Boxes, Guarantee, Labels, Mask, TokenIds

Declared = tuple[float, float] | Guarantee
_GUARANTEES = {each.__name__.lower(): each for each in (TokenIds, Labels, Mask, Boxes)}
_DTYPES = "float32 float16 bfloat16 float64 int64 int32 int16 int8 uint8 bool float half double long int".split()


class Input(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any = None
    """A dtype or its name. None gives integers for ids and labels, booleans for a mask, and otherwise float32."""


def parse_input(given: object) -> Input:
    """`2x3x224x224`, `2x16:int64`, or a list of sizes."""
    text = ",".join(map(str, given)) if isinstance(given, list) else str(given)
    sizes, _, name = (part.strip(" ()[]") for part in text.lower().partition(":"))
    if not re.fullmatch(r"(0*[1-9][0-9]*( *[x,] *0*[1-9][0-9]*)*,?)?", sizes):
        raise InputError(f"{given!r} is no input; write its shape and its dtype, as in 2x3x224x224 or 2x16:int64")
    if (name := name.removeprefix("torch.")) and name not in _DTYPES:
        raise InputError(f"`{name}` is no dtype; {nearest_hint(name, _DTYPES)}")
    return Input(tuple(map(int, re.findall("[0-9]+", sizes))), name or None)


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


WAIT = 300  # seconds for which a script may run without a step, by default
HUBS = ("hf", "timm", "torchvision")
_FORMS = "train.py, package.module:factory, path/file.py:factory, hf:NAME, timm:NAME or torchvision:NAME"


@dataclass(frozen=True)
class Target:
    source: str
    """A hub, a module, or the absolute path of a file."""
    member: str
    name: str
    """In reports and baselines. A file is named from the project's folder, wherever the audit starts."""
    folder: Path
    """The working directory while it is built and analysed."""
    inputs: Mapping[str, Input] = field(default_factory=dict)
    ranges: Mapping[str, Declared] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)
    """Some of `confirm`, `budget`, `wait`, `seed`, `weights`, `autocast` and `device`."""
    home: Frame | None = None
    """Its line in the config."""
    arguments: tuple[str, ...] = ()
    """For a script."""

    @property
    def is_script(self) -> bool:
        return not self.member

    def overridden(self, inputs: Mapping[str, Input], ranges: Mapping[str, Declared], **options: Any) -> "Target":
        given = {key: value for key, value in options.items() if value is not None}
        merged = {"inputs": {**self.inputs, **inputs}, "ranges": {**self.ranges, **ranges}}
        return replace(self, **merged, options={**self.options, **given})  # type: ignore[arg-type]


def parse_target(text: str, folder: Path, project: Path) -> Target:
    """A relative path starts from `folder`."""
    hub, _, model = (part.strip() for part in text.partition(":"))
    if hub.lower() in HUBS and model:
        return Target(hub.lower(), model, f"{hub.lower()}:{model}", folder)
    if text.strip().lower().endswith(".py"):
        path = os.path.abspath(folder / text.strip().replace("\\", "/"))
        return Target(path, "", Path(os.path.relpath(path, project)).as_posix(), folder)
    source, _, member = (part.strip() for part in text.rpartition(":"))
    if not source or not all(map(str.isidentifier, member.split("."))):
        raise InputError(f"{text!r} is no target; write {_FORMS}")
    if not re.search(r"[/\\]|\.py$", source):
        return Target(source, member, f"{source}:{member}", folder)
    path = os.path.abspath(folder / source.replace("\\", "/"))
    return Target(path, member, f"{Path(os.path.relpath(path, project)).as_posix()}:{member}", folder)
