"""Run Triton kernels on host memory, under Triton's interpreter. Import this in a process under `interpreted`.

The interpreter is completed where Inductor's kernels need it, and made strict where a GPU would let a fault pass:
a kernel may touch only the tensors that it was given, and what a masked load leaves undefined is NaN.
"""

import contextlib
import ctypes
import dataclasses
import functools
from unittest.mock import patch

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, ReduceOps, TensorHandle

assert isinstance(tl.sum, interpreter.InterpretedFunction), "start Python through tests/rigs/interpreted"

_LIBDEVICE = {
    **{name: getattr(torch, name) for name in "exp exp2 expm1 log log2 log10 log1p sqrt rsqrt pow erf erfc".split()},
    **{name: getattr(torch, name) for name in "sin cos tan asin acos atan atan2 sinh cosh tanh lgamma".split()},
    **{name: getattr(torch, name) for name in "floor ceil trunc fmod isinf isnan signbit".split()},
    "nearbyint": torch.round,
}
_builder = interpreter.interpreter_builder


class Memory:
    """Holds the addresses that one launch may touch, and notes whether a mask kept it from any."""

    def __init__(self, tensors):
        self._spans = [(tensor.data_ptr(), tensor.data_ptr() + _extent(tensor)) for tensor in tensors]
        self.has_masked = False

    def check(self, pointers, mask):
        addresses, is_used = np.broadcast_arrays(pointers.data, mask.data.astype(bool))
        self.has_masked |= not is_used.all()
        used = addresses[is_used]
        if not np.any([(start <= used) & (used < end) for start, end in self._spans], axis=0).all():
            raise IndexError("the kernel touches memory outside its tensors")

    def load(self, pointers, mask, other, *settings):
        self.check(pointers, mask)
        if other is None:
            dtype = pointers.get_element_ty()
            ones = np.full((*pointers.data.shape, dtype.primitive_bitwidth // 8), 255, np.uint8)
            other = TensorHandle(ones.view(interpreter._get_np_dtype(dtype))[..., 0], dtype)
        return InterpreterBuilder.create_masked_load(_builder, pointers, mask, other, *settings)

    def store(self, pointers, value, mask, *settings):
        self.check(pointers, mask)
        return InterpreterBuilder.create_masked_store(_builder, pointers, value, mask, *settings)


def _extent(tensor):
    steps = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (steps + 1) * tensor.itemsize if tensor.numel() else 0


def launch(kernel, grid, args, constants):
    """Run a kernel on tensors of any device that lies in host memory. Say whether a mask left out any element."""
    args = [_on_cpu(arg) if isinstance(arg, torch.Tensor) else arg for arg in args]
    memory = Memory([arg for arg in args if isinstance(arg, torch.Tensor)])
    checked = patch.multiple(_builder, create_masked_load=memory.load, create_masked_store=memory.store)
    with checked, _patched_once(), np.errstate(all="ignore"):
        kernel[grid](*args, **constants)
    return memory.has_masked


def _on_cpu(tensor):
    """Give a CPU tensor on the same memory, so that no device counts a copy."""
    if tensor.is_cpu or not tensor.numel():
        return tensor.cpu()
    data = (ctypes.c_byte * _extent(tensor)).from_address(tensor.data_ptr())
    return torch.frombuffer(data, dtype=tensor.dtype).as_strided(tensor.shape, tensor.stride())


@contextlib.contextmanager
def _patched_once():
    """The interpreter patches the language anew at each call of a helper, which takes most of its time."""
    patch_language, seen = interpreter._patch_lang, set()

    def once(function):
        if function.__module__ in seen:
            return None
        seen.add(function.__module__)
        scope = patch_language(function)
        tl.tensor.__index__ = lambda tensor: tensor.handle.data.item()  # Triton 3.6's own fails with NumPy 2.4
        return scope

    with patch.object(interpreter, "_patch_lang", once):
        yield


def _cast(source, dtype):
    """The interpreter holds bfloat16 as its bits, cuts it off in place of rounding, and casts it only to float32."""
    if source.dtype.scalar == tl.bfloat16:
        wide = torch.from_numpy(source.data.astype(np.uint16).view(np.int16)).view(torch.bfloat16).float()
        source = TensorHandle(wide.numpy(), tl.float32)
    if dtype.scalar != tl.bfloat16:
        return InterpreterBuilder.cast_impl(_builder, source, dtype)
    narrow = torch.from_numpy(source.data.astype(np.float32)).bfloat16()
    return TensorHandle(narrow.view(torch.int16).numpy().view(np.uint16), tl.bfloat16)


def _tensor(data, dtype):
    return tl.tensor(TensorHandle(data, dtype), tl.block_type(dtype, list(data.shape)))


def _reduce_as_tree(reduction, operands):
    """Combine the halves of a block until one element is left. The interpreter would take each element in turn."""
    flat, axis = reduction.unravel(operands, reduction.axis)
    dtypes, blocks = [operand.dtype for operand in flat], [operand.handle.data for operand in flat]
    while blocks[0].shape[axis] > 1:
        left, right = zip(*(np.split(block, 2, axis) for block in blocks), strict=True)
        combined = reduction.combine_fn.fn(*map(_tensor, left, dtypes), *map(_tensor, right, dtypes))
        blocks = [part.handle.data for part in (combined if isinstance(combined, tuple) else [combined])]
    if not reduction.keep_dims:
        blocks = [block.squeeze(axis) for block in blocks]
    elif reduction.axis is None:
        blocks = [block.reshape([1] * len(operands[0].shape)) for block in blocks]
    return list(map(reduction.to_tensor, blocks, dtypes))


def _elementwise(function, *operands):
    """Stand in for a function of CUDA's libdevice, which the interpreter cannot call."""
    tensors = [interpreter.interpreter_semantic.to_tensor(operand) for operand in operands]
    result = function(*(torch.from_numpy(tensor.handle.data.copy()) for tensor in tensors)).numpy()
    dtype = tl.int1 if result.dtype == bool else tensors[0].dtype
    is_block = any(tensor.type.is_block() for tensor in tensors)
    return _tensor(result, dtype) if is_block else tl.tensor(TensorHandle(result, dtype), dtype)


_builder.options = dataclasses.replace(_builder.options, sanitize_overflow=False)  # as Inductor compiles
_builder.cast_impl = _cast
ReduceOps.generic_reduce = _reduce_as_tree
for _name, _function in _LIBDEVICE.items():
    setattr(libdevice, _name, functools.partial(_elementwise, _function))
