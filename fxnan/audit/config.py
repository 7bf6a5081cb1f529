"""`[tool.fxnan]` in pyproject.toml."""

import difflib
import math
import re
import tomllib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from fxnan._util.files import nearest_hint, read_text, repository_root
from fxnan.audit.ignores import Ignore, kind_named
from fxnan.audit.targets import Target, parse_input, parse_range, parse_target
from fxnan.errors import InputError
from fxnan.findings import SEVERITIES, Frame, Severity

Reader = Callable[[Any], Any]


@dataclass(frozen=True)
class Config:
    folder: Path
    """The project's: where the config is, or else the repository's root, or else where the audit started."""
    options: Mapping[str, Any]
    targets: Sequence[Target] = ()
    ignore: Sequence[Ignore] = ()
    fail_on: Severity = "warning"
    baseline: Path | None = None
    jobs: int = 1

    def with_defaults(self, target: Target) -> Target:
        return replace(target, options={**self.options, **target.options})


def find_config(start: Path) -> Config:
    """The nearest pyproject.toml that has the table, up to the root of the repository."""
    root = repository_root(start)
    for folder in (start, *start.parents):
        if (path := folder / "pyproject.toml").is_file() and (table := _own_table(path)) is not None:
            return _config(table, path)
        if folder == root:
            break
    return Config(root or start, {})


def read_config(path: Path) -> Config:
    if (table := _own_table(path)) is None:
        raise InputError(f"{path} has no [tool.fxnan]")
    return _config(table, path.resolve())


def one_of(*words: str) -> Reader:
    def read(given: Any) -> str:
        if (word := str(given).strip().lower()) not in words:
            raise InputError(f"{given!r} is not known; {nearest_hint(word, words)}")
        return word

    return read


def number(kind: type, least: float, words: str, most: float = math.inf) -> Reader:
    def read(given: Any) -> Any:
        try:
            if least <= (value := kind(str(given))) < most:
                return value
        except ValueError:
            pass
        raise InputError(f"must be {words}, not {given!r}")

    return read


def _of_type(kind: type, words: str, given: Any) -> Any:
    if not isinstance(given, kind) or given == "":
        raise InputError(f"must be {words}, not {given!r}")
    return given


_text = partial(_of_type, str, "a string")
OPTIONS: dict[str, Reader] = {
    "confirm": partial(_of_type, bool, "true or false"),
    "budget": number(float, 1e-9, "a positive number of seconds"),
    "wait": number(float, 1e-9, "a positive number of seconds"),
    "seed": number(int, 0, "an integer from 0 to 2**32 - 1", 2**32),
    "weights": one_of("reachable", "current"),
    "autocast": one_of("float16", "bfloat16", "off"),
    "device": one_of("cpu", "cuda"),
}
"""Those that each target can have for itself."""
read_level, read_jobs = one_of(*SEVERITIES), number(int, 1, "a positive integer")


def _own_table(path: Path) -> Any:
    try:
        document = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None
    tools = [each for key, each in document.items() if key.lower() == "tool" and isinstance(each, dict)]
    tables = [table for each in tools for key, table in each.items() if key.lower() == "fxnan"]
    if len(tables) > 1:
        raise InputError(f"{path} has [tool.fxnan] twice, in different letter cases")
    for key, each in document.items():
        names = [f"{key}.{name}" for name in each] if isinstance(each, dict) else []
        for name in () if tables else (key, *names):
            if difflib.get_close_matches(re.sub(r"^tools?\.", "", name.lower()), ["fxnan"], cutoff=0.8):
                raise InputError(f"{path} has [{name}]; did you mean [tool.fxnan]?")
    return next(iter(tables), None)


def _config(table: Any, path: Path) -> Config:
    folder = path.parent
    readers: dict[str, Reader] = {
        **OPTIONS,
        "targets": partial(_each, partial(_target, path=path)),
        "ignore": partial(_each, partial(_ignore, folder=folder)),
        "fail-on": read_level,
        "baseline": lambda given: folder / _text(given).replace("\\", "/"),
        "jobs": read_jobs,
    }
    read = _at(f"{path}: [tool.fxnan]", partial(_table, readers), table)
    options = {key: read.pop(key) for key in OPTIONS if key in read}
    names = [each.name for each in read.get("targets", ())]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise InputError(f"{path}: [tool.fxnan]: targets: `{twice}` is there twice; give each its own `name`")
    return Config(folder, options, **{key.replace("-", "_"): value for key, value in read.items()})


def _target(given: Any, path: Path) -> Target:
    readers = OPTIONS | {
        "target": _text,
        "name": _text,
        "arguments": partial(_each, _text),
        "inputs": partial(_by_name, parse_input),
        "ranges": partial(_by_name, parse_range),
    }
    read = _table(readers, {"target": given} if isinstance(given, str) else given)
    if "target" not in read:
        raise InputError('`target` is missing, as in target = "package.module:factory"')
    text = read.pop("target")
    line = next((at for at, each in enumerate(read_text(path).split("\n"), 1) if text in each), 1)
    target = parse_target(text, path.parent, path.parent)
    target = replace(target, name=read.pop("name", target.name), home=Frame(str(path), line, ""))
    if (arguments := read.pop("arguments", ())) and not target.is_script:
        raise InputError(f"`arguments` are for a script, and {text} is none")
    return replace(target, arguments=arguments).overridden(read.pop("inputs", {}), read.pop("ranges", {}), **read)


def _ignore(given: Any, folder: Path) -> Ignore:
    kinds = partial(_each, lambda each: kind_named(_text(each)))
    if not (read := _table({"module": _text, "file": _text, "kinds": kinds}, given)) or read.get("kinds") == ():
        raise InputError("give a `module`, a `file` or some `kinds`")
    return Ignore(folder, **read)


def _table(readers: Mapping[str, Reader], given: Any) -> dict[str, Any]:
    read = {}
    for key, value in _of_type(dict, f"a table with some of {', '.join(readers)}", given).items():
        if (name := key.strip().lower().replace("_", "-")) not in readers:
            raise InputError(f"no key is called `{key}`; {nearest_hint(name, readers)}")
        if name in read:
            raise InputError(f"`{name}` is there twice")
        read[name] = _at(key, readers[name], value)
    return read


def _by_name(reader: Reader, given: Any) -> dict[str, Any]:
    """TOML makes nested tables of a dotted name, such as `targets.boxes`."""
    read: dict[str, Any] = {}
    for key, value in _of_type(dict, "a table", given).items():
        if isinstance(value, dict):
            read |= {f"{key}.{name}": each for name, each in _at(key, partial(_by_name, reader), value).items()}
        else:
            read[key] = _at(key, reader, value)
    return read


def _each(reader: Reader, given: Any) -> tuple[Any, ...]:
    """One item may stand without its list."""
    items = given if isinstance(given, list) else [given]
    return tuple(_at(f"item {at}", reader, each) for at, each in enumerate(items, 1))


def _at(place: str, reader: Reader, given: Any) -> Any:
    try:
        return reader(given)
    except InputError as error:
        raise InputError(f"{place}: {error}") from None
