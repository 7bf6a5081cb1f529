import re
from pathlib import Path

import pytest

from scripts import kinds_page, ops_page

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize(("name", "script"), [("kinds.md", kinds_page), ("ops.md", ops_page)])
def test_a_generated_page_is_current(name, script):
    assert (ROOT / "docs" / name).read_text() == script.page()


@pytest.mark.parametrize(
    "name",
    [
        "analysis.md",
        "data.md",
        "float16.md",
        "watch.md",
        "captures.md",
        pytest.param("guards.md", marks=pytest.mark.inductor),
    ],
)
def test_the_code_in_the_docs_runs(name):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / name).read_text(), re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {"__name__": "docs"})
