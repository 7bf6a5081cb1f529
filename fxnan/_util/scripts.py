"""Run a script or a module in this process, as `python` would."""

import importlib.machinery
import os
import runpy
import sys
import zipfile
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from fxnan.errors import InputError


def check_script(script: str) -> None:
    path = Path(script)
    if not path.exists():
        is_a_name = all(map(str.isidentifier, script.split("."))) and path.suffix != ".py"
        hint = f"; for a module, write -m {script}" if is_a_name else ""
        raise InputError(f"cannot run {script}: there is no such file{hint}")
    if path.is_dir() and not (path / "__main__.py").is_file():
        raise InputError(f"cannot run {script}: it holds no __main__.py")


def run_as_main(target: str, arguments: Sequence[str], *, is_module: bool = False) -> None:
    """It becomes `__main__` for good, since its exit handlers and its workers may still need it."""
    sys.modules["__main__"] = main = ModuleType("__main__")
    vars(main).update(__builtins__=sys.modules["builtins"], __annotations__={})
    sys.argv = ["-m" if is_module else target, *arguments]
    is_folder = not is_module and (os.path.isdir(target) or zipfile.is_zipfile(target))
    place = os.path.abspath(target) if is_folder else os.path.dirname(os.path.realpath(target))
    sys.path[: not sys.flags.safe_path] = [os.getcwd() if is_module else place]
    if is_module or is_folder:
        vars(runpy)["_run_module_as_main"](target if is_module else "__main__", is_module)
    else:
        loader = importlib.machinery.SourceFileLoader("__main__", path := os.path.abspath(target))
        vars(main).update(__file__=path, __cached__=None, __loader__=loader)
        exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main))
