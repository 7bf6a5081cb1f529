"""Source files as a user would have them, for the tests that edit, import or audit one."""

import importlib.util
import itertools
import subprocess
import sys
import textwrap

HEAD = "import torch\nimport torch.nn.functional as F\nfrom torch import nn\n\n"
_numbers = itertools.count()


def write(path, text, head=HEAD):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(head + textwrap.dedent(text), encoding="utf-8")
    return path


def load(path):
    """From the text: Python's cache cannot tell two versions apart that were written within a second."""
    spec = importlib.util.spec_from_file_location(f"users_{next(_numbers)}", path)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    exec(compile(path.read_bytes(), str(path), "exec"), vars(module))
    return module


def apply(diff, folder):
    subprocess.run(["patch", "-s", "-p0"], input=diff.encode(), cwd=folder, check=True)
