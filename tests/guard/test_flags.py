"""What goes into the graph: few guards, on the graph's own device, and nothing that waits for the host."""

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import fxnan
from fxnan.graph.joint import step_of
from fxnan.graph.step import info
from fxnan.guard import graph
from fxnan.guard.flags import add_flags
from fxnan.guard.plan import plan_guards


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_flags_stay_on_the_device_and_add_no_sync(device):
    with FakeTensorMode():
        x = torch.empty(4, 4, device=device)
    module = make_fx(lambda x: (torch.ops.aten.log.default(x),), tracing_mode="fake")(x)
    before = set(module.graph.nodes)
    (meanings,) = add_flags(module, plan_guards(step_of(module.graph, [])), [], set())

    added = set(module.graph.nodes) - before
    assert {node.meta["val"].device.type for node in added} == {device}
    syncing = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    assert not any(syncing & set(node.target.tags) for node in added)
    flags = module.graph.output_node().args[0][-1].meta["val"]
    assert (flags.dtype, flags.shape) == (torch.bool, (len(meanings),)) and len(meanings) == 4


@pytest.mark.inductor
def test_only_hazards_are_guarded_although_inductor_decomposes_the_rest(monkeypatch):
    plans = []
    monkeypatch.setattr(graph, "plan_guards", lambda step: plans.append(plan_guards(step)) or plans[-1])

    def model(x):
        safe = F.layer_norm(x, (4,)).softmax(1) + F.normalize(x) + x.logsumexp(1, keepdim=True) + F.softplus(x)
        return safe.sum() + x.abs().sqrt().sum() + x.log().sum()

    torch.compile(model, backend=fxnan.guarded)(torch.rand(3, 4, requires_grad=True))
    places = [info(suspect.fault.node) for suspect in plans[-1].suspects.values()]
    assert sorted((place.op, place.phase) for place in places) == [
        ("log", "backward"),
        ("log", "forward"),
        ("sqrt", "backward"),
    ]
