"""Child-process entry point that trains a relatedness model and writes its directory."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from accelerate import Accelerator
from safetensors.torch import save_file

from sentmill.jobs.core.progress import ProgressReporter
from sentmill.jobs.data.examples import Examples
from sentmill.jobs.data.ratings import compute_levels
from sentmill.jobs.inference.device import Device
from sentmill.jobs.inference.model import Model
from sentmill.jobs.kinds.relatedness.head import HEAD_FILE
from sentmill.jobs.kinds.relatedness.objectives import CrossEncoderObjective, HeadObjective
from sentmill.jobs.kinds.relatedness.payloads import TRAIN, RelatednessRequest
from sentmill.jobs.metrics.baseline import measure_rank_correlation
from sentmill.jobs.metrics.correlation import measure_ratings
from sentmill.jobs.metrics.diagnostics import diagnose_ratings
from sentmill.jobs.models.config import METADATA_FILE
from sentmill.jobs.training import loop
from sentmill.jobs.training.entrypoints import load_base_model
from sentmill.jobs.training.network import create_classifier, prune_unused_embeddings, save_classifier
from sentmill.jobs.training.payloads import BuiltModel
from sentmill.storage.records import Json

# The training metadata, the validation scores, and a function that saves the model.
FitResult = tuple[Json, np.ndarray, Callable[[Path], None]]

# The head's learning rate is divided by the square root of the embedding size. Sample counts span all epochs.
_HEAD_LEARNING_RATE, _HEAD_SAMPLE_COUNT = 0.016, 90_000
_CROSS_LEARNING_RATE, _CROSS_SAMPLE_COUNT = 6e-5, 18_000


@TRAIN.implement
def train(request: RelatednessRequest, device: Device, progress: ProgressReporter) -> BuiltModel:
    """Train on every rank. Rank 0 saves the model and returns its metrics."""
    spec = request.spec
    examples, valid = (Examples.load(request.files[name]) for name in ("train", "valid"))
    accelerator = loop.start_accelerator(device, spec, request)
    fit = _fine_tune if spec.fine_tune else _fit_head
    metadata, scores, save = fit(request, accelerator, device, examples, valid, progress)
    if not accelerator.is_main_process:
        return BuiltModel()
    directory, metrics = request.output_path, {"training": metadata}
    save(directory)
    (directory / METADATA_FILE).write_text(json.dumps(request.plan.build_metadata(spec.task), indent=2))
    if len(valid) and request.plan.scale:
        scores = scores.clip(*request.plan.scale)
        metrics |= measure_ratings(scores, valid, True) | {"diagnostics": diagnose_ratings(scores, valid, True)}
        metrics["baseline_check"] = measure_rank_correlation(scores[:, None], valid.get_ratings()[:, None])
    return BuiltModel(metrics)


def _fit_head(
    request: RelatednessRequest,
    accelerator: Accelerator,
    device: Device,
    examples: Examples,
    valid: Examples,
    progress: ProgressReporter,
) -> FitResult:
    spec, base = request.spec, request.model
    model = Model(base.directory, base.cache_directory, device)
    text_indices: dict[str, int] = {}
    pairs = np.array(
        [[text_indices.setdefault(text, len(text_indices)) for text in texts] for texts in (examples + valid).inputs]
    )
    precision = model.choose_feature_precision(spec.precision)
    vectors = model.run(
        [(text,) for text in text_indices], precision, progress=lambda _: progress.send_heartbeat()
    ).values
    assert request.plan.scale
    levels = compute_levels(request.plan.scale)
    objective = HeadObjective(
        accelerator.device, vectors, pairs, examples, valid, levels, request.plan.centers_features
    )
    epochs = spec.epochs or max(5, min(100, round(_HEAD_SAMPLE_COUNT / len(examples))))
    learning_rate = spec.learning_rate or _HEAD_LEARNING_RATE / vectors.shape[1] ** 0.5
    metadata = loop.run_training_loop(
        accelerator, objective, spec, loop.Schedule(epochs, learning_rate), request, progress
    )

    def save(directory: Path) -> None:
        model.model_config.copy_to(directory)
        save_file(objective.network.cpu().export_weights(), directory / HEAD_FILE)

    return metadata, objective.compute_valid_scores(), save


def _fine_tune(
    request: RelatednessRequest,
    accelerator: Accelerator,
    device: Device,
    examples: Examples,
    valid: Examples,
    progress: ProgressReporter,
) -> FitResult:
    spec = request.spec
    base, tokenizer = load_base_model(request, spec.max_length)
    network = create_classifier(base, [spec.task], False, 0.1)
    objective = CrossEncoderObjective(
        accelerator, network, tokenizer, spec.batch_size, examples, valid, progress.send_heartbeat
    )
    epochs = spec.epochs or max(3, min(20, round(_CROSS_SAMPLE_COUNT / len(examples))))
    learning_rate = spec.learning_rate or _CROSS_LEARNING_RATE * min(1, 6 / network.config.num_hidden_layers)
    with prune_unused_embeddings(network, base, objective.collect_token_ids()):
        metadata = loop.run_training_loop(
            accelerator, objective, spec, loop.Schedule(epochs, learning_rate), request, progress
        )
        scores = objective.compute_valid_scores()
    save = partial(save_classifier, network, objective.to_scale, base, tokenizer.max_length)
    return metadata, scores, save
