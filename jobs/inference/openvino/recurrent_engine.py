"""A skip-thought encoder on OpenVINO, which starts without torch.

OpenVINO's own GRU takes 1.5 times as long as this step graph: it projects every occurrence of a word, has no int8, and
recompiles for each length.
"""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sentmill.jobs.inference.device import Device, Precision
from sentmill.jobs.inference.engine import BatchOutput
from sentmill.jobs.inference.openvino.engine import compile_graph, format_engine_name, get_weight_limit, uses_bf16
from sentmill.jobs.inference.openvino.nodes import Layers, build_float_layers, build_int8_layers, convert_to_matrix
from sentmill.jobs.inference.openvino.quantization import QuantizationGrid
from sentmill.jobs.inference.openvino.runtime import op, ov
from sentmill.jobs.inference.tokenization.lexicon import Lexicon
from sentmill.jobs.inference.tokenization.windows import Batch
from sentmill.jobs.inference.weights import Floats, Weights
from sentmill.jobs.models.config import ModelConfig
from sentmill.storage.parallel import map_in_threads

Integers = NDArray[np.integer]

# A core encodes a batch of sentences in parallel, as many as keep their hidden states in its cache.
_STATE_ELEMENTS, _MIN_BATCH_SIZE, _MAX_BATCH_SIZE = 65536, 64, 256


class OpenVinoThoughtEngine:
    tokens_per_batch = 2048

    def __init__(self, model_config: ModelConfig, device: Device, precision: Precision) -> None:
        self.name = format_engine_name(precision)
        self._table, self._pooling = Lexicon(model_config.network.directory).vectors, model_config.pooling
        weights, readers = Weights(model_config.network.directory), model_config.network.config["readers"]
        self._batch_size = min(
            _MAX_BATCH_SIZE, max(_MIN_BATCH_SIZE, _STATE_ELEMENTS // max(reader["width"] for reader in readers))
        )
        self._readers = [
            (_Gru(weights, f"readers.{index}", self._batch_size, device, precision), reader["backwards"])
            for index, reader in enumerate(readers)
        ]

    def run(self, batches: Iterable[Batch], prompt_length: int) -> Iterator[BatchOutput]:
        sentences = (pair for batch in batches for pair in zip(batch.rows, batch.ids, strict=True))
        groups = iter(lambda: list(islice(sentences, self._batch_size)), [])
        return map_in_threads(lambda group: self._encode_batch(*zip(*group, strict=True)), groups)

    def _encode_batch(self, rows: tuple[int, ...], sentences: tuple[Integers, ...]) -> BatchOutput:
        words, inverse = np.unique(np.concatenate(sentences), return_inverse=True)
        # Pad by repeating rows, so that the graphs are compiled for few shapes.
        vectors = self._table[np.resize(words, -(-len(words) // self._batch_size) * self._batch_size)]
        lengths = np.array([len(ids) for ids in sentences])
        starts, lengths = (np.resize(values, self._batch_size) for values in (lengths.cumsum() - lengths, lengths))
        steps = np.minimum(np.arange(lengths.max())[:, None], lengths - 1)
        outputs = []
        for gru, backwards in self._readers:
            last, total, maximum = gru.encode(
                vectors, inverse[starts + (lengths - 1 - steps if backwards else steps)], lengths
            )
            pooled = {"lasttoken": last, "mean": total / lengths.astype(np.float32)[:, None], "max": maximum}
            outputs += [pooled[mode][: len(rows)] for mode in self._pooling]
        return np.array(rows), np.concatenate(outputs, 1)


class _Gru:
    def __init__(self, weights: Weights, name: str, batch_size: int, device: Device, precision: Precision) -> None:
        def read_gates(source: str) -> Layers:
            """Return the reset, update and candidate layers."""
            arrays = (np.split(weights[f"{name}.{parameter}_{source}_l0"], 3) for parameter in ("weight", "bias"))
            return list(zip(*arrays, strict=True))

        input_gates, hidden_gates = read_gates("ih"), read_gates("hh")
        self._hidden_size, word_dimension = input_gates[0][0].shape
        bf16 = uses_bf16(precision)
        table_type = ov.Type.bf16 if bf16 else ov.Type.f32
        words = op.parameter([-1, word_dimension], np.float32)
        tables = [op.convert(table, table_type) for table in build_float_layers(words, input_gates)]
        self._project = compile_graph(ov.Model(tables, [words]), device, bf16)
        self._step = compile_graph(_build_step_graph(hidden_gates, batch_size, table_type, precision), device, bf16)

    def encode(self, vectors: Floats, steps: Integers, lengths: Integers) -> Floats:
        """Return each sentence's last state, state sum and state maximum. `steps[t]` indexes `vectors` at step t."""
        tables = self._project.create_infer_request().infer([vectors], share_inputs=True, share_outputs=True).to_tuple()
        final, *buffers = np.zeros((3, 3, len(lengths), self._hidden_size), np.float32)
        buffers[0][2] = -1  # The lower bound of a GRU state.
        # Double buffering: each of two requests writes the other's input.
        requests = [self._step.create_infer_request() for _ in buffers]
        for request, inputs, outputs in zip(requests, buffers, buffers[::-1], strict=True):
            request.set_input_tensors(_share_tensors(inputs))
            request.set_output_tensors(_share_tensors(outputs))
        gates = [[tensor.data for tensor in request.input_tensors[3:]] for request in requests]
        ends = set(lengths.tolist())
        for step, words in enumerate(steps):
            parity = step % 2
            for table, gate in zip(tables, gates[parity], strict=True):
                table.take(words, 0, gate, "clip")  # In its default mode, NumPy copies twice.
            requests[parity].infer(share_outputs=True)
            if step + 1 in ends:
                final[:, lengths == step + 1] = buffers[1 - parity][:, lengths == step + 1]
        return final


def _share_tensors(arrays: Floats) -> dict[int, Any]:
    return {index: ov.Tensor(array, shared_memory=True) for index, array in enumerate(arrays)}


def _build_step_graph(layers: Layers, batch_size: int, table_type: Any, precision: Precision) -> Any:
    width = len(layers[0][1])
    state, total, maximum = inputs = [op.parameter([batch_size, width], np.float32) for _ in range(3)]
    input_gates = [op.parameter([batch_size, width], table_type) for _ in layers]
    reset_in, update_in, candidate_in = (op.convert(gate, np.float32) for gate in input_gates)
    if precision == "int8":  # States lie between -1 and 1, so there is nothing to calibrate.
        grid = QuantizationGrid(*(np.full(width, value, np.float32) for value in (-128 / 127, 1 / 127, 0)))
        reset, update, candidate = map(convert_to_matrix, build_int8_layers(state, layers, grid, get_weight_limit()))
    else:
        reset, update, candidate = build_float_layers(state, layers)
    reset, update = op.sigmoid(op.add(reset, reset_in)), op.sigmoid(op.add(update, update_in))
    candidate = op.tanh(op.add(op.multiply(reset, candidate), candidate_in))
    state = op.add(op.multiply(op.subtract(state, candidate), update), candidate)
    return ov.Model([state, op.add(total, state), op.maximum(maximum, state)], [*inputs, *input_gates])
