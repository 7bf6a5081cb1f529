"""Find the checkpoints under some paths. One checkpoint may be a file, several files of one step, or a folder."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from fxnan.errors import InputError

_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors", ".bin", ".tar")
_NO_STATE = re.compile(r"training_args|rng_state|random_states|scheduler|scaler")
_SHARD = re.compile(r"\d+-of-\d+|(rank|shard|part)[-_]?\d+", re.IGNORECASE)
DISTRIBUTED, TRAINERS = ".metadata", "trainer_state.json"


class Saved(NamedTuple):
    path: Path
    files: Sequence[Path]

    @property
    def numbers(self) -> tuple[int, ...]:
        """Give the numbers in its name, with that of the step first."""
        return _numbers_in(self.path.stem if self.path.is_file() else self.path.name)


def checkpoints_under(paths: Sequence[str]) -> list[Saved]:
    found: dict[Path, Saved] = {}
    for path in map(Path, paths):
        if not path.exists():
            raise InputError(f"there is no file or folder {path}")
        found |= {saved.path: saved for saved in (_in_folder(path) if path.is_dir() else [Saved(path, [path])])}
    if not found:
        raise InputError(f"there is no checkpoint in {', '.join(paths)}; a file must end in {', '.join(_SUFFIXES)}")
    return list(found.values())


def _in_folder(folder: Path) -> Iterator[Saved]:
    entries = sorted(folder.iterdir())
    if any(entry.name == DISTRIBUTED or entry.suffix == ".distcp" for entry in entries):
        yield Saved(folder, [folder / DISTRIBUTED])
        return
    files = [entry for entry in entries if entry.suffix.lower() in _SUFFIXES and not entry.is_dir()]
    by_step: dict[tuple[int, ...], list[Path]] = {}
    for file in (file for file in files if not _NO_STATE.match(file.name.lower())):
        by_step.setdefault(_numbers_in(file.stem), []).append(file)
    is_one = any(entry.name in (TRAINERS, "config.json", "adapter_config.json") for entry in entries)
    for numbers, group in by_step.items():
        is_named = any(re.match("last|best|final", file.name.lower()) for file in group)
        if not numbers and not is_named and (is_one or _numbers_in(folder.name)):
            yield Saved(folder, group)
        elif numbers:
            yield Saved(group[0], group)
        else:
            yield from (Saved(file, [file]) for file in group)
    for inner in (entry for entry in entries if entry.is_dir() and not entry.is_symlink()):
        yield from _in_folder(inner)


def _numbers_in(name: str) -> tuple[int, ...]:
    name = _SHARD.sub("", name)
    return tuple(map(int, re.findall(r"(?:step|iter)\D{0,6}(\d+)", name.lower()) or re.findall(r"\d+", name)))
