"""The fast CPU engine: the BERT family on OpenVINO, one stream of small batches for each core."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from copy import copy
from functools import cache
from typing import Any, Self

import numpy as np

from sentmill.jobs.inference.device import Device, Precision
from sentmill.jobs.inference.encoder import build_inputs
from sentmill.jobs.inference.engine import BatchOutput
from sentmill.jobs.inference.openvino.graph import EncoderGraph
from sentmill.jobs.inference.openvino.quantization import ActivationStatistics
from sentmill.jobs.inference.openvino.runtime import KERNEL_CACHE_SIZE, op, ov
from sentmill.jobs.inference.pooling import load_dense_layer, pool_states
from sentmill.jobs.inference.tokenization.ragged import Indices
from sentmill.jobs.inference.tokenization.windows import Batch
from sentmill.jobs.inference.weights import Floats
from sentmill.jobs.models.architectures import Architecture
from sentmill.jobs.models.config import ModelConfig

# Fused attention is slower at sentence lengths, but does not store the scores: 3 GB for 12 heads and 8,192 tokens.
_MAX_UNFUSED_LENGTH = 1024


class OpenVinoEngine:
    # Small enough that a batch's activations stay in the core's cache.
    tokens_per_batch = 768

    def __init__(
        self,
        model_config: ModelConfig,
        architecture: Architecture,
        device: Device,
        precision: Precision,
        ranges: Mapping[str, Floats] | None = None,
    ) -> None:
        self.name = format_engine_name(precision)
        self._model_config = model_config
        graph = EncoderGraph(model_config, architecture, ranges, get_weight_limit() if ranges else 127)
        self._head = (
            [load_dense_layer(graph.weights, *layer) for layer in architecture.head] if model_config.has_head else []
        )
        fuses_attention = model_config.network.config["max_position_embeddings"] > _MAX_UNFUSED_LENGTH
        compiled = compile_graph(graph.build_model(), device, uses_bf16(precision), fuses_attention=fuses_attention)
        # Twice as many requests as streams, so that no core waits for Python.
        self._queue = ov.AsyncInferQueue(compiled, 2 * device.threads)
        self._appends_features = False

    def with_features(self) -> Self:
        engine = copy(self)
        engine._appends_features = True
        return engine

    def run(self, batches: Iterable[Batch], prompt_length: int) -> list[BatchOutput]:
        outputs: list[BatchOutput] = []
        modes = self._model_config.pooling or ("cls",)

        def pool_output(request: Any, rows: Indices) -> None:
            # Pooling copies, which it must: the request reuses its output's memory.
            states = request.get_output_tensor().data
            outputs.append((rows, pool_states(states, modes, prompt_length, np)))

        self._queue.set_callback(pool_output)
        try:
            for batch in batches:
                self._queue.start_async(build_inputs(self._model_config, batch), batch.rows)
        finally:
            self._queue.wait_all()
            # The garbage collector cannot see the queue's reference to its callback, which would leak the engine.
            self._queue.set_callback(lambda request, rows: None)
        rows, vectors = (np.concatenate(arrays) for arrays in zip(*outputs, strict=True))
        for layer in self._head:
            features, vectors = vectors, layer(vectors)
        return [(rows, np.hstack([vectors, features]) if self._appends_features else vectors)]


def measure_ranges(
    model_config: ModelConfig, architecture: Architecture, device: Device, batches: Iterable[Batch]
) -> dict[str, Floats]:
    """Return the statistics of each dense layer's input on `batches`, for int8 calibration."""
    graph = EncoderGraph(model_config, architecture)
    compiled = compile_graph(graph.build_model(list(graph.dense_inputs.values())), device, bf16=False, streams=1)
    statistics: dict[str, ActivationStatistics] = defaultdict(ActivationStatistics)
    for batch in batches:
        outputs = compiled(build_inputs(model_config, batch), share_outputs=True)
        for name, values in zip(graph.dense_inputs, outputs.values(), strict=True):
            statistics[name].add(values)
    return {name: activations.summarize() for name, activations in statistics.items()}


def uses_bf16(precision: Precision) -> bool:
    """Return whether the floating-point operations of `precision` run in bf16 on this processor."""
    return precision != "fp32" and describe_hardware()[1]


def format_engine_name(precision: Precision) -> str:
    return f"openvino-{'bf16' if precision == 'half' else precision}"


@cache
def describe_hardware() -> tuple[str, bool]:
    """Return the processor's name, and whether it supports bf16."""
    name, capabilities = (
        _get_core().get_property("CPU", key) for key in ("FULL_DEVICE_NAME", "OPTIMIZATION_CAPABILITIES")
    )
    has_bf16 = "BF16" in capabilities
    return name.strip() + (" with bf16" if has_bf16 else ""), has_bf16


def compile_graph(
    model: Any, device: Device, bf16: bool, streams: int | None = None, fuses_attention: bool = False
) -> Any:
    options = {
        "INFERENCE_PRECISION_HINT": "bf16" if bf16 else "f32",
        "INFERENCE_NUM_THREADS": str(device.threads),
        "NUM_STREAMS": str(streams or device.threads),
        # Two workers on one host would pin themselves to the same cores.
        "ENABLE_CPU_PINNING": False,
        "SNIPPETS_MODE": "ENABLE" if fuses_attention else "DISABLE",
        "CPU_RUNTIME_CACHE_CAPACITY": KERNEL_CACHE_SIZE,
    }
    return _get_core().compile_model(model, "CPU", options)


@cache
def get_weight_limit() -> int:
    """Return the largest mean of two adjacent int8 weights: 127, or 63 if their products are summed in 16 bits."""
    values = op.parameter([-1, 64], np.float32)
    low, high = (op.constant(np.float32(bound)) for bound in (0, 255))
    weight = op.multiply(op.convert(op.constant(np.full((64, 64), 127, np.int8)), np.float32), np.float32(0.5))
    product = op.matmul(op.fake_quantize(values, low, high, low, high, 256), weight, False, True)
    compiled = compile_graph(ov.Model([product], [values]), Device("cpu", 1), bf16=False)
    return 127 if np.allclose(compiled(np.full((8, 64), 255, np.float32))[0], 64 * 255 * 127 / 2) else 63


@cache
def _get_core() -> Any:
    return ov.Core()
