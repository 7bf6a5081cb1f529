import pytest

from fxnan.analysis import pipeline


@pytest.fixture(autouse=True)
def without_safe_ranges(monkeypatch):
    """They take most of the time of a small analysis, and are no part of its verdict."""
    monkeypatch.setattr(pipeline, "safe_ranges", lambda *args: {})
