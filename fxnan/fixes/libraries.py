"""Advice for a fault in code that the user cannot edit. What they can change is the data, a setting or the dtype."""

import os

import torch

from fxnan import kinds
from fxnan._torch.ops import qualified_name
from fxnan.findings import TORCH_FOLDER, Site
from fxnan.fixes.operands import divides_by_a_count, reads_float16
from fxnan.fixes.quoting import quoted_operand, setting_for
from fxnan.graph.step import info
from fxnan.hazards.faults import FUSED_ATTENTION, Fault
from fxnan.ranges.registry import domain_of

_WEIGHT_TOOLS = os.path.join(TORCH_FOLDER, "nn", "utils")
_NO_LABEL = "drop such batches, or change the truncation or masking so that each keeps a label that counts"
_FOR_SAMPLES = "drop or mend the samples that do this before you call it"
_FOR_WEIGHTS = (
    "bound the value if you pass it. It comes from the weights, so otherwise keep those away from 0, "
    "where a zero initialisation, weight decay or pruning can put them"
)
_EMPTY_ROW = (
    "leave one position of each row unmasked in the mask that you pass, or drop the samples that are all padding"
)


def advice_for_a_library(fault: Fault, *, needs_weights: bool) -> str | None:
    """None if the user can edit the line, or if the usual advice needs no edit."""
    place = info(fault.node)
    frame = place.site.frame
    if fault.kind is kinds.MASKED_SOFTMAX and is_torchs_attention(place.site):
        if not any(sink.role == "gradient" for sink in fault.reaches):  # its fast path for inference fails either way
            return _EMPTY_ROW
        return f"{_EMPTY_ROW}; or pass need_weights=False, with which such a row attends to nothing"
    if fault.kind is kinds.MASKED_SOFTMAX and place.op in FUSED_ATTENTION:
        return _EMPTY_ROW
    is_reparametrised = needs_weights and any(each.file.startswith(_WEIGHT_TOOLS) for each in place.site.stack)
    if (
        frame is None
        or not (frame.in_library or is_reparametrised)
        or place.phase == "update"
        or fault.source is not None
    ):
        return None
    if fault.kind.goal == "overflow":
        return _for_an_overflow(fault)
    if fault.kind is kinds.MASKED_SOFTMAX:
        return _EMPTY_ROW
    if fault.kind is kinds.NO_ALIGNMENT:
        setting = next(filter(None, (setting_for(each, "zero_infinity") for each in reversed(place.site.stack))), None)
        option = f"; or set `{setting} = True` on {_module(place.site)}, which ignores them" if setting else ""
        return f"drop the clips that have fewer frames than labels and repeated labels{option}"
    if fault.kind is kinds.EMPTY_MEAN and qualified_name(fault.node.target).startswith("aten::nll_loss"):
        ignored = fault.node.args[-2 if "backward" in qualified_name(fault.node.target) else -1]
        return f"every label that the loss reads is {ignored}, which it ignores: {_NO_LABEL}"
    if divides_by_a_count(fault) or _averages_over_labels(fault):
        return f"nothing in the batch counts, as when every label is ignored or every position masked: {_NO_LABEL}"
    return _for_the_operand(fault, needs_weights)


def _averages_over_labels(fault: Fault) -> bool:
    """A summed loss is divided by the number of labels, which may be given as a float."""
    summed = fault.node.all_input_nodes[:1] if fault.kind is kinds.ZERO_DENOMINATOR else []
    return any(info(each).op.startswith("nll_loss") for each in summed)


def _for_an_overflow(fault: Fault) -> str:
    if info(fault.node).float_dtype != torch.float16:
        return "check the scale of the inputs and the settings that this line uses; if training grew them, lower the lr"
    return (
        "use bfloat16 in place of float16, in torch.autocast or the trainer's precision, or else float32; "
        "fxnan.headroom(model, batches) lists the modules that do not fit in float16"
    )


def _for_the_operand(fault: Fault, needs_weights: bool) -> str | None:
    place = info(fault.node)
    if not fault.kind.need or place.site.frame is None:
        return None
    written = quoted_operand(place.site.frame, place.op, getattr(domain_of(place.op), "operand", 0))
    need = fault.kind.need.format(x=f"`{written.text}`" if written else "the operand")
    text = f"{need}; the line is a library's, so {_FOR_WEIGHTS if needs_weights else _FOR_SAMPLES}"
    return text + ("; float16 can cause it too, and bfloat16 then cures it" if reads_float16(fault.node) else "")


def is_torchs_attention(site: Site) -> bool:
    return any(frame.in_torch and frame.function == "multi_head_attention_forward" for frame in site.stack)


def _module(site: Site) -> str:
    return f"`{site.module}`" if site.module else "the model"
