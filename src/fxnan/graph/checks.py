"""Go on past PyTorch's own domain checks, so that a failing example still gives a whole graph."""

import math
import re
from collections.abc import Callable
from typing import Any

import torch

from fxnan._torch.ops import Op, effectful_op, qualified_name

TOO_LARGE = "without overflow"
"""Part of PyTorch's complaint about a number that does not fit the dtype."""
OVERWRITTEN = "modified by an inplace operation"
"""Part of autograd's complaint about a saved tensor."""
_REFUSAL = re.compile(
    r"between 0 and 1|^(torch\.)?linalg\.|probability tensor|^Expected (parameter|value argument)|0 <= p"
)
_HALF = torch.finfo(torch.float16)


def _unit(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.nan_to_num().clamp(0, 1)


# For each op that raises outside its domain: the same call with its operands moved inside.
_RETRIES: dict[str, Callable[..., Any]] = {
    "aten::binary_cross_entropy": lambda op, x, y, *rest, **named: op(_unit(x), _unit(y), *rest, **named),
    "aten::bernoulli": lambda op, p, *rest, **named: op(_unit(p), *rest, **named),
    "aten::multinomial": lambda op, p, *rest, **named: op(torch.ones_like(p), *rest, **named),
    "aten::poisson": lambda op, rate, *rest, **named: op(_unit(rate), *rest, **named),
    "aten::normal": lambda op, mean, std, *rest, **named: op(mean, _unit(torch.as_tensor(std)), *rest, **named),
    "aten::_linalg_check_errors": lambda op, *rest, **named: None,
}


def run_past_check(op: Op, args: Any, kwargs: Any) -> tuple[Any, str | None]:
    """The op's result, and PyTorch's complaint if a domain check had to be stepped over."""
    if (inner := effectful_op(op, args)) is not None:
        result, complaint = run_past_check(inner, args[2:], kwargs) if has_check(inner) else (None, None)
        return (args[0], result), complaint  # any other effect, such as printing, is not repeated
    name = qualified_name(op)
    try:
        result = op(*args, **kwargs)
    except RuntimeError as error:
        if "ZeroDivisionError" in str(error) and isinstance(args[1], torch.Tensor):
            return op(args[0], args[1].masked_fill(args[1] == 0, 1), **kwargs), "integer division by zero"
        if TOO_LARGE in str(error) and any(isinstance(arg, float) and abs(arg) > _HALF.max for arg in args):
            fitting = [min(max(arg, _HALF.min), _HALF.max) if isinstance(arg, float) else arg for arg in args]
            return op(*fitting, **kwargs), str(error)
        if name not in _RETRIES:
            raise
        try:
            return _RETRIES[name](op, *args, **kwargs), str(error)
        except (RuntimeError, TypeError):  # the values were not the trouble
            raise error from None
    if name == "aten::_is_all_true" and not result.is_meta and not result:  # torch.distributions validates with it
        return torch.ones_like(result), "an argument breaks the constraint of its distribution"
    return result, None


def bce_or_nan(x: torch.Tensor, y: torch.Tensor, *rest: Any, **named: Any) -> Any:
    """What Inductor gives where PyTorch's own kernel raises, so that the step can end and be skipped."""
    result, complaint = run_past_check(torch.ops.aten.binary_cross_entropy.default, (x, y, *rest), named)
    return result if complaint is None else result.fill_(math.nan)


def is_refusal(error: BaseException) -> bool:
    """Whether the error is that of one of PyTorch's domain checks."""
    return isinstance(error, RuntimeError | ValueError) and _REFUSAL.search(str(error)) is not None


def has_check(op: Any, args: Any = ()) -> bool:
    return qualified_name(effectful_op(op, args) or op) in _RETRIES
