"""Place a fault that does not happen again. All that is left of it is the autograd graph of its step."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode

from fxnan._torch import autograd
from fxnan.findings import Frame, Site
from fxnan.graph.nested import named_tensors
from fxnan.graph.run import Run
from fxnan.graph.sites import stack_inside
from fxnan.runtime.diagnosis.trial import Trial
from fxnan.runtime.state.finite import spoiled_gradients
from fxnan.runtime.state.snapshot import holds_plain_floats

_UNSTEADY = ("ToCopyBackward0", "_DDPSinkBackward")  # autocast's cache decides on casts, and DDP adds a node


def first_spoiled(roots: Sequence[torch.Tensor]) -> int | None:
    """Give the number of the first node that has saved a NaN or +inf. Call it before `backward()` frees them."""
    for node in _in_order(roots):
        floats = filter(holds_plain_floats, autograd.saved_tensors(node))
        if any(saved.numel() and not saved.max() < torch.inf for saved in floats):
            return autograd.sequence_number(node)
    return None


class Comparison:
    """Sets the autograd graph of the failed step beside that of a second run."""

    def __init__(self, trial: Trial) -> None:
        assert trial.program is not None
        self._trial, self._first = trial, _in_order(trial.roots)
        with trial.conditions(), (run := Run(trial.program)).isolated(), _Sites(run) as sites:
            second = _in_order(named_tensors(run.program.forward()).values())
        self._sites = [sites.of(node) for node in second]
        names = [[node.name() for node in nodes] for nodes in (self._first, second)]
        self.is_same = bool(second) and names[0][: len(second)] == names[1] and len(names[0]) - len(second) <= 1
        """Both ran the same ops, but for a loss scale."""

    def sighting(self) -> dict[str, Any]:
        """Give the fields that place the event, if any do. A kernel from outside PyTorch is the first suspect."""
        sites = dict(zip(self._first, self._sites, strict=False)) if self.is_same else {}
        foreign = [node for node in sites if autograd.is_foreign(node)]
        seen = next((node for node in sites if autograd.sequence_number(node) == self._trial.first_spoiled), None)
        is_only = len({sites[node].frame for node in foreign}) == 1
        if seen is not None and (near := [node for node in foreign if node in _behind(seen)]):
            seen, words = near[-1], "this is the last kernel from outside PyTorch before the first saved NaN"
        elif seen is not None:
            words = "this is the first op that saved a NaN for its gradient, and it came from here or just before"
        elif (guilty := [node for node in foreign if _has_spoiled_all(node)]) or is_only:
            which, reason = "the step's only" if is_only else "a", ", and every gradient behind it is spoiled"
            seen = (guilty or foreign)[-1]
            words = f"this is {which} kernel from outside PyTorch{reason if guilty else ''}"
        return {} if seen is None else {"stack": sites[seen].stack, "module": sites[seen].module, "cause": words}


def _in_order(roots: Iterable[torch.Tensor]) -> list[Node]:
    nodes = (node for node in autograd.walk_graph(roots) if autograd.leaf_of(node) is None)
    return sorted((node for node in nodes if node.name() not in _UNSTEADY), key=autograd.sequence_number)


def _behind(start: Node) -> set[Node]:
    pending, seen = [start], {start}
    for node in pending:
        pending += (following := {after for after, _ in node.next_functions if after is not None} - seen)
        seen |= following
    return seen


def _has_spoiled_all(node: Node) -> bool:
    leaves = [leaf for leaf in map(autograd.leaf_of, _behind(node)) if leaf is not None]
    return bool(leaves) and len(spoiled_gradients(leaves)) == len(leaves)


class _Sites(TorchFunctionMode):
    """Gives each autograd node the place of the first function that ended after it was made."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        self._run, self._next, self._sites = run, autograd.next_sequence_number(), dict[int, Site]()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if numbers := range(self._next, autograd.next_sequence_number()):
            stack = self._run.program.caller + stack_inside(Comparison.__init__.__code__)
            self._sites |= dict.fromkeys(numbers, Site(stack=stack, module=self._run.modules.current))
            self._next = numbers.stop
        return result

    def of(self, node: Node) -> Site:
        """A `Function` has the place of its call, and not that of a line inside it."""
        site = self._sites.get(autograd.sequence_number(node), Site())
        code = getattr(autograd.forward_of(node), "__code__", None)
        lines = set() if code is None else {line for _, _, line in code.co_lines()}

        def is_inside(frame: Frame) -> bool:
            return code is not None and frame.file == code.co_filename and frame.line in lines

        end = next((at for at, frame in enumerate(site.stack) if is_inside(frame)), None)
        return Site(stack=site.stack[:end], module=site.module)
