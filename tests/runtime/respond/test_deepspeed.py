"""DeepSpeed steps on its own copy of the gradients, so "skip" is refused. A small engine stands in for it."""

import sys
import types

import pytest
from torch import nn

import fxnan
from tests.lines import is_culprit
from tests.runtime.common import Model, batch, eager


class Engine(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module, self.optimizer = module, None

    def forward(self, *args):
        return self.module(*args)


@pytest.mark.parametrize("entry", ["watch", "guard"])
def test_skip_raises_for_a_model_in_an_engine_and_for_no_other(entry, monkeypatch):
    def step(model):
        if entry == "guard":
            getattr(model, "module", model).compile(backend=eager("skip"))
            return model(*batch(bad=True)).backward()
        with fxnan.watch(on_fault="skip"):
            return model(*batch(bad=True)).backward()

    monkeypatch.setitem(sys.modules, "deepspeed", types.SimpleNamespace(DeepSpeedEngine=Engine))
    engine = Engine(Model())
    with pytest.raises(fxnan.NonFiniteError, match="cannot skip a step there") as raised:
        step(engine)
    assert is_culprit(raised.value.event)
    with pytest.warns(fxnan.NonFiniteWarning):
        step(Model())
