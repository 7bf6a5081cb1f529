"""Inputs on which a model made Inf or NaN, as fxnan found them. Each test fails until its fault is mended."""

import base64
import contextlib
import importlib
import io
import random
import sys
import zlib
from pathlib import Path
from typing import Any

import pytest
import torch

HERE = Path(__file__).parent


def test_1_no_zero_denominator_in_div(case):
    # shop.py:13: row 0 of `keep` is all False, with the weights as they are: div(0, 0) gave NaN at [0]
    assert spoiled_by_a_step(case, case["witnesses"][0]) == []


@pytest.fixture
def case(monkeypatch):
    monkeypatch.syspath_prepend(HERE)
    case = torch.load(io.BytesIO(zlib.decompress(base64.b64decode(DATA))), weights_only=True)
    seed_all(0)
    model = importlib.import_module('shop').Pooled()
    model.load_state_dict(case["weights"], strict=False)
    for name, module in model.named_modules():
        module.training = case["modes"].get(name, module.training)
    case["model"] = model
    return case


def seed_all(seed: int) -> None:
    torch.manual_seed(seed)
    random.seed(seed)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(seed)


def tensors_of(value: Any, name: str) -> dict[str, torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return {name: value} if value.is_floating_point() or value.is_complex() else {}
    if isinstance(value, list | tuple):
        value = dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    elif not hasattr(value, "items"):
        is_record = hasattr(value, "__dataclass_fields__") or isinstance(value, torch.distributions.Distribution)
        value = vars(value) if is_record else {}
    return {path: tensor for key, item in value.items() for path, tensor in tensors_of(item, f"{name}.{key}").items()}


def spoiled_by_a_step(case: dict[str, Any], witness: dict[str, Any]) -> list[str]:
    """Train one step on the witness, and name what then holds Inf or NaN."""
    model, loss_fn, target = case["model"], case["loss_fn"], witness["target"]
    module = getattr(model, "__self__", model)
    module = module if isinstance(module, torch.nn.Module) else torch.nn.Module()
    module.load_state_dict(witness["state"], strict=False)
    masks = {name for name, buffer in module.named_buffers() if not buffer.isfinite().all()}
    seed_all(witness["seed"])
    with contextlib.ExitStack() as contexts:
        for device, dtype in case["autocast"].items():
            contexts.enter_context(torch.autocast(device, dtype))
        output = model(*witness["args"], **witness["kwargs"])
        if loss_fn is not None:
            output = loss_fn(output) if target is None else loss_fn(output, target)

    outputs = tensors_of(output, "output")
    losses = {name: t for name, t in outputs.items() if name in ("output", "output.loss") and t.numel() == 1}
    if roots := [tensor for tensor in (losses or outputs).values() if tensor.requires_grad]:
        noise = (torch.randn(t.shape, generator=torch.Generator().manual_seed(0)).to(t) / t.numel() for t in roots)
        torch.autograd.backward(roots, list(map(torch.ones_like, roots) if losses else noise))
    if case["optimizer"] is not None:
        case["optimizer"].step()

    leaves = dict(module.named_parameters()) | tensors_of([witness["args"], witness["kwargs"], target], "input")
    checked = {name: t.masked_fill(t.isneginf(), 0) if name in case["masked"] else t for name, t in outputs.items()}
    checked |= {name: t for name, t in (*module.named_parameters(), *module.named_buffers()) if name not in masks}
    checked |= {f"the gradient of {name}": t.grad.to_dense() for name, t in leaves.items() if t.grad is not None}
    return [name for name, tensor in checked.items() if not tensor.isfinite().all()]


DATA = """
eJylVX9sE1Ucf223rnQ/2o3hYOgEnK5M7Npuazfc7i2Na2Iudj/IWIMul6N9rJfeent3r5sS66/JGIEsQRMjxCxZjGKU+J/gH+wqxmAUNWLC/sG4+CNG
/iAjJKIJf+i766jXmxuCL7l7ucv38+N93/d9Xz9rKwHA4QCrhhvUAF6OJ4UJ1JLgCe8dT4mRcBXYVzResmYx8MTKKGASCaNJomBLFltjpfTHmJRACrZl
cYknpjHi0pkYFQNJxCewfSYT20A/pHEijAkHkYzLojqNKCkKdyCNHdGY5orPECnOKwRvyGJnzK7R8koKJXD5CK7QGSYFkkaKQqUqR3BVFrs8ugovjyrY
HScSXYOXyxBBVJycjPZnBDHBEZRWJJmbCDhxtSdvX6GR/CjCNXmIMyJKPNmT/+nEG2MWGuPDtTEbnePjGbyJ7SL4vgEWsDa2lC05jOvYWraEtRzGm4/E
45IoojgRpLTi7JMTSEaJJ4Q4ceItOwdxPcFbB/H9SaqcvK0WliSxIPaALubHDclNrIvgB1dEpvE2qmSZxtuPJDWeHQQ/NIgbp/HDel5Sk/qSH8niJv2b
0E9EsCeqb4ZCeILwzixu1rOjIJrCR1mQ4TPefrbMMXn0F/Uzqqo9/WvWRB0IFWrCe0CSx3jCTSBZoeuMhFtNpfGfhl8TP7v8/ZS2Yu1ZW7zeKL6yWxwv
CqPpMZQm96gfbNMMwEl81UolrOsaqAawYGD/cwRJ2sZGwo/fi+7tIQqEiEjzcKj75y3attnX9VAFmKJT2eKLhHf/DwNTTX449tW8ep4r+ySz94z63pUl
Zs+xW0w5GFD/6Pto4fXUHJy9MQufD2bVUycO5W4GTueqK5+EJ5pfgBcu9apPV36e+/LCh2q05Rocen+Z4V7crl754mM4H5phepVmBlRehG/1yLD11nDO
dywNQ03z8OQA6Nm99Znumx0NcDH0a/efzkbYtfQjEy4fUd+uY3KvVLnhT9deZS7vCKhDwxt7zpacy81tvpjrsp2EcCoFO1tm4Zv178Bv2hZyR59q7Pm0
64ba9/UHzG/N5yE4V5FbPP27Gl78S/32tZnc8JlZuKvCrf7QG4XuhVOMlunLy/v2Xqe5vH6HTNcWZ9ofCbtXZVoPtRSGRr/t5asJF/3rWpfeBdoK9IUj
5LvrnWx1apKX5kaH7ly/DSDwzwHSl6QgWaAn6CCvdSpOSETC3rt04GsP+v2+jvZAa9DfGQz52gOdbb5AW6C9w9ca6gj5Q/QVCnYGNJdL/nfrPdSHR3dp
0cwWfBr7j3uVc/M9ZEYbG0hdEbLWCtbqWGYSYxOoLyI5biRZ1XnMPMaDXF3EU2MDqxuIGW6szqoi+Bs2YDr7Zqyx9IqxoNSE9ZuxxhpyFUE5A3aN3Bm3
tqEI/J0B/O9F18/a7btWohtsjxWQDtNcbs3Pz9rzM8Vp9zaYWgnI3x6l9jzGocfnY/8GwPA35A==
"""
