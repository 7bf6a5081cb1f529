"""The autograd engine's inner state, and the identity and versions of tensors."""

import contextlib
import sys
import threading
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, TypeVar, cast

import torch
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.hooks import RemovableHandle

eval_frame: Any = torch._C._dynamo.eval_frame
Storage = StorageWeakRef
_ACCUMULATE: Any = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]
Hook = TypeVar("Hook", bound=Callable[..., Any])

# A guarded step calls these, so they are PyTorch's own functions, with no Python frame in between.
next_sequence_number: Callable[[], int] = torch._C._autograd._get_sequence_nr
"""The number that this thread's next autograd node will get."""
running_node: Callable[[], Node | None] = torch._C._current_autograd_node
"""The autograd node whose backward is running, if any."""
running_backward: Callable[[], int] = torch._C._current_graph_task_id
"""A number that names the current call of `backward()`, or -1 outside any."""
graph_is_retained: Callable[[], bool] = torch._C._autograd._get_current_graph_task_keep_graph
after_backward: Callable[[Callable[[], None]], None] = cast(
    Any, torch.autograd.Variable._execution_engine
).queue_callback
"""Run a callback at the end of the current `backward()`. To come after DDP's and FSDP's, call it from a callback."""


is_transformed: Callable[[torch.Tensor], bool] = torch._C._functorch.is_functorch_wrapped_tensor
"""Tell whether it is one of the tensors inside `torch.func`, which have no memory of their own."""


def storage_of(tensor: torch.Tensor) -> Storage:
    """A key for the tensor's memory that keeps no data alive and is never reused."""
    if tensor.layout == torch.sparse_coo:
        tensor = tensor._values()
    elif tensor.layout != torch.strided:
        tensor = tensor.values()
    return StorageWeakRef(tensor.untyped_storage())


def has_no_memory(tensor: torch.Tensor) -> bool:
    """Autograd's stand-in for a tensor of zeros. Reading it inside a dispatch mode crashes the process."""
    return bool(tensor._is_zerotensor())


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that this one is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def versions_of(optimizer: torch.optim.Optimizer) -> dict[int, int]:
    """Give the version of each of the optimizer's weights, by id."""
    return {id(weight): weight._version for group in optimizer.param_groups for weight in group["params"]}


def set_version(tensor: torch.Tensor, version: int) -> None:
    if version_of(tensor) != version:
        torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))


def has_tensor_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks)


def leaves_fed_by(node: Node) -> Iterator[torch.Tensor]:
    """Those that get a result of the node's as their gradient, at most transposed and cast."""
    for after, _ in node.next_functions:
        if after is not None and after.name() in ("TBackward0", "ToCopyBackward0"):
            yield from leaves_fed_by(after)
        elif (leaf := getattr(after, "variable", None)) is not None:
            yield leaf


def sequence_number(node: Node) -> int:
    return int(node._sequence_nr())


def untraced(function: Hook) -> Hook:
    """For a hook, which Dynamo would trace if it ran inside a compiled function.

    Unlike `torch.compiler.disable`, this costs nothing at a call, and does not import Dynamo.
    """
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return function


def passed_through(function: Hook) -> Hook:
    """For a wrapper: Dynamo compiles no frame of its own for it, but does compile what it calls."""
    actions = eval_frame._FrameAction
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(actions.SKIP, actions.DEFAULT))
    return function


def leaves_behind(tensors: Iterable[torch.Tensor], seen: set[Any] | None = None) -> list[torch.Tensor]:
    """Give the tensors to whose `.grad` a `backward()` from these adds, and put its nodes into `seen`.

    A healthy step calls this, so it is kept tight.
    """
    pending: list[Any] = [tensor.grad_fn for tensor in tensors if tensor.grad_fn is not None]
    seen, leaves = set() if seen is None else seen, []
    seen.update((None, *pending))
    for node in pending:
        for following, _ in node.next_functions:
            if following not in seen:
                seen.add(following)
                leaves.append(following.variable) if type(following) is _ACCUMULATE else pending.append(following)
    return leaves


def saved_tensors(node: Node) -> list[torch.Tensor]:
    """Until `backward()` frees them. Those that a hook has packed away are left out."""
    found: list[Any] = []
    for name in dir(node):
        if name.startswith("_raw_saved_"):
            with contextlib.suppress(RuntimeError):
                saved = getattr(node, name)
                found += (each.data for each in (saved if isinstance(saved, tuple) else [saved]) if each is not None)
    return [each for each in found if isinstance(each, torch.Tensor)]


def forward_of(node: Node) -> Any:
    """The `forward` of the `Function` that made the node, or None."""
    return getattr(getattr(node, "_forward_cls", None), "forward", None)


def is_foreign(node: Node) -> bool:
    """Whether it belongs to a custom op or `Function`, and so to code outside PyTorch."""
    return isinstance(node, BackwardCFunction) or "CppNode" in node.name() or "NotImplemented" in node.name()


def walk_graph(tensors: Iterable[torch.Tensor], *, since: int = 0, stop_at: Container[object] = ()) -> Iterator[Node]:
    """Give the autograd nodes behind `tensors` whose numbers are at least `since`, and not among `stop_at`."""
    pending = [tensor.grad_fn for tensor in tensors]
    seen = set()
    while pending:
        node = pending.pop()
        if (
            node is not None
            and node not in seen
            and since <= (number := sequence_number(node))
            and number not in stop_at
        ):
            seen.add(node)
            yield node
            pending.extend(following for following, _ in node.next_functions)


class _EagerOnly:
    """Dynamo's stance is global, so the first thread to enter sets it, and the last to leave puts it back."""

    def __init__(self) -> None:
        self._lock, self._depth, self._stance = threading.Lock(), 0, contextlib.ExitStack()
        self._is_set = False

    def __enter__(self) -> None:
        with self._lock:
            if not self._is_set and "torch._dynamo" in sys.modules:
                self._stance.enter_context(torch.compiler.set_stance("force_eager"))
                self._is_set = True
            self._depth += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._depth -= 1
            if not self._depth:
                self._is_set = False
                self._stance.close()


eager_only = _EagerOnly()
"""A context that runs compiled callables as plain Python, without importing Dynamo to say so."""


def on_this_thread() -> contextlib.AbstractContextManager[Any]:
    """A context in which backward runs in the thread that calls it, on an accelerator too.

    Each thread numbers its autograd nodes from 0, so only then does a number name one node.
    """
    context: contextlib.AbstractContextManager[Any] = torch.autograd.set_multithreading_enabled(False)
    return context


def without_autocast() -> contextlib.AbstractContextManager[Any]:
    """Turn autocast off for every device."""
    guard: contextlib.AbstractContextManager[Any] = torch._C._DisableAutocast()
    return guard


def compiled_node(outputs: Sequence[Any], inputs: Sequence[Any], *, since: int) -> Node | None:
    """The autograd node that a compiled graph has just made. It may be behind a view, or an input that was written."""
    if (latest := next_sequence_number() - 1) < since:
        return None
    node = getattr(outputs[0], "grad_fn", None) if latest == since and outputs else None
    if isinstance(node, BackwardCFunction) and sequence_number(cast(Node, node)) == since:
        return cast(Node, node)
    for values in (outputs, inputs):
        for node in walk_graph((each for each in values if isinstance(each, torch.Tensor)), since=since):
            if node.name() == "CompiledFunctionBackward":
                return node
    return None


def leaf_of(node: Node) -> torch.Tensor | None:
    """The tensor into whose `.grad` the node accumulates."""
    return node.variable if isinstance(node, _ACCUMULATE) else None


def behind_factors(node: Node | None) -> Node | None:
    """The node of a loss, from that of the loss times or divided by things without a gradient."""
    while node is not None and node.name() in ("MulBackward0", "DivBackward0") and node.next_functions[1][0] is None:
        node = node.next_functions[0][0]
    return node


def can_remove_itself(hook: RemovableHandle) -> bool:
    """For a hook that is running. PyTorch is iterating over their table, which only the last may change."""
    return bool(next(reversed(hook.hooks_dict_ref() or [None])) == hook.id)


def packs_saved_tensors() -> bool:
    """Tell whether hooks take what autograd saves, as a checkpoint does in order to run forward again."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


@contextlib.contextmanager
def mode_only_in(mode: Any, roots: Sequence[torch.Tensor], is_wanted: Callable[[type], bool]) -> Iterator[None]:
    """In a `backward()` from the roots, have the topmost dispatch mode see only the nodes of the wanted types."""
    count = torch._C._len_torch_dispatch_stack()
    if not count or torch._C._get_dispatch_stack_at(count - 1) is not mode:
        yield
        return

    def enter(gradients: Any) -> None:
        torch._C._push_on_torch_dispatch_stack(mode)  # the engine puts the stack back after each node

    nodes: list[Any] = list({root.grad_fn for root in roots} - {None})
    seen = {None, *nodes}
    for node in nodes:
        for following, _ in node.next_functions:
            if following not in seen and type(following) is not _ACCUMULATE:
                seen.add(following)
                nodes.append(following)
    handles = [node.register_prehook(enter) for node in nodes if is_wanted(type(node))]
    torch._C._pop_torch_dispatch_stack(None)
    try:
        yield
    finally:
        torch._C._push_on_torch_dispatch_stack(mode)
        for handle in handles:
            handle.remove()
