"""The edits worth checking for one finding, the most faithful first."""

import ast
import itertools
from collections.abc import Iterator

import torch

from fxnan import kinds
from fxnan.fixes import masks, rewrites
from fxnan.fixes.clamps import clamps, masked_operands
from fxnan.fixes.libraries import is_torchs_attention
from fxnan.fixes.operands import beside_zero, is_compounded, reads_float16
from fxnan.fixes.source import Edit, SourceFile, Sources
from fxnan.fixes.stable import Activation, stable_forms
from fxnan.fixes.widening import in_float32, saturated
from fxnan.graph.step import info
from fxnan.graph.walks import ancestors
from fxnan.hazards.causes import subject_of
from fxnan.hazards.faults import Fault, distinct_faults
from fxnan.ranges.interpreter import Ranges

_MOST = 40
_NEAR = 8  # ops before a fault, among which an activation may have made its operand


def candidates(faults: list[Fault], ranges: Ranges, sources: Sources, *, example_fails: bool) -> list[Edit]:
    """A line may have the op several times, and then each edit changes them all.

    If PyTorch refuses the example, or it reads a masked position, an edit would only hide that, and there is none.
    """
    faults = [fault for fault in faults if fault.kind.edit == "swap"] or faults  # a swap explains the rest
    if any(fault.kind.edit == "none" or info(fault.node).phase == "update" or is_compounded(fault) for fault in faults):
        return []
    refuses = (fault.kind is kinds.CONSTANT or (fault.kind.raises and fault.kind.edit != "swap") for fault in faults)
    is_hiding = example_fails and any(refuses)
    options: dict[object, dict[Edit, None]] = {}
    for fault in distinct_faults(faults):
        frame = info(fault.node).site.frame
        edits = options.setdefault(frame, {})
        if (place := sources.expression(frame)) is not None:
            edits |= dict.fromkeys(stable_forms(*place, _activations_before(fault, sources)))
        if is_hiding:
            continue
        if fault.kind.edit == "mask" and frame is not None and not frame.in_library:
            edits |= dict.fromkeys(masks.finite_masks(fault, sources))
        if place is not None:
            edits |= dict.fromkeys(_of_expression(*place, fault, ranges))
    lists = [list(filter(None, edits)) for edits in options.values() if any(edits)]
    if not lists:
        return []
    alike = ([each[min(rank, len(each) - 1)] for each in lists] for rank in range(max(map(len, lists))))
    mixes = itertools.islice(itertools.chain(alike, itertools.product(*lists)), 4 * _MOST)
    return list(dict.fromkeys(tuple(dict.fromkeys(itertools.chain(*mix))) for mix in mixes))[:_MOST]


def _activations_before(fault: Fault, sources: Sources) -> dict[ast.AST, Activation]:
    """The source does not show what a module ends in, and the graph does."""
    found: dict[ast.AST, Activation] = {}
    for place in map(info, ancestors([info(fault.node).forward or fault.node])[:_NEAR]):
        is_layer = any(frame.in_torch and frame.file.endswith("activation.py") for frame in place.site.stack)
        if is_layer and place.op in ("sigmoid", "softmax") and (written := sources.expression(place.site.frame)):
            found[written[1]] = Activation(place.op, place.site.module.rpartition(".")[2].isdecimal())
    return found


def _of_expression(file: SourceFile, node: ast.AST, fault: Fault, ranges: Ranges) -> Iterator[Edit]:
    place, kind = info(fault.node), fault.kind
    dtype = place.float_dtype
    if kind.edit == "swap":
        yield from rewrites.swapped_arguments(file, node) if has_fixed_label(fault, ranges) else ()
    elif kind is kinds.ZERO_TIMES_INF and rewrites.has_zero_coefficient(fault.node):
        yield from rewrites.skipped_term(file, node)
    elif kind.edit == "mask":
        if isinstance(node, ast.Call) and is_torchs_attention(place.site):
            yield file.with_keyword(node, "need_weights", "False")
        yield from masks.finite_factors(file, node, dtype)
    elif kind.edit == "count":
        yield from masks.counted_means(file, node)
    elif kind.edit == "zero_infinity" and isinstance(node, ast.Call):
        yield file.with_keyword(node, "zero_infinity", "True")
    elif kind.edit == "ridge":
        yield from _ridges(file, node, dtype)
    elif kind.edit == "clamp":
        yield from rewrites.smooth_norms(file, node, dtype)
        yield from masked_operands(file, node)
        subject = subject_of(fault, ranges) if fault.node in ranges.values else None
        yield from clamps(file, node, kind, dtype, None if subject is None else subject.range)
    if reads_float16(fault.node) or dtype == torch.bfloat16:
        before = map(info, ancestors([place.forward or fault.node]))
        is_autocast = any(each.op == "to" and each.site.frame == place.site.frame for each in before)
        yield from in_float32(file, node, dtype, is_autocast=is_autocast)
        yield from saturated(file, node, dtype)


def has_fixed_label(fault: Fault, ranges: Ranges) -> bool:
    """Whether BCE's first argument is only ever 0 or 1. Otherwise both may be predictions, and the order right."""
    first = subject_of(fault, ranges) if fault.node in ranges.values else None
    return first is not None and first.range.least >= 0 and first.range.greatest <= 1 <= first.range.tiny


def _ridges(file: SourceFile, node: ast.AST, dtype: torch.dtype) -> Iterator[Edit]:
    for matrix in file.call(node).operands[:1]:
        name = matrix.id if isinstance(matrix, ast.Name) else file.unused("matrix")
        before, after = ("", "") if isinstance(matrix, ast.Name) else (f"({name} := ", ")")
        identity = f"{file.spell('torch.eye')}({name}.shape[-1]).to({name})"
        for size in (beside_zero(dtype)[0], "1e-5", "1e-4", "1e-3"):
            edit = file.wrap(matrix, before, f"{after} + {size} * {identity}")
            yield edit if matrix in getattr(node, "args", ()) else file.wrap(matrix, f"({before}", f"{edit[-1].text})")
