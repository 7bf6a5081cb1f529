"""Whole training runs under Inductor's modes. `pytest -m gpu` runs them on CUDA; one also runs on the CPU."""

import copy
import itertools

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor.utils import run_and_get_code

import fxnan
from tests.lines import is_culprit
from tests.runtime.common import Model, Recording, assert_same, batch, snapshot

MODES = ["default", "reduce-overhead", "max-autotune"]
DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def train(model, backend, mode, dtype, batches):
    device = batches[0][0].device.type
    step, optimizer = torch.compile(model, backend=backend, mode=mode), torch.optim.SGD(model.parameters(), lr=0.01)
    scaler = torch.amp.GradScaler(device, init_scale=2.0**6, enabled=dtype == torch.float16)
    for args in batches:
        optimizer.zero_grad()
        with torch.autocast(device, dtype, enabled=dtype != torch.float32):
            loss = step(*args)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        yield snapshot(model)


@pytest.mark.filterwarnings("ignore::fxnan.NonFiniteWarning")
@pytest.mark.parametrize(
    ("device", "mode", "dtype"),
    [
        *(pytest.param("cuda", *each, marks=pytest.mark.gpu) for each in itertools.product(MODES, DTYPES)),
        pytest.param("cpu", "reduce-overhead", torch.bfloat16, marks=pytest.mark.inductor),
    ],
    ids=str,
)
def test_a_fault_is_named_and_skipped_and_the_rest_is_plain_inductor(device, mode, dtype):
    model, on_fault = Model().to(device), Recording("skip")
    batches = [batch(8, bad=turn == 4, device=device) for turn in range(8)]  # CUDA graphs replay from the third step
    *_, plain = train(copy.deepcopy(model), "inductor", mode, dtype, batches[:4] + batches[5:])
    counters.clear()
    states = list(train(model, fxnan.Guard(on_fault=on_fault), mode, dtype, batches))

    assert [(is_culprit(event), event.samples, event.replayed) for event in on_fault.events] == [(True, (1,), True)]
    assert_same(states[4], states[3])
    torch.testing.assert_close(states[-1], plain, rtol=1e-2, atol=1e-3)
    assert device == "cpu" or not counters["inductor"]["cudagraph_skips"]


@pytest.mark.gpu
def test_the_guards_are_triton_kernels_and_forward_does_not_wait():
    step, args = torch.compile(Model().cuda(), backend=fxnan.guarded), batch(device="cuda")
    _, sources = run_and_get_code(lambda: step(*args).backward())
    assert any("tl.uint8" in source for source in sources)
    assert not any("cpp_fused" in source or ".item()" in source for source in sources)
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = step(*args)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    loss.backward()


@pytest.mark.gpu
def test_an_uncompiled_loss_and_the_optimizer_are_checked_from_the_devices_thread():
    model = torch.nn.Embedding(3, 2).half().cuda()
    step, ids = torch.compile(model, backend=fxnan.guarded), torch.tensor([1], device="cuda")
    with pytest.raises(fxnan.NonFiniteError, match="born in uncompiled code"):
        (step(ids).sum() + torch.inf).backward()
    model.zero_grad()
    step(ids).sum().backward()
    with pytest.raises(fxnan.NonFiniteError, match=r"Adam.step\(\) wrote"):
        torch.optim.Adam(model.parameters()).step()
