"""Select the engines for a model and a device. Each runtime is imported lazily."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from sentmill.jobs.inference.device import Device, Precision
from sentmill.jobs.inference.engine import Engine, run_windows
from sentmill.jobs.inference.model_cache import ModelCache, build_calibration_windows
from sentmill.jobs.inference.tokenization.tokenizer import Tokenizer
from sentmill.jobs.inference.weights import Weights
from sentmill.jobs.models.architectures import Architecture, get_engine_architecture
from sentmill.jobs.models.config import ModelConfig


@dataclass(frozen=True)
class Backend:
    hardware: str
    # Fastest first. The last is always fp32.
    precisions: tuple[Precision, ...]
    # Returns the engine for a precision, and loads it on first use.
    engine: Callable[[Precision], Engine]


def choose_backend(model_config: ModelConfig, tokenizer: Tokenizer, device: Device, model_cache: ModelCache) -> Backend:
    if model_config.is_static:
        from sentmill.jobs.inference.static_engine import StaticEngine

        return Backend("CPU", ("fp32",), cache(lambda _: StaticEngine(Weights(model_config.network.directory))))
    if model_config.is_skip_thought:
        return _create_skip_thought_backend(model_config, device)
    if architecture := get_engine_architecture(model_config):
        if device.is_gpu:
            cache_key, backend = "packed-matches-transformers", build_packed_backend(model_config, architecture, device)
        else:
            cache_key, backend = (
                "graph-matches-transformers",
                _create_openvino_backend(model_config, architecture, tokenizer, device, model_cache),
            )
        if model_cache.get_or_compute_by_structure(
            cache_key, model_config, lambda: _matches_transformers(backend, model_config, tokenizer, device)
        ):
            return backend
    return create_torch_backend(model_config, tokenizer, device)


def create_torch_backend(model_config: ModelConfig, tokenizer: Tokenizer, device: Device) -> Backend:
    from sentmill.jobs.inference.torch.engine import TorchEngine

    return _wrap_torch_engine(
        device, lambda precision: TorchEngine(model_config, device, precision, tokenizer.uses_types)
    )


def build_packed_backend(model_config: ModelConfig, architecture: Architecture, device: Device) -> Backend:
    from sentmill.jobs.inference.torch.packed_engine import PackedEngine

    return _wrap_torch_engine(device, lambda precision: PackedEngine(model_config, architecture, device, precision))


def _create_skip_thought_backend(model_config: ModelConfig, device: Device) -> Backend:
    if device.is_gpu:
        from sentmill.jobs.inference.torch.recurrent_engine import TorchThoughtEngine

        return _wrap_torch_engine(device, lambda precision: TorchThoughtEngine(model_config, device, precision))
    from sentmill.jobs.inference.openvino.recurrent_engine import OpenVinoThoughtEngine

    return _wrap_openvino_engine(lambda precision: OpenVinoThoughtEngine(model_config, device, precision))


def _create_openvino_backend(
    model_config: ModelConfig, architecture: Architecture, tokenizer: Tokenizer, device: Device, model_cache: ModelCache
) -> Backend:
    from sentmill.jobs.inference.openvino.engine import OpenVinoEngine, measure_ranges

    def write_ranges(path: Path) -> None:
        window_sets = build_calibration_windows(model_config, tokenizer)
        batches = (batch for windows in window_sets for batch in windows.iterate_batches(512))
        with path.open("wb") as file:
            np.savez(file, allow_pickle=False, **measure_ranges(model_config, architecture, device, batches))

    def load_engine(precision: Precision) -> Engine:
        ranges = (
            dict(np.load(model_cache.get_or_create_file("ranges.npz", write_ranges))) if precision == "int8" else None
        )
        return OpenVinoEngine(model_config, architecture, device, precision, ranges)

    return _wrap_openvino_engine(load_engine)


def _matches_transformers(backend: Backend, model_config: ModelConfig, tokenizer: Tokenizer, device: Device) -> bool:
    reference = create_torch_backend(model_config, tokenizer, device).engine("fp32")
    window_sets = build_calibration_windows(model_config, tokenizer, stride=8)
    try:
        outputs = [run_windows(backend.engine("fp32"), windows) for windows in window_sets]
    except KeyError:  # A variant with other components than the encoder implements.
        return False
    return all(
        np.allclose(output, run_windows(reference, windows), rtol=0, atol=1e-4)
        for output, windows in zip(outputs, window_sets, strict=True)
    )


def _wrap_torch_engine(device: Device, load_engine: Callable[[Precision], Engine]) -> Backend:
    from sentmill.jobs.inference.torch.runtime import describe_hardware

    hardware, has_half = describe_hardware(device)
    return Backend(hardware, ("half", "fp32") if has_half else ("fp32",), cache(load_engine))


def _wrap_openvino_engine(load_engine: Callable[[Precision], Engine]) -> Backend:
    from sentmill.jobs.inference.openvino.engine import describe_hardware

    hardware, has_bf16 = describe_hardware()
    return Backend(hardware, ("int8", "half", "fp32") if has_bf16 else ("int8", "fp32"), cache(load_engine))
