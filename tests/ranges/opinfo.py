"""PyTorch's own samples for each op, as they are and with edge values in place of their data."""

import math
import random
import warnings

import torch
from torch.utils import _pytree as pytree

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    from torch.testing._internal.common_methods_invocations import op_db

# Sparse layouts, CUDA's JIT, and results that are uninitialised memory.
_LEFT_OUT = ("sparse", "jiterator", "empty", "resize")
OPS = {op.formatted_name: op for op in op_db if not any(word in op.name for word in _LEFT_OUT)}
# LAPACK may abort or loop on Inf and NaN, and a grid of them indexes out of bounds.
_FINITE_ONLY = ("linalg", "svd", "lowrank", "pinverse", "grid_sampl", "geqrf", "matrix_exp", "norm_nuc", "hist", "pool")


def calls(op, dtype, most):
    """For up to `most` samples, spread over all: a function of the sample's tensors, and those tensors."""
    needs_grad = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu") and dtype.is_floating_point
    needs_grad |= dtype.is_complex and op.supports_autograd
    random.seed(0), torch.default_generator.manual_seed(0)
    samples = list(op.sample_inputs_func(op, "cpu", dtype, needs_grad))  # `sample_inputs` reads the whole stack
    samples = [each for each in samples if _is_small(each)] or samples[:1]
    for sample in samples[:: -max(math.ceil(len(samples) / most), 1)]:
        leaves, structure = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
        places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

        def function(*args, leaves=leaves, structure=structure, places=places):
            filled = [dict(zip(places, args, strict=True)).get(i, leaf) for i, leaf in enumerate(leaves)]
            first, rest, named = pytree.tree_unflatten(filled, structure)
            return op.op(first, *rest, **named)

        yield function, tuple(leaves[i] for i in places)


def _is_small(sample):
    tensors = (each for each in pytree.tree_leaves((sample.input, sample.args, sample.kwargs)) if torch.is_tensor(each))
    return all(each.layout == torch.strided and each.numel() <= 10_000 for each in tensors)


def edge_sets(op, dtype):
    """Values on the edges of domains and of the dtype."""
    limits = torch.finfo(dtype)
    finite = [
        (0.0, -0.0, 1.0, -1.0),
        (0.0,),
        (0.5, 1 - limits.eps / 2, 1.0, limits.smallest_normal),
        (limits.smallest_normal, limits.smallest_normal**0.55, limits.smallest_normal * limits.eps),
        (-120.0, 90.0, 3.0),
    ]
    special = [(-math.inf, 0.0, 2.0), (math.inf, -1.0, 0.5), (math.nan, 0.25, -2.0)]
    return finite if any(word in op.formatted_name for word in _FINITE_ONLY) else finite + special


def on_edges(args, values, generator):
    """The arguments with their floats drawn from `values`. Integers are often indices, so they stay."""

    def drawn(tensor):
        picks = torch.randint(len(values), tensor.shape, generator=generator)
        return torch.tensor(values, dtype=torch.float64)[picks].to(tensor.dtype).requires_grad_(tensor.requires_grad)

    return tuple(drawn(arg) if arg.is_floating_point() else arg for arg in args)
