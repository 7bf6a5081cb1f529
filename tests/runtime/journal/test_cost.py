"""What a healthy step under `watch` does not do: wait for each op, check each op, or keep activations."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import fxnan
from fxnan.runtime.journal import risky
from tests.lines import is_culprit
from tests.runtime.common import Model, batch, caught

aten = torch.ops.aten


class Seen(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops.append(op)
        return op(*args, **(kwargs or {}))


def test_the_host_reads_no_more_values_of_a_deep_model_than_of_a_shallow_one(monkeypatch):
    reads = []
    for name in ("item", "tolist", "__bool__", "__float__", "numpy", "cpu"):
        method = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda self, method=method: reads.append(method) or method(self))

    def count(depth):
        layers, x = [nn.Linear(4, 4) for _ in range(depth)], torch.ones(4)
        optimizer = torch.optim.SGD([weight for layer in layers for weight in layer.parameters()])
        reads.clear()
        with Seen() as seen, fxnan.watch():
            for layer in layers:
                x = layer(x).exp().log1p()
            x.sum().backward()
            optimizer.step()
        assert aten._local_scalar_dense.default not in seen.ops
        return len(reads)

    deep = count(30)
    gc.collect()  # whether an earlier model is still alive must not decide what is measured of this one
    assert 0 < deep == count(2) == count(2)


@pytest.mark.parametrize(
    ("op", "operands", "dtype", "expected"),
    [
        *((op, 1, torch.float32, True) for op in (aten.log.default, aten.sqrt.default, aten.exp.default)),
        *((op, 1, torch.float32, False) for op in (aten.relu.default, aten.tanh.default, aten.t.default)),
        *((op, 2, torch.float32, False) for op in (aten.mm.default, aten.add.Tensor, aten.mul.Tensor)),
        (aten.div.Tensor, 2, torch.float32, True),
        (aten.mm.default, 2, torch.float16, True),
        (aten.clone.default, 1, torch.float16, False),
        (aten.gt.Tensor, 2, torch.float32, False),
    ],
    ids=str,
)
def test_the_rules_choose_the_ops_to_check(op, operands, dtype, expected):
    args = [torch.ones(2, 2, dtype=dtype)] * operands
    assert risky.can_fail(op, args, {}, op(*args)) == expected


def test_only_those_ops_are_checked():
    x = torch.ones(2, 2, requires_grad=True)
    with Seen() as seen, fxnan.watch():
        loss = ((x @ x).relu() + x).log().sum()
        checks = seen.ops.count(aten.aminmax.default)
        loss.backward()
    assert checks == 1


def test_a_model_without_values_runs():
    """tests/devices counts the reads of a device that has some."""
    model = Model().to("meta")
    with fxnan.watch():
        model(*batch(device="meta")).backward()
    assert model.linear.weight.grad.is_meta


@pytest.fixture
def without_collector():
    gc.disable()
    yield
    gc.enable()


def memory_of(tensor):
    return weakref.ref(tensor.untyped_storage())


def test_activations_are_freed_as_they_are_without_it(without_collector):
    x = torch.ones(3, requires_grad=True)
    with fxnan.watch():
        unsaved = x + 1
        saved = (unsaved + 1).exp()
        loss, unsaved, saved = saved.sum(), memory_of(unsaved), memory_of(saved)
        assert unsaved() is None and saved() is not None
        loss.backward()
        assert saved() is None


@pytest.mark.parametrize("trains", [True, False])
def test_a_long_loop_keeps_no_old_batch(trains, without_collector):
    model, batches = Model(), [batch() for _ in range(12)]
    memories = [memory_of(x) for x, _ in batches]
    with fxnan.watch(), torch.set_grad_enabled(trains):
        while batches:
            loss = model(*batches.pop(0))
            loss.backward() if trains else None
            assert sum(each() is not None for each in memories) <= len(batches) + 1
    assert not any(each() is not None for each in memories)


def test_clipped_gradients_are_freed_by_zero_grad(without_collector):
    model = Model()
    optimizer = torch.optim.SGD(model.parameters())
    with fxnan.watch():
        model(*batch()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        gradient = memory_of(model.linear.weight.grad)
        optimizer.zero_grad()
        assert gradient() is None


@pytest.mark.gpu
def test_on_cuda_forward_does_not_wait_and_a_fault_is_named():
    model, args = Model().cuda(), batch(bad=True, device="cuda")
    with fxnan.watch():
        model(*batch(device="cuda")).backward()
    with caught() as found:
        torch.cuda.set_sync_debug_mode("error")
        try:
            loss = model(torch.dropout(args[0], 0.5, True), args[1])
        finally:
            torch.cuda.set_sync_debug_mode("default")
        loss.backward()
    assert is_culprit(found.event) and found.event.replayed and found.event.samples == (1,)


def test_backward_nodes_without_a_risky_op_do_not_pass_through_python(monkeypatch):
    x, seen, facts = torch.ones(2, 2, requires_grad=True), [], risky._OpFacts
    monkeypatch.setattr(risky, "_OpFacts", lambda op: seen.append(op) or facts(op))
    with fxnan.watch():
        for _ in range(2):
            loss = (x @ x).log().sum()
            seen.clear()
            loss.backward()
    assert aten.div.Tensor in seen and aten.mm.default not in seen
