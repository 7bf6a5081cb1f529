import contextlib
from types import SimpleNamespace

import pytest

import fxnan


@contextlib.contextmanager
def caught(**options):
    """A watched block that must raise. Afterwards its value has `.error` and `.event`."""
    found = SimpleNamespace()
    with pytest.raises(fxnan.NonFiniteError) as raised, fxnan.watch(**options):
        yield found
    found.error, found.event = raised.value, raised.value.event
