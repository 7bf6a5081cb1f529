"""The package's layers, and what importing it costs."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import fxnan

PACKAGE = Path(fxnan.__file__).parent
LAYERS = """release findings errors kinds guarantees progress files documents _torch graph ranges hazards witness
survey fixes report regression capture guard watching follow_up analysis precision custom audit
integrations __init__ __main__""".split()
FILES = sorted(path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py"))


def imports(path):
    for node in ast.walk(ast.parse((PACKAGE / path).read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("path", FILES, ids=str)
def test_a_layer_imports_only_earlier_ones_and_private_torch_stays_in_its_layer(path):
    layer = path.parts[0].removesuffix(".py")
    for parts in imports(path):
        if parts[0] == "fxnan":
            assert LAYERS.index(parts[1]) <= LAYERS.index(layer), parts
        if parts[0] == "torch" and layer != "_torch":
            assert not any(part.startswith("_") for part in parts), parts


def test_importing_fxnan_loads_no_compiler():
    code = "import fxnan, sys; print([m for m in ('torch._inductor', 'torch._dynamo') if m in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
