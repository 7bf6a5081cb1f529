"""What fxnan leaves in PyTorch. It runs in a process of its own, since other tests keep guards alive."""

import gc
import importlib
import pkgutil
import subprocess
import sys
import warnings
from pathlib import Path

import torch
from torch.nn.modules import module
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks


def footprint():
    hooks = _global_optimizer_pre_hooks, _global_optimizer_post_hooks
    hooks += module._global_forward_pre_hooks, module._global_forward_hooks
    classes = torch._TorchCompileWrapper, torch.amp.GradScaler, torch.autocast, torch.Tensor
    classes += torch.nn.Module, torch.autograd.function._SingleLevelFunction, torch.utils.data.DataLoader
    classes += (torch.utils.data.dataloader._BaseDataLoaderIter,)
    functions = (
        torch._dynamo.eval_frame.OptimizeContext.__call__,
        torch.autograd._engine_run_backward,
        warnings.showwarning,
    )
    return (
        [dict(each) for each in (*hooks, *map(vars, classes))],
        functions,
        torch._C._len_torch_dispatch_stack(),
        torch._C._len_torch_function_stack(),
    )


def main():
    model, x = torch.nn.Linear(2, 1), torch.ones(2)
    optimizer, before = torch.optim.SGD(model.parameters()), footprint()

    def step(forward, scale):
        optimizer.zero_grad()
        (forward(x) / scale).backward()

    import fxnan

    for each in pkgutil.walk_packages(fxnan.__path__, "fxnan."):
        if not each.name.startswith("fxnan.integrations."):
            importlib.import_module(each.name)
    assert footprint() == before, "after the imports"

    fxnan.analyze(model, x, device="cuda")
    for block in (fxnan.watch, fxnan.run):
        with block():
            step(model, 1)
            optimizer.step()
            assert footprint() != before
        assert footprint() == before, "after a healthy block"

    with warnings.catch_warnings(action="ignore"), fxnan.watch(on_fault="skip"):
        step(model, 0)
    optimizer.step()
    assert model.weight.isfinite().all(), "the step outside the block is still skipped"
    step(model, 1)
    optimizer.step()
    assert footprint() == before and not model.weight._backward_hooks, "after a skipped step and a healthy one"

    step(torch.compile(model, backend=fxnan.Guard(compiler="aot_eager")), 1)
    assert footprint() != before
    torch.compiler.reset()
    for _ in range(3):
        gc.collect()
        optimizer.step()
    assert footprint()[0][:4] == before[0][:4], "after a guarded function is gone"


def test_nothing_is_left_behind():
    run = subprocess.run([sys.executable, __file__], capture_output=True, text=True, cwd=Path(__file__).parents[1])
    assert run.returncode == 0, run.stderr


if __name__ == "__main__":
    main()
