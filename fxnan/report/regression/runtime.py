"""The functions that are copied into each written test. They use nothing of fxnan's."""

import ast
import contextlib
import random
import symtable
import sys
import types
from pathlib import Path
from typing import Any

import torch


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


def run_definitions(path: Path, wanted: set[str], module: types.ModuleType) -> None:
    """Run only those statements of a script that the wanted names need, so that it does not start to train."""

    def read(table: symtable.SymbolTable) -> set[str]:
        own = {each.get_name() for each in table.get_symbols() if each.is_global() and each.is_referenced()}
        return own.union(*map(read, table.get_children()))

    kinds = ast.Import, ast.ImportFrom, ast.ClassDef, ast.FunctionDef, ast.Assign, ast.AnnAssign, ast.Try
    body = [node for node in ast.parse(path.read_bytes()).body if isinstance(node, kinds)]
    tables = {node: symtable.symtable(ast.unparse(node), str(path), "exec") for node in body}
    bound = {
        node: {s.get_name() for s in tables[node].get_symbols() if s.is_assigned() or s.is_imported()} for node in body
    }
    kept: set[ast.stmt] = {
        node for node in body if isinstance(node, ast.ImportFrom) and (not bound[node] or node.module == "__future__")
    }
    while new := {node for node in body if node not in kept and bound[node] & wanted}:
        kept |= new
        wanted = wanted.union(*(read(tables[node]) for node in new))
    module.__file__ = str(path)
    code = ast.Module([node for node in body if node in kept], [])
    exec(compile(code, str(path), "exec", dont_inherit=True), vars(module))
