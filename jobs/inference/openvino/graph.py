"""The encoder as an OpenVINO graph, built directly from the weights.

Building it takes a fraction of a second and no torch, where tracing takes many seconds. A model runs on it only
after its results have matched those of transformers.
"""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np

from sentmill.jobs.inference.encoder import Encoder
from sentmill.jobs.inference.openvino.nodes import (
    Node,
    build_float_layers,
    build_int8_layers,
    convert_to_matrix,
    create_float_constant,
    create_int_constant,
    get_channel_count,
)
from sentmill.jobs.inference.openvino.quantization import choose_grid
from sentmill.jobs.inference.openvino.runtime import op, ov
from sentmill.jobs.inference.weights import Floats
from sentmill.jobs.models.architectures import Architecture
from sentmill.jobs.models.config import ModelConfig

_ACTIVATIONS = {
    "gelu_erf": lambda node: op.gelu(node, "erf"),
    "gelu_tanh": lambda node: op.gelu(node, "tanh"),
    "relu": op.relu,
    "silu": op.swish,
}


class EncoderGraph(Encoder[Node]):
    """Maps [windows, tokens] inputs to [windows, tokens, hidden_size] states. With `ranges`, dense layers are int8."""

    def __init__(
        self,
        model_config: ModelConfig,
        architecture: Architecture,
        ranges: Mapping[str, Floats] | None = None,
        weight_limit: int = 127,
    ) -> None:
        super().__init__(model_config, architecture)
        self._ranges, self._weight_limit = ranges or {}, weight_limit
        # The input of each dense layer that may run in int8, by the layer's name.
        self.dense_inputs: dict[str, Node] = {}
        self._parameters = [op.parameter([-1, -1], np.int32) for _ in range(3)]
        self._shape = op.shape_of(self._parameters[0])
        self._attention_bias = None
        self._local_masks: dict[int, Node] = {}
        if self._position_bias is not None:
            ends = op.gather(self._shape, create_int_constant(1, 1), create_int_constant(0))
            self._attention_bias = op.slice(
                create_float_constant(self._position_bias),
                create_int_constant(0, 0),
                ends,
                create_int_constant(1, 1),
                create_int_constant(2, 3),
            )
        states = self.encode([op.reshape(parameter, create_int_constant(-1), False) for parameter in self._parameters])
        self._output = self._split_windows(states, get_channel_count(states), first_only=self.first_token_only)

    def build_model(self, outputs: list[Node] | None = None) -> Any:
        return ov.Model(outputs or [self._output], self._parameters)

    def _look_up(self, table: str, indices: Node) -> Node:
        return op.gather(create_float_constant(self._read_table(table)), indices, create_int_constant(0))

    def _add(self, temporary: Node, other: Node) -> Node:
        return op.add(temporary, other)

    def _normalize(self, states: Node, name: str) -> Node:
        scale, shift = self.weights.read_layer(name)
        standardized = op.mvn(states, create_int_constant(-1), True, self._epsilon, "inside_sqrt")
        return op.add(op.multiply(standardized, create_float_constant(scale[None])), create_float_constant(shift[None]))

    def _project(self, states: Node, *names: str, exact: bool = False) -> list[Node]:
        return [convert_to_matrix(output) for output in self._build_layers(states, names, exact)]

    def _build_layers(self, states: Node, names: Sequence[str], exact: bool, fused: bool = False) -> list[Node]:
        layers = [self._read_dense_weights(name) for name in names]
        if not exact:
            self.dense_inputs[names[0]] = states
        if names[0] not in self._ranges:
            return build_float_layers(states, layers)
        grid = choose_grid(self._ranges[names[0]], np.concatenate([weight for weight, _ in layers]), self._weight_limit)
        return build_int8_layers(states, layers, grid, self._weight_limit, fused)

    def _activate(self, states: Node, activation: str) -> Node:
        return _ACTIVATIONS[activation](states)

    def _feed_forward(self, states: Node, layer: str, exact: bool) -> Node:
        names = [layer + name for name in (self._names.intermediate, self._names.gate) if name]
        expanded, *gates = self._build_layers(states, names, exact)
        activated = reduce(op.multiply, gates, self._activate(expanded, self._activation))
        [output] = self._build_layers(activated, [layer + self._names.feed_forward_output], exact, fused=not gates)
        return convert_to_matrix(output)

    def _rotate(self, states: Node, cosines: Node, sines: Node) -> Node:
        # OpenVINO fuses this exact pattern into one kernel.
        heads = op.reshape(states, create_int_constant(-1, self._head_count, 1, self._head_size), False)
        cosines, sines = (op.unsqueeze(table, create_int_constant(1, 2)) for table in (cosines, sines))
        first, second = (
            op.slice(heads, *map(create_int_constant, (start, stop, 1, 3)))
            for start, stop in ((0, self._head_size // 2), (self._head_size // 2, np.iinfo(np.int64).max))
        )
        swapped = op.concat([op.multiply(second, create_float_constant(-1)), first], -1)
        return op.add(op.multiply(heads, cosines), op.multiply(swapped, sines))

    def _attend(self, query: Node, key: Node, value: Node, first_only: bool, radius: int | None = None) -> Node:
        def split_heads(states: Node, first_only: bool = False) -> Node:
            split = self._split_windows(states, self._head_count, self._head_size, first_only=first_only)
            return op.transpose(split, create_int_constant(0, 2, 1, 3))

        query, key, value = split_heads(query, first_only), split_heads(key), split_heads(value)
        bias = self._attention_bias if radius is None else self._get_local_mask(radius)
        if bias is not None and first_only:
            bias = op.gather(bias, create_int_constant(0), create_int_constant(2))
        scores = op.matmul(query, key, False, True)
        context = op.matmul(op.softmax(scores if bias is None else op.add(scores, bias), 3), value, False, False)
        return op.reshape(
            op.transpose(context, create_int_constant(0, 2, 1, 3)), create_int_constant(-1, self._hidden_size), False
        )

    def _get_local_mask(self, radius: int) -> Node:
        """Return a [1, 1, tokens, tokens] bias that is 0 up to distance `radius`, and very negative beyond it."""
        if radius not in self._local_masks:
            # The positions are compared as integers, because bf16 rounds those above 256.
            positions = op.gather(self._parameters[1], create_int_constant(0), create_int_constant(0))
            rows, columns = (op.unsqueeze(positions, create_int_constant(1, axis)) for axis in (2, 3))
            bounds = (op.add(rows, op.constant(np.int32(offset))) for offset in (-radius, radius))
            is_outside = op.logical_or(op.less(columns, next(bounds)), op.greater(columns, next(bounds)))
            self._local_masks[radius] = op.multiply(op.convert(is_outside, np.float32), create_float_constant(-1e30))
        return self._local_masks[radius]

    def _select_first_tokens(self, states: Node) -> Node:
        return op.gather(
            self._split_windows(states, self._hidden_size), op.constant(np.int64(0)), create_int_constant(1)
        )

    def _average_tokens(self, states: Node) -> Node:
        return op.reduce_mean(self._split_windows(states, self._hidden_size), create_int_constant(1))

    def _split_windows(self, states: Node, *sizes: int, first_only: bool = False) -> Node:
        shape = (
            create_int_constant(-1, 1, *sizes)
            if first_only
            else op.concat([self._shape, create_int_constant(*sizes)], 0)
        )
        return op.reshape(states, shape, False)
