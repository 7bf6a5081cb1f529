"""Fused kernels: recurrent layers, optimizer steps, quantisation, and torchvision's ops."""

from typing import Any

from fxnan import kinds
from fxnan.ranges.arithmetic import loosened, spoiled_by
from fxnan.ranges.evaluate import from_operands
from fxnan.ranges.floats import compute_dtype, nearest
from fxnan.ranges.range import NOBODY, NON_NEGATIVE, REALS, UNIT, ZERO, Range, between, fault, join
from fxnan.ranges.registry import aten, rule
from fxnan.ranges.rules.movement import positions
from fxnan.ranges.value import Value

_RELU, _GRU = 0, 3  # among cuDNN's modes


@rule(aten.mkldnn_rnn_layer, repeatable=False)  # its workspace is partly uninitialised
def lstm_layer(out: Value, x: Value, *args: Any) -> tuple[Range, ...]:
    """The output is a gate times a tanh, and each step adds at most 1 to the cell."""
    hidden, cell = between(-1.001, 1.001), 1.01 * (args[5].range.magnitude + max(x.shape[:2]))
    return (
        from_operands(out, hidden),
        from_operands(out, hidden),
        from_operands(out, between(-cell, cell)),
        between(0.0, 255.0),
    )


@rule(aten._cudnn_rnn, unbounded=True, repeatable=False)
def cudnn_rnn(out: Value, *args: Any) -> tuple[Range, ...]:
    """The output, the last hidden state, the last cell, the workspace and the weights."""
    start, mode, projection = args[4].range, args[6], args[8]
    size = 1.001 * max(1.0, start.magnitude * (mode == _GRU))
    hidden = from_operands(out, REALS if mode == _RELU or projection else between(-size, size))
    return hidden, hidden, from_operands(out), between(0.0, 255.0), from_operands(out)


@rule(aten._thnn_fused_lstm_cell, unbounded=True)
def lstm_cell(out: Value, *args: Any) -> tuple[Range, ...]:
    """The hidden state, the cell and the gates."""
    return from_operands(out, between(-1.001, 1.001)), from_operands(out), from_operands(out)


@rule(aten._cudnn_init_dropout_state, saturates=True, repeatable=False)
def dropout_state(out: Value, *args: Any, **kwargs: Any) -> Range:
    return between(0.0, 255.0)


_WITHOUT_POLE = """mkldnn_rnn_layer_backward _thnn_fused_lstm_cell_backward_impl _thnn_fused_gru_cell
_thnn_fused_gru_cell_backward _cudnn_rnn_backward _cudnn_rnn_flatten_weight miopen_rnn miopen_rnn_backward _grouped_mm
_scaled_mm _scaled_mm_v2 _scaled_grouped_mm _scaled_grouped_mm_v2 _trilinear addbmm _fused_sgd _masked_scale
cudnn_convolution cudnn_convolution_transpose _conv_depthwise2d conv_depthwise3d convolution_backward_overrideable
cudnn_affine_grid_generator cudnn_affine_grid_generator_backward"""
_VISION = "ps_roi_align roi_pool ps_roi_pool deform_conv2d"


@rule(*(f"aten::{name}" for name in _WITHOUT_POLE.split()), unbounded=True)
@rule(*(f"torchvision::{way}" for op in _VISION.split() for way in (op, f"_{op}_backward")), unbounded=True)
@rule("torchvision::_roi_align_backward", "flex_lib::zeros_and_scatter", unbounded=True)
def sums_of_products(out: Value, *args: Any, **kwargs: Any) -> Range:
    """Ops with no pole and no exponential that can overflow: finite operands give a finite result."""
    return from_operands(out)


@rule("torchvision::roi_align")
def roi_align(out: Value, x: Value, *args: Any) -> Range:
    """An average of interpolated values, with zeros outside the image."""
    hull = join(x.range, ZERO)
    return from_operands(out, loosened(between(hull.low, hull.high)._replace(dtype=x.dtype), 2**16))


@rule("torchvision::nms", saturates=True)
def nms(out: Value, boxes: Value, *args: Any) -> Range:
    return positions(boxes.shape[0])


@rule(aten._fused_adam, aten._fused_adamw, aten._fused_adagrad, unbounded=True)
def adaptive_step(
    out: Value, weights: list[Value], *lists: list[Value], eps: float, **kwargs: Any
) -> tuple[Range, ...]:
    """The results are the lists that it writes, in order. It divides in float32, whatever the weights' dtype."""
    pole = NOBODY if nearest(eps, compute_dtype(out.dtype)) > 0 else fault(kinds.ZERO_DENOMINATOR, NON_NEGATIVE)
    squares = (2,) if out.op == "aten::_fused_adagrad" else (3, 4)
    results = []
    for place, tensors in enumerate((weights, *lists)):
        for i in range(len(tensors)):
            own = [each[i].range for each in (weights, *lists) if each]
            is_square = place in squares and tensors[i].range.low >= 0
            result = spoiled_by(NON_NEGATIVE if is_square else REALS, *own)
            results.append(result if place else result.plus(pole, pole, pole))
    return tuple(results)


@rule(aten.fake_quantize_per_tensor_affine_cachemask, aten.fake_quantize_per_channel_affine_cachemask, unbounded=True)
@rule(aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams, unbounded=True)
def fake_quantize(out: Value, *args: Any) -> tuple[Range, Range]:
    return from_operands(out), UNIT


@rule(aten._embedding_bag, aten._embedding_bag_forward_only)
def embedding_bag(out: Value, table: Value, indices: Value, *args: Any) -> tuple[Range, ...]:
    """An empty bag gives zeros, in every mode."""
    scale = out.argument(6, "per_sample_weights")
    size = 1.01 * indices.numel * table.range.magnitude * (scale.range.magnitude if scale else 1)
    counts = between(-1.0, max(indices.numel, table.shape[0], out.args[2].numel))
    return from_operands(out, between(-size, size) if size > 0 else ZERO), counts, counts, counts


@rule(aten._embedding_bag_backward, aten._embedding_bag_dense_backward, unbounded=True)
@rule(aten._embedding_bag_per_sample_weights_backward, unbounded=True)
def embedding_bag_backward(out: Value, *args: Any) -> Range:
    return from_operands(out)
