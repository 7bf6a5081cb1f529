"""What the dispatcher knows about an op: its name, what it writes, and how it decomposes."""

import contextlib
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch._ops import OpOverload, OpOverloadPacket
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

Op = OpOverload
tree_map, tree_map_only = _pytree.tree_map, _pytree.tree_map_only
has_modes: Callable[[], int] = torch._C._len_torch_dispatch_stack

# These write their running statistics in training, although their schemas say otherwise.
_BATCH_NORMS = {"aten::native_batch_norm", "aten::cudnn_batch_norm", "aten::miopen_batch_norm"}
_STATISTICS = {
    "aten::batch_norm_gather_stats": slice(3, 5),
    "aten::batch_norm_gather_stats_with_counts": slice(3, 5),
    "aten::batch_norm_update_stats": slice(1, 3),
}
_FAMILIAR = {"_to_copy": "to", "convert_element_type": "to", "_is_all_true": "validate_args"}
_FOREACH: dict[str, Callable[..., torch.Tensor]] = {
    "norm": torch.linalg.vector_norm,
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "zero": torch.zeros_like,
    "copy": torch.ops.aten.copy.default,
}


class DispatchMode(TorchDispatchMode):
    """A dispatch mode that does not import Dynamo."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


class _OutsideModes:
    """PyTorch's own context imports three modules each time, and a recording enters it several times for each op."""

    __slots__ = ("_modes",)

    def __enter__(self) -> None:
        self._modes = [torch._C._pop_torch_dispatch_stack(None) for _ in range(has_modes())]

    def __exit__(self, *_: object) -> None:
        for mode in reversed(self._modes):
            torch._C._push_on_torch_dispatch_stack(mode)


outside_modes = _OutsideModes


@cache
def qualified_name(target: Any) -> str:
    """`aten::add` for `aten.add`, `aten.add.Tensor` and `aten.add_.Tensor`."""
    if isinstance(target, OpOverload):
        target = target.overloadpacket
    if not isinstance(target, OpOverloadPacket):
        return str(getattr(target, "__name__", target))
    name = str(target._qualified_op_name)
    return name if name.endswith("__") else name.removesuffix("_")


def find_op(op: Any) -> Any:
    """The op that a user means by a `custom_op`, a member of `torch.ops` or a name; or None."""
    if isinstance(op, str):
        namespace, _, name = op.replace("::", ".").partition(".")
        op = getattr(getattr(torch.ops, namespace, None), name, None) if namespace and name else None
    op = getattr(op, "_opoverload", op)
    return op if isinstance(op, OpOverload | OpOverloadPacket) else None


@cache
def op_named(name: str) -> OpOverload:
    """The op of which this is the `str`."""
    op: OpOverload = operator.attrgetter(name)(torch.ops)
    return op


def short_name(target: Any) -> str:
    """The op as users call it: `softmax` for `aten._softmax.default`, `batch_norm` for its many kernels."""
    namespace, _, name = qualified_name(target).rpartition("::")
    if namespace not in ("aten", "prims", ""):
        return f"{namespace}::{name}"
    if "batch_norm" in name:
        return "batch_norm"
    bare = name.strip("_").removeprefix("native_").removeprefix("foreach_")
    return _FAMILIAR.get(name) or bare.removesuffix("_forward").removesuffix("_ex")


def parameter_names(op: Any) -> list[str]:
    return [each.name for each in op._schema.arguments] if isinstance(op, OpOverload) else []


def effectful_op(target: Any, args: Sequence[Any]) -> Any:
    """The op inside AOTAutograd's `with_effects(token, op, *args)`, which gives `(token, result)`; or None."""
    return args[1] if getattr(target, "__name__", "") == "with_effects" else None


def is_random(target: Any) -> bool:
    return isinstance(target, OpOverload) and torch.Tag.nondeterministic_seeded in target.tags


def sized_by(op: OpOverload, args: Sequence[Any]) -> list[torch.Tensor]:
    """The operands whose values decide the shape of the result, such as the mask in `x[mask]`."""
    name = qualified_name(op)
    if name == "aten::index":
        return [index for index in args[1] if index is not None and index.dtype in (torch.bool, torch.uint8)]
    if torch.Tag.dynamic_output_shape not in op.tags or name == "aten::_ctc_loss":  # that sizes only its workspace
        return []
    return [args[1 if name == "aten::masked_select" else 0]]


def meta_masks_keep_everything() -> Any:
    """A context in which `x[mask]` has a shape on the meta device."""
    from torch.fx.experimental import _config

    return _config.patch(meta_nonzero_assume_all_nonzero=True)  # type: ignore[attr-defined]


def is_collective(target: Any) -> bool:
    return isinstance(target, OpOverload) and "c10d" in target.namespace


class NoCollectives(DispatchMode):
    """A collective raises under this mode, where it would wait for ever for ranks that run other code."""

    supports_higher_order_operators = True
    has_refused = False

    def __torch_dispatch__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_collective(op):
            self.has_refused = True
            raise RuntimeError("the other ranks are not running this step again")
        return op(*args, **(kwargs or {}))


@cache
def _written_parameters(op: OpOverload) -> tuple[tuple[int, str], ...]:
    if torch.Tag.inplace_view in op.tags:  # changes the shape, not the data
        return ()
    parameters = enumerate(op._schema.arguments)
    return tuple((i, p.name) for i, p in parameters if p.alias_info is not None and p.alias_info.is_write)


def written_tensors(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
    """The tensors whose data this call overwrites."""
    if not may_write(op):
        return []
    if qualified_name(op) in _BATCH_NORMS:
        found = list(args[3:5]) if args[5] else []
    elif qualified_name(op) in _STATISTICS:
        found = list(args[_STATISTICS[qualified_name(op)]])
    else:
        found = [args[i] if i < len(args) else kwargs.get(name) for i, name in _written_parameters(op)]
    flat = [item for each in found for item in (each if isinstance(each, list | tuple) else [each])]
    return [tensor for tensor in flat if isinstance(tensor, torch.Tensor)]


@cache
def may_write(op: Any) -> bool:
    """False if `written_tensors` gives nothing, whatever the arguments."""
    is_silent = qualified_name(op) in _BATCH_NORMS or qualified_name(op) in _STATISTICS
    return isinstance(op, OpOverload) and (is_silent or bool(_written_parameters(op)))


def kernel_of(op: Any) -> Callable[..., Any]:
    """The op without the Python frame of its `__call__`."""
    return op._op if type(op) is OpOverload else op


def is_wrapper(kind: type[torch.Tensor]) -> bool:
    """Whether it is a subclass that runs ops in its own way."""
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


@cache
def is_view(op: Any) -> bool:
    """Whether the results show an operand's memory, and nothing is computed."""
    if not isinstance(op, OpOverload):
        return False
    return op.is_view or torch.Tag.inplace_view in op.tags or qualified_name(op) == "aten::_unsafe_view"


def changes_in_place(op: Any) -> bool:
    """Whether the op changes the data or the shape of an argument."""
    return isinstance(op, OpOverload) and op._schema.is_mutable


@cache
def is_composite(op: OpOverload) -> bool:
    """Whether PyTorch itself runs the op as a sequence of other ops."""
    implicit = torch._C.DispatchKey.CompositeImplicitAutograd
    return bool(torch._C._dispatch_has_kernel(op.name()) and op.has_kernel_for_dispatch_key(implicit))


def run_composite(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Run the C++ body of a composite op, so that an active mode sees its parts."""
    return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


@cache
def decomposition(op: OpOverload) -> Callable[..., Any] | None:
    """PyTorch's definition of the op, or of its out-of-place twin, in terms of simpler ops."""
    from torch._decomp import decomposition_table

    if is_random(op):  # running it beside the real kernel would draw twice
        return None
    if qualified_name(op).startswith("aten::_foreach_"):
        return partial(_one_by_one, qualified_name(op).removeprefix("aten::_foreach_"))
    if changes_in_place(op):
        namespace, _, name = qualified_name(op).partition("::")
        twin = getattr(getattr(getattr(torch.ops, namespace), name, None), op._overloadname, None)
        if twin is None or changes_in_place(twin):
            return None
        op = twin
    return decomposition_table.get(op)


def _one_by_one(name: str, *args: Any, **kwargs: Any) -> list[torch.Tensor]:
    """A `_foreach_` op as a plain op on each tensor of its lists."""
    if name in ("addcmul", "addcdiv") and len(args) == 4:
        scale, args = args[3], args[:3]
        kwargs = {"value": scale.tolist() if isinstance(scale, torch.Tensor) else scale}
    function = _FOREACH.get(name) or getattr(torch, name)
    count = next(len(arg) for arg in args if isinstance(arg, list | tuple))

    def item(arg: Any, i: int) -> Any:
        return arg[i] if isinstance(arg, list | tuple) else arg

    return [function(*(item(a, i) for a in args), **{k: item(a, i) for k, a in kwargs.items()}) for i in range(count)]


@contextlib.contextmanager
def before_kernels(targets: Sequence[Op], replacement: Callable[..., Any]) -> Iterator[None]:
    """Stand below autograd and above each device's kernel, for these ops alone and in every thread.

    The replacement gets the op, a function that runs its kernel, the arguments and the keywords.
    """
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

    def kernel(op: Op, keys: Any, *args: Any, **kwargs: Any) -> Any:
        return replacement(op, partial(op.redispatch, keys & below), args, kwargs)

    with torch.library._scoped_library("aten", "IMPL") as library:
        for op in targets:
            if not torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "BackendSelect"):
                library.impl(op, partial(kernel, op), "BackendSelect", with_keyset=True)
        yield
