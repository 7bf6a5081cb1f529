"""The package's layers and names, and what importing it costs."""

import ast
import graphlib
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import fxnan

PACKAGE = Path(fxnan.__file__).parent
LAYERS = """findings errors guarantees kinds _util _torch graph ranges hazards trace witness fixes report analysis
runtime audit inspection integrations cli __init__ __main__""".split()
RUNTIME = "state journal history diagnosis respond monitor compiled".split()
FILES = sorted(path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py"))


def imports(path):
    for node in ast.walk(ast.parse((PACKAGE / path).read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def output_of(code):
    return subprocess.check_output([sys.executable, "-c", code], text=True).strip()


@pytest.mark.parametrize("path", FILES, ids=str)
def test_a_layer_imports_only_earlier_ones_and_private_torch_stays_in_its_layer(path):
    layer = path.parts[0].removesuffix(".py")
    for parts in imports(path):
        if parts[0] == "fxnan":
            assert LAYERS.index(parts[1]) <= LAYERS.index(layer), parts
        if parts[0] == "torch" and layer != "_torch":
            assert not any(part.startswith("_") for part in parts), parts
        if parts[:2] == ["fxnan", "runtime"] and layer == "runtime":
            assert RUNTIME.index(parts[2]) <= RUNTIME.index(path.parts[1]), parts


def test_the_run_time_has_no_import_circle():
    modules = {".".join(("fxnan", *path.with_suffix("").parts)): path for path in FILES if path.parts[0] == "runtime"}
    graph = {
        name: {".".join(parts[:end]) for parts in imports(path) for end in (-1, None)} & modules.keys()
        for name, path in modules.items()
    }
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(modules)


def test_no_two_classes_share_a_name():
    nodes = (node for path in FILES for node in ast.parse((PACKAGE / path).read_text()).body)
    names = Counter(node.name.lstrip("_") for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == ["FxnanCallback"]


def test_the_package_the_command_and_the_pytest_plugin_load_no_torch():
    code = "import fxnan, fxnan.cli.main, fxnan.integrations.pytest, sys; print('torch' in sys.modules)"
    assert output_of(code) == "False"


def test_no_public_name_loads_a_compiler():
    code = (
        "from fxnan import *; import sys; print([m for m in ('torch._inductor', 'torch._dynamo') if m in sys.modules])"
    )
    assert output_of(code) == "[]"


def test_the_rules_are_there_whichever_name_is_used_first():
    code = "import fxnan; fxnan.register_rule; from fxnan.ranges.registry import RULES; print('aten::log' in RULES)"
    assert output_of(code) == "True"
