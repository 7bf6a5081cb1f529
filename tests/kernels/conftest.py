"""These tests run the Triton kernels that Inductor generates for an H100. Start them under `tests/rigs/interpreted`."""

import pytest

from fxnan.graph.step import info
from fxnan.runtime.compiled.flags import Flags
from tests.rigs import h100


@pytest.fixture(autouse=True)
def launches():
    h100.launches.clear()
    return h100.launches


@pytest.fixture
def set_flags(monkeypatch):
    """Collect the flags that the kernels have set: a role and a test for an exit, a phase and a test for a suspect."""
    found, raised = set(), Flags.raised

    def noting(flags):
        if not flags.is_on_cpu:
            found.update((check.role, check.test) for check in raised(flags))
            found.update((info(suspect.fault.node).phase, suspect.test) for suspect in flags.fired())
        return raised(flags)

    monkeypatch.setattr(Flags, "raised", noting)
    return found
