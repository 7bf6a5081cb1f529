import math

import pytest
import torch
from torch import nn

import fxnan

X = torch.full((2, 3), 0.5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"example_input": torch.ones(2, 4)}, r"Linear cannot run on the example \(`input`: float32\[2, 4\]\).*shapes"),
        ({"example_input": X.double()}, "float64.*same dtype"),
        ({"example_input": (X, X)}, r"does not fit Linear\(input\): too many positional"),
        ({"example_input": {"x": X}}, "a dict is passed as keyword arguments"),
        ({"example_input": X.numpy()}, "must be a tensor, a tuple .* not ndarray"),
        ({"example_input": None}, "not NoneType"),
        ({"example_input": X * math.nan}, "`input` is already NaN in 6 of 6"),
        ({"loss_fn": nn.MSELoss(), "target": X * math.nan}, "`target` is already NaN"),
        ({"ranges": {"Inptu": (0, 1)}}, "'Inptu'.*did you mean 'input'"),
        ({"ranges": {0: (0, 1)}}, "The names are: input"),
        ({"ranges": {"input": (1, 0)}}, "low > high"),
        ({"ranges": {"input": (0.6, 1)}}, r"is in \[0.5, 0.5\], outside its declared range \[0.6, 1\]"),
        ({"ranges": {"input": (0, math.nan)}}, "two numbers"),
        ({"ranges": {"input": "01"}}, "two numbers"),
        ({"ranges": (0, 1)}, "must be a dict"),
        ({"target": X}, "without a loss_fn"),
        ({"loss_fn": nn.MSELoss, "target": X}, r"pass an instance, MSELoss\(\)"),
        ({"loss_fn": "mse"}, "must be callable"),
        ({"confirm": "yes"}, "True, False or None"),
        ({"model": nn.Linear}, "pass an instance"),
        ({"model": {"weight": X}}, "not dict"),
        ({"model": nn.LazyLinear(2)}, "not initialised"),
        ({"model": lambda x: None}, "returned no tensor"),
    ],
)
def test_the_error_names_the_cause(arguments, message):
    with pytest.raises(fxnan.InputError, match=message):
        fxnan.analyze(**{"model": nn.Linear(3, 3), "example_input": X} | arguments)


def test_a_bound_is_compared_as_the_dtype_holds_it():
    assert fxnan.analyze(torch.log, torch.tensor([0.1, 0.3]), ranges={"args.0": (0.1, 0.3)}).ok


def test_an_open_range():
    assert fxnan.analyze(lambda x: (x + 1).log(), X, ranges={"x": (0, math.inf)}).ok


def test_a_guard_rejects_what_it_cannot_use():
    with pytest.raises(fxnan.InputError, match="'inductor' or 'aot_eager', not 'tvm'"):
        fxnan.Guard(compiler="tvm")
    with pytest.raises(fxnan.InputError, match=r"torch\.compile\(model, backend=fxnan\.guarded\)"):
        fxnan.guarded(nn.Linear(3, 3))
