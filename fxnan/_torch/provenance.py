"""What Dynamo and AOTAutograd leave on their graphs about where each node came from."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

Boxed = Callable[[list[Any]], Sequence[Any]]
"""A compiled graph. It empties the list of arguments that it is given."""
_FRAME = re.compile(r'^ *File "(.+)", line (\d+), in (.+)$', re.MULTILINE)
_PATH_PART = re.compile(r"\['([^']*)'\]|\[(\d+)\]|\.(\w+)")
_TABLES = ("_modules", "_parameters", "_buffers", "_orig_mod", "__dict__")
_ROOTS = ("self", "fn")  # Dynamo compiles one of torch's own modules through a function that calls it `fn`
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def _path(source: str) -> list[str]:
    """`L['self']._modules['h'][0]` as `['h', '0']`."""
    parts = ["".join(groups) for groups in _PATH_PART.findall(source)]
    parts = [part for part in parts if part not in _TABLES]
    return parts[1:] if parts and parts[0] in _ROOTS else parts


def input_names(module: fx.GraphModule, inputs: Sequence[Any]) -> list[tuple[Any, str]]:
    """The role and the name of each input of a Dynamo graph."""
    names = []
    for node, value in zip(module.graph.find_nodes(op="placeholder"), inputs, strict=False):
        source = getattr(getattr(node, "_dynamo_source", None), "name", "")
        source = source() if callable(source) else source
        is_weight = isinstance(value, torch.nn.Parameter) or "._parameters[" in source
        role = "weight" if is_weight else "buffer" if "._buffers[" in source else "input"
        names.append((role, ".".join(_path(source)) or node.name))
    return names


def ends_in_graph_break(module: fx.GraphModule) -> bool:
    return bool(getattr(getattr(module, "compile_subgraph_reason", None), "graph_break", False))


def stack_of(node: fx.Node) -> list[tuple[str, int, str]]:
    """File, line and function of each frame, outermost first. A backward node has those of its forward line."""
    return [(file, int(line), name) for file, line, name in _FRAME.findall(node.meta.get("stack_trace") or "")]


def module_of(node: fx.Node) -> str:
    stack = node.meta.get("fwd_nn_module_stack") or node.meta.get("nn_module_stack")
    path = _path(next(reversed(stack.values()))[0]) if stack else []
    return ".".join(path[2:] if path[:2] == ["args", "0"] else path)  # a decorator's `*args` begin with `self`


def called_function(node: fx.Node) -> str:
    """The name of the torch function or module that the user called."""
    stack = node.meta.get("source_fn_stack")
    return str(getattr(stack[-1][1], "__name__", stack[-1][1])) if stack else ""


def original_op(node: fx.Node) -> Any:
    """The op of which the node is a piece."""
    return node.meta.get("original_aten") or node.target


def is_backward(node: fx.Node) -> bool:
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")


def autograd_number(node: fx.Node) -> int | None:
    """Shared by a forward op and the nodes of its gradient."""
    return node.meta.get("seq_nr")


def example_of(node: fx.Node) -> Any:
    """The node's fake result."""
    return node.meta.get("val")


def size_hint(number: Any) -> Any:
    """The value that a symbolic number had in the example. Asking for it adds no guard, and so no recompile."""
    if not isinstance(number, _SYMBOLIC):
        return number
    hint = number.node.hint
    return 2 if hint is None else hint


def is_surely_positive(size: Any) -> bool:
    """Asking adds no guard."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(size > 0)


def _innermost(description: Any, *fields: str) -> Any:
    while inner := next((getattr(description, field) for field in fields if hasattr(description, field)), None):
        description = inner
    return description


def input_position(description: Any) -> int | None:
    """The input of the Dynamo graph that a placeholder, gradient or mutation belongs to."""
    root = _innermost(description, "base", "base_of", "grad_of", "mutated_input")
    return root.idx if type(root).__name__ == "PlainAOTInput" else None


def describe_placeholder(node: fx.Node) -> tuple[bool, int | None]:
    """Whether it is an incoming gradient; and the position of its output if so, or else of its input."""
    description = node.meta.get("desc")
    if str(node.target).startswith("tangents"):
        return True, getattr(_innermost(description, "base", "base_of", "output"), "idx", None)
    return False, input_position(description)


def describe_outputs(graph: fx.Graph) -> list[tuple[fx.Node, Any, int | None]]:
    """Each output that the user can see: its node, its role, and the position of its output or input."""
    output = graph.output_node()
    nodes: Any = output.args[0]
    found = []
    for node, description in zip(nodes, output.meta.get("desc") or [None] * len(nodes), strict=False):
        names = repr(description)
        if not isinstance(node, fx.Node) or "SavedForBackwards" in names:
            continue
        if "GradAOTOutput" in names or "InputMutationAOTOutput" in names:
            found.append((node, "gradient" if "GradAOTOutput" in names else "buffer", input_position(description)))
        else:
            found.append((node, "output", getattr(_innermost(description, "base", "base_of"), "idx", None)))
    return found


def append_outputs(module: fx.GraphModule, extra: Sequence[fx.Node]) -> int:
    """Gives the number of outputs before."""
    output = module.graph.output_node()
    nodes: Any = output.args[0]
    output.args = ((*nodes, *extra),)
    for key in ("desc", "output_stack_traces"):
        if key in output.meta:
            output.meta[key] = [*output.meta[key], *[None] * len(extra)]
    module.recompile()
    return len(nodes)


def call_before(place: fx.Node, like: torch.Tensor) -> Callable[..., fx.Node]:
    """A function `(op, *args)` that adds a node there, with the fake result that Inductor expects on it."""

    def call(op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        with place.graph.inserting_before(place):
            node = place.graph.call_function(op, args, kwargs)
        fakes: Any = fx.node.map_arg(args, example_of)
        with like.fake_mode:  # type: ignore[attr-defined]
            node.meta["val"] = op(*fakes, **kwargs)
        return node

    return call
