"""What fxnan relies on in PyTorch's private parts. A failure here names the thing that a new release has changed."""

import ast
import importlib
import pkgutil
import sys
from pathlib import Path

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.checkpoint import checkpoint

import fxnan
from fxnan._torch import autograd, control, frames, modules, provenance
from fxnan._torch.boundary import compiled_functions

FILES = sorted(Path(fxnan.__file__).parent.glob("_torch/[a-z]*.py"))


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_every_name_that_it_takes_from_torch_exists(path):
    """Also those that only a function reads, which an import would not show."""
    importlib.import_module(f"fxnan._torch.{path.stem}")
    importlib.import_module("torch._dynamo")
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("torch"):
            assert all(pkgutil.resolve_name(f"{node.module}.{each.name}") is not None for each in node.names)
        elif isinstance(node, ast.Attribute) and (name := ast.unparse(node)).startswith("torch.") and "(" not in name:
            assert pkgutil.resolve_name(name) is not None


def test_control_flow_reaches_the_ops_that_are_taken_over():
    predicates = []
    with autograd.eager_only, control.control_flow_in_python(lambda predicate: predicates.append(predicate)):
        result = torch.cond(torch.tensor(True), torch.sin, torch.cos, (torch.zeros(1),))
    assert len(predicates) == 1 and result == 1


def test_a_hook_after_accumulation_shows_on_its_weight():
    weight = torch.ones(1, requires_grad=True)
    with weight.register_post_accumulate_grad_hook(lambda _: None):
        assert control.has_hook_after_accumulation(weight)
    assert not control.has_hook_after_accumulation(weight)


class Spy:
    """A backend that notes each call of its function."""

    def __call__(self, graph, inputs):
        self.names = provenance.input_names(graph, inputs)
        return graph.forward

    def _fxnan_boundary(self, compiled):
        return self.around

    def around(self, compiled, args, kwargs):
        self.call = modules.unwrapped(compiled), args, kwargs
        return compiled(*args, **kwargs)


def test_a_backend_stands_around_each_call_of_its_function():
    model, x, spy = torch.nn.BatchNorm1d(2), torch.rand(3, 2), Spy()
    compiled_functions.attach(spy)
    compiled = torch.compile(model, backend=spy)
    compiled(input=x)
    assert spy.call == (model, (), {"input": x})
    assert {("weight", "weight"), ("buffer", "running_mean")} <= set(spy.names)
    assert modules.uncompiled(compiled) is model and modules.is_compiled(compiled)


def test_the_engines_frame_has_the_roots_and_says_whether_gradients_accumulate():
    x, starts = torch.ones((), requires_grad=True), []
    (loss := x + 1).register_hook(lambda _: starts.append((frames.backward_start(0), autograd.graph_is_retained())))
    torch.autograd.grad(loss, x, retain_graph=True)
    loss.backward()
    assert [(start.roots, start.accumulates, kept) for start, kept in starts] == [
        ([loss], False, True),
        ([loss], True, False),
    ]


def test_the_frames_name_the_running_module_and_a_reentrant_checkpoint():
    class Inner(torch.nn.Module):
        def forward(self, x, scale):
            seen.append(frames.running_stack())
            return x * scale

    module, seen = Inner(), []
    result = checkpoint(lambda x: module(x, scale=2), torch.ones(2, requires_grad=True), use_reentrant=True)
    assert seen[0].modules == [module] and seen[0].checkpoint is result.grad_fn


def test_a_hook_finds_its_optimizer_and_the_last_may_remove_itself():
    def after(*_):
        assert autograd.can_remove_itself(last) and not autograd.can_remove_itself(first)
        last.remove()

    optimizer, seen = torch.optim.SGD([torch.ones(2, requires_grad=True)]), []
    with (
        register_optimizer_step_pre_hook(lambda *_: seen.append(frames.step_around(sys._getframe()).f_locals["self"])),
        register_optimizer_step_post_hook(lambda *_: None) as first,
        register_optimizer_step_post_hook(after) as last,
    ):
        optimizer.step()
    assert seen == [optimizer]
