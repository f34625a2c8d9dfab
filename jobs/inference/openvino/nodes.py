"""Nodes that the OpenVINO graphs share: constants, and dense layers in floating point or int8."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sentmill.jobs.inference.openvino.quantization import QuantizationGrid
from sentmill.jobs.inference.openvino.runtime import op
from sentmill.jobs.inference.weights import Floats

Node = Any
# Each layer's weight and bias.
Layers = Sequence[tuple[Floats, Floats]]


def create_float_constant(values: Any) -> Node:
    return op.constant(np.asarray(values, np.float32, order="C"))


def create_int_constant(*values: int) -> Node:
    return op.constant(np.array(values, np.int64))


def build_float_layers(states: Node, layers: Layers) -> list[Node]:
    matrix = convert_to_matrix(states)
    return [_build_linear(matrix, create_float_constant(weight), bias) for weight, bias in layers]


def build_int8_layers(
    states: Node, layers: Layers, grid: QuantizationGrid, weight_limit: int, fused: bool = False
) -> list[Node]:
    """Return the outputs of `layers`, which quantize `states` once. `fused` merges that into the preceding layer.

    Without VNNI, OpenVINO's int8 matrix product is no faster than fp32, but its 1x1 convolution is twice as fast. The
    outputs are then [1, channels, rows, 1] images, which elementwise operations and further layers accept as they are.
    """
    quantized, outputs = _quantize_input(states, grid.low, grid.step, fused), []
    uses_convolution = weight_limit < 127
    if uses_convolution and not _is_image(quantized):
        quantized = _convert_to_image(quantized)
    for layer in layers:
        integers, scale, bias = grid.quantize(*layer, weight_limit)
        if uses_convolution:
            integers, scale = integers[:, :, None, None], scale[:, :, None, None]
        weight = op.multiply(op.convert(op.constant(integers), np.float32), create_float_constant(scale))
        outputs.append(_build_linear(quantized, weight, bias))
    return outputs


def convert_to_matrix(states: Node) -> Node:
    """Return an output of `build_int8_layers` as [rows, channels]."""
    if not _is_image(states):
        return states
    return op.reshape(_swap_rows_and_batch(states), create_int_constant(-1, get_channel_count(states)), False)


def get_channel_count(states: Node) -> int:
    return states.get_output_partial_shape(0)[1].get_length()


def _convert_to_image(matrix: Node) -> Node:
    pixels = op.reshape(matrix, create_int_constant(-1, get_channel_count(matrix), 1, 1), False)
    # This identity pooling makes OpenVINO select the channels-last layout, in which the transpose is cheap.
    return _swap_rows_and_batch(op.max_pool(pixels, [1, 1], [1, 1], [0, 0], [0, 0], [1, 1]).output(0))


def _is_image(states: Node) -> bool:
    return len(states.get_output_partial_shape(0)) == 4


def _swap_rows_and_batch(image: Node) -> Node:
    """In the convolution's channels-last memory layout, this permutation is a sequential copy."""
    return op.transpose(image, create_int_constant(2, 1, 0, 3))


def _create_channel_constant(values: Any, states: Node) -> Node:
    return create_float_constant(values[None, :, None, None] if _is_image(states) else values[None])


def _build_linear(states: Node, weight: Node, bias: Floats) -> Node:
    if _is_image(states):
        product = op.convolution(states, weight, [1, 1], [0, 0], [0, 0], [1, 1])
    else:
        product = op.matmul(states, weight, False, True)
    return op.add(product, _create_channel_constant(bias, states))


def _quantize_input(states: Node, low: Floats, step: Floats, fused: bool) -> Node:
    zero, maximum = create_float_constant(0), create_float_constant(255)
    if fused:
        bounds = (_create_channel_constant(bound, states) for bound in (low, low + 255 * step))
        return op.fake_quantize(states, *bounds, zero, maximum, 256)
    # Unfused, a per-channel FakeQuantize is several times slower. The minimum prevents OpenVINO from folding to it.
    scale, shift = (_create_channel_constant(values, states) for values in (1 / step, -low / step))
    scaled = op.add(op.multiply(states, scale), shift)
    return op.fake_quantize(op.minimum(scaled, maximum), zero, maximum, zero, maximum, 256)
