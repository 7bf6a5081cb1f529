import re
from pathlib import Path

import pytest

from scripts.kinds_page import page

ROOT = Path(__file__).parent.parent


def test_the_page_of_kinds_is_current():
    assert (ROOT / "docs/kinds.md").read_text() == page()


@pytest.mark.parametrize("name", ["analysis.md", pytest.param("guards.md", marks=pytest.mark.inductor)])
def test_the_code_in_the_docs_runs(name):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / name).read_text(), re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {"__name__": "docs"})
