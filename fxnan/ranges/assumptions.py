"""Everything that the analysis of a step takes for granted, in words."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import fx

from fxnan._torch.ops import changes_in_place, qualified_name, short_name
from fxnan.graph.raw import UNINITIALISED
from fxnan.graph.step import Step
from fxnan.graph.walks import ancestors
from fxnan.guarantees import Labels
from fxnan.ranges.inputs import InputRange
from fxnan.ranges.registry import RULES
from fxnan.ranges.sources import FLOOR, GROWTH, places_in_batch_norms

_REACH = f"max({FLOOR:g}, {GROWTH:g} * its largest magnitude now)"
_ALWAYS = (
    "every batch has the example's shapes and dtypes",
    "sums, products, and quotients by a non-zero value stay finite in gradients, in fused kernels, and where a bound "
    "grows with the weights, an undeclared input, or the nearness of an infinity",
)


def assumptions(steps: Sequence[Step], inputs: Mapping[str, InputRange], *, trains: bool) -> list[str]:
    """The first step is the example's, and the others are further paths."""
    lines = [_about_input(name, given) for name, given in inputs.items()]
    lines += (line for step in steps[:1] for line in _about_ignored_labels(step, inputs))
    lines += (line for step in steps for line in (*_about_state(step, trains), *_about_path(step)))
    return list(dict.fromkeys((*lines, *_ALWAYS)))


def _about_input(name: str, given: InputRange) -> str:
    if given.promise is not None:
        return f"`{name}` holds {given.promise.words} ({given.origin})"
    if given.range.dtype == torch.bool:
        return f"`{name}` can be any pattern of True and False" if given.range.only is None else f"`{name}` is fixed"
    return f"`{name}` is in {given.range} ({given.origin})"


def _about_ignored_labels(step: Step, inputs: Mapping[str, InputRange]) -> Iterator[str]:
    """A loss that ignores some labels is 0/0 if it ignores them all, which the labels' range may rule out unseen."""
    for node in step.graph.nodes:
        if qualified_name(node.target) in ("aten::nll_loss_forward", "aten::nll_loss2d_forward"):
            labels, ignored = node.args[1], node.args[4]
            assert isinstance(labels, fx.Node) and isinstance(ignored, int)
            sources = filter(None, map(step.sources.get, ancestors([labels])))
            for name in (each.name for each in sources if each.role == "input"):
                given = inputs[name]
                if isinstance(given.guarantee, Labels):
                    yield (
                        f"no row of `{name}` is all {ignored}, which the loss ignores; "
                        f"if one can be, declare a plain range for it that starts at {ignored}"
                    )
                elif not (given.declared or given.range.dtype.is_floating_point or given.range.holds(ignored)):
                    yield (
                        f"`{name}` never holds {ignored}, which the loss ignores; "
                        f"if it can, declare a range for it that starts at {ignored}"
                    )


def _about_state(step: Step, trains: bool) -> Iterator[str]:
    state = [
        (n, s, s.tensor) for n, s in step.sources.items() if s.role in ("weight", "buffer") and s.tensor is not None
    ]
    if not trains:
        yield from ["weights and buffers have their current values"] * bool(state)
        return
    if any(tensor.is_meta for _, _, tensor in state):
        yield f"each weight and buffer on the meta device stays within +-{FLOOR:g}"
    real = [(node, source, tensor) for node, source, tensor in state if not tensor.is_meta]
    if any(tensor.requires_grad for _, _, tensor in real):
        yield f"each trainable weight stays within +-{_REACH}"
    if any((source.moves and source.role == "buffer") or places_in_batch_norms(node) for node, source, _ in real):
        yield f"each running statistic stays within {_REACH} of 0"
    if any(not tensor.requires_grad for _, _, tensor in real):
        yield "frozen weights and other buffers keep their values"


def _about_path(step: Step) -> Iterator[str]:
    yield from step.notes
    roles = {source.role for source in step.sources.values()}
    if "gradient" in roles:
        yield "the gradients that arrive at the outputs are finite (pass loss_fn= to analyse the loss too)"
    if not roles & {"gradient", "seed"} and step.error is None:
        yield "no output needs a gradient, so there is no backward pass"
    calls = [node for node in step.graph.nodes if node.op == "call_function"]
    if any(map(_is_filled_in_parts, calls)):
        yield "memory from torch.empty is written before it is read"
    for target in dict.fromkeys(node.target for node in calls):
        if (rule := RULES.get(qualified_name(target))) is not None and rule.assumes:
            yield f"{short_name(target)} {rule.assumes}"
    if step.error is not None:
        yield f"the step ends where the example raised {type(step.error).__name__}; the rest was not analysed"


def _is_filled_in_parts(node: fx.Node) -> bool:
    """Whether the node is uninitialised memory that no single op fills."""
    return qualified_name(node.target) in UNINITIALISED and not all(changes_in_place(u.target) for u in node.users)
