"""Size shards so that each takes seconds to score, whatever the model and the device."""

from dataclasses import dataclass

import pyarrow as pa
from safetensors import safe_open

from sentmill.jobs.inference.device import has_nvidia_driver
from sentmill.jobs.models.config import ModelConfig
from sentmill.jobs.scoring.spec import ScoringSpec
from sentmill.storage.ledger.schema import Job
from sentmill.storage.workspace import Workspace

# A transformer's cost per token is proportional to layers x hidden size squared. This is all-MiniLM-L6-v2's.
_REFERENCE_COST = 6 * 384**2
# The text bytes in a shard for a model of the reference cost on a CPU.
_REFERENCE_TEXT_BYTES = 2 << 20
_GPU_SPEEDUP = 64
_MIN_TEXT_BYTES = 256 << 10
_MAX_TEXT_BYTES = 16 << 20
# Bounds the row count, as even a one-word text has a fixed cost.
_TEXT_BYTES_PER_ROW = 128
_MAX_VECTOR_BYTES = 200 << 20
# A full-size skip-thought encoder's, assumed where the model config gives none.
_DEFAULT_DIMENSION = 4800
_FIRST_ROWS = 2048
_FIRST_ROWS_IF_FAST = 16_384


@dataclass(frozen=True)
class ShardLimits:
    """Shards start at `first_rows`, so that a small job spreads over workers, and double up to `max_rows`."""

    first_rows: int
    max_rows: int
    text_bytes: int = _REFERENCE_TEXT_BYTES


def choose_shard_limits(spec: ScoringSpec, model_config: ModelConfig, on_gpu: bool) -> ShardLimits:
    if model_config.is_static:
        text_bytes = _MAX_TEXT_BYTES
    else:
        cost = model_config.layer_count * model_config.hidden_size**2 or _REFERENCE_COST
        text_bytes = _REFERENCE_TEXT_BYTES * _REFERENCE_COST * (_GPU_SPEEDUP if on_gpu else 1) // cost
        text_bytes = min(max(text_bytes, _MIN_TEXT_BYTES), _MAX_TEXT_BYTES)
    if spec.shard_rows:
        return ShardLimits(spec.shard_rows, spec.shard_rows, max(text_bytes, _REFERENCE_TEXT_BYTES))
    max_rows = text_bytes // _TEXT_BYTES_PER_ROW
    if pa.list_(pa.float32()) in spec.build_output_schema(model_config).types:  # A column of vectors.
        max_rows = min(max_rows, _MAX_VECTOR_BYTES // (4 * _estimate_dimension(model_config)))
    first_rows = _FIRST_ROWS_IF_FAST if model_config.is_static or on_gpu else _FIRST_ROWS
    return ShardLimits(min(first_rows, max_rows), max_rows, text_bytes)


def runs_on_gpu(workspace: Workspace, job: Job) -> bool:
    """Return whether only GPUs are expected to run `job`. A GPU-sized shard would take a CPU minutes."""
    if "gpu" not in job.pools or "cpu" not in job.pools:
        return "gpu" in job.pools
    if job.on_cluster:
        slots = workspace.ledger.runners.count_slots_by_pool()
        return slots["gpu"] > 0 and not slots["cpu"]
    return job.pools[0] == "gpu" and has_nvidia_driver()


def _estimate_dimension(model_config: ModelConfig) -> int:
    """Return an upper bound of the embedding dimension."""
    dimensions = [model_config.hidden_size * len(model_config.pooling)]
    if model_config.is_static:
        for path in model_config.network.directory.glob("model*.safetensors"):
            file = safe_open(path, framework="numpy")
            shapes = [file.get_slice(name).get_shape() for name in file.keys()]  # noqa: SIM118  (not a mapping)
            dimensions += [shape[1] for shape in shapes if len(shape) == 2]
    dimensions += [module.config.get("out_features", 0) for module in model_config.modules]
    return max(dimensions) or _DEFAULT_DIMENSION
