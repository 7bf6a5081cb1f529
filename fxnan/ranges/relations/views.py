"""The ops that only rearrange elements, with their many ways of spelling the arguments brought to one."""

from fxnan.ranges.value import Value

COPIES = {"aten::alias", "aten::clone", "aten::detach", "aten::lift_fresh", "aten::lift_fresh_copy", "aten::expand"}
RESHAPES = {"aten::view", "aten::_unsafe_view", "aten::reshape", "aten::squeeze", "aten::unsqueeze", "prims::squeeze"}
PERMUTATIONS = {"aten::permute", "aten::transpose", "aten::t"}
SAME_VALUES = RESHAPES | PERMUTATIONS
SELECTIONS = {"aten::select", "aten::unbind"}
SLICES = {"aten::slice", "aten::split", "aten::split_with_sizes"}
SHUFFLES = {"aten::flip", "aten::roll", "aten::repeat", "aten::unfold"}
SHUFFLES |= {f"aten::{kind}_pad{rank}d" for kind in ("reflection", "replication") for rank in (1, 2, 3)}
JOINS = {"aten::cat", "aten::stack"}


def order_of(value: Value) -> list[int]:
    """The dimension of the source that each of the value's is."""
    rank = len(value.shape)
    if value.op == "aten::permute":
        return [dim % rank for dim in value.args[1]]
    order = list(range(rank))
    if rank:
        first, second = value.args[1:3] or (0, -1)
        order[first], order[second] = order[second], order[first]
    return order


def selection_of(value: Value) -> tuple[int, int]:
    """The dimension of the source that is gone, and the position in it."""
    dim = value.argument(1, "dim", 0) % len(value.args[0].shape)
    return dim, value.args[2] if value.op == "aten::select" else value.output


def slice_of(value: Value) -> tuple[int, int, int]:
    """The dimension, the start and the step."""
    shape = value.args[0].shape
    if value.op == "aten::slice":
        dim = value.argument(1, "dim", 0) % len(shape)
        start, _, step = slice(value.argument(2, "start"), None, value.argument(4, "step", 1)).indices(shape[dim])
        return dim, start, step
    sizes = value.args[1]
    start = sizes * value.output if isinstance(sizes, int) else sum(sizes[: value.output])
    return value.argument(2, "dim", 0) % len(shape), start, 1


def pieces_of(value: Value) -> tuple[int, list[Value]]:
    """The dimension of a `cat` or `stack`, and the pieces that have elements."""
    return value.argument(1, "dim", 0) % len(value.shape), [piece for piece in value.args[0] if piece.numel]
