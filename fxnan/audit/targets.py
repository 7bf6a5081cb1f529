"""What an audit analyses, and how a target is written."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fxnan.audit.inputs import Declared, Input
from fxnan.errors import InputError
from fxnan.findings import Frame

HUBS = ("hf", "timm", "torchvision")
_FORMS = "package.module:factory, path/file.py:factory, hf:NAME, timm:NAME or torchvision:NAME"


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
    """Some of `confirm`, `budget`, `seed`, `weights`, `autocast` and `device`."""
    home: Frame | None = None
    """Its line in the config."""

    def overridden(self, inputs: Mapping[str, Input], ranges: Mapping[str, Declared], **options: Any) -> "Target":
        given = {key: value for key, value in options.items() if value is not None}
        merged = {"inputs": {**self.inputs, **inputs}, "ranges": {**self.ranges, **ranges}}
        return replace(self, **merged, options={**self.options, **given})  # type: ignore[arg-type]


def parse_target(text: str, folder: Path, project: Path) -> Target:
    """A relative path starts from `folder`."""
    hub, _, model = (part.strip() for part in text.partition(":"))
    if hub.lower() in HUBS and model:
        return Target(hub.lower(), model, f"{hub.lower()}:{model}", folder)
    source, _, member = (part.strip() for part in text.rpartition(":"))
    if not source or not all(map(str.isidentifier, member.split("."))):
        raise InputError(f"{text!r} is no target; write {_FORMS}")
    if not re.search(r"[/\\]|\.py$", source):
        return Target(source, member, f"{source}:{member}", folder)
    path = os.path.abspath(folder / source.replace("\\", "/"))
    return Target(path, member, f"{Path(os.path.relpath(path, project)).as_posix()}:{member}", folder)
