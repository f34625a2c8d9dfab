"""Train a whole encoder and its head, on the shared loop."""

from pathlib import Path

import transformers

from sentmill.jobs.core.progress import ProgressReporter
from sentmill.jobs.inference.device import Device
from sentmill.jobs.training.calibration import Calibration
from sentmill.jobs.training.classifier_objective import ClassifierObjective, compute_label_log_odds
from sentmill.jobs.training.inputs import FitResult, TrainingInputs
from sentmill.jobs.training.loop import Schedule, run_training_loop, start_accelerator
from sentmill.jobs.training.network import create_classifier, prune_unused_embeddings, save_classifier


def fine_tune(training_inputs: TrainingInputs, device: Device, progress: ProgressReporter) -> FitResult | None:
    """Fine-tune on every rank. Return the result on rank 0, and None on the others."""
    spec = training_inputs.spec
    accelerator = start_accelerator(device, spec, training_inputs.request)
    labels, multi_label = training_inputs.labels, training_inputs.multi_label
    # Most labels are absent from most rows. From a bias of zero, the first epoch would learn little else.
    is_calibrated = multi_label and spec.imbalance in ("auto", "none")
    bias = compute_label_log_odds(training_inputs.train.build_indicators(labels)) if is_calibrated else None
    network = create_classifier(training_inputs.base, labels, multi_label, spec.head_dropout, initial_bias=bias)
    objective = ClassifierObjective(
        accelerator,
        network,
        training_inputs.tokenizer,
        spec,
        training_inputs.train,
        training_inputs.valid,
        progress.send_heartbeat,
    )
    with prune_unused_embeddings(network, training_inputs.base, objective.collect_token_ids()):
        metadata = run_training_loop(
            accelerator,
            objective,
            spec,
            _choose_schedule(training_inputs, network.config),
            training_inputs.request,
            progress,
        )
        valid_logits = objective.compute_valid_logits()
    if not accelerator.is_main_process:
        return None

    def save(directory: Path, calibration: Calibration) -> None:
        save_classifier(network, calibration, training_inputs.base, training_inputs.tokenizer.max_length, directory)

    return FitResult(valid_logits, save, metadata)


def _choose_schedule(training_inputs: TrainingInputs, config: transformers.PreTrainedConfig) -> Schedule:
    """Return more epochs for fewer rows or more classes, and a lower learning rate for deeper models."""
    spec = training_inputs.spec
    target_sample_count = 11_000 + 450 * len(training_inputs.labels)
    epochs = max(
        2, min(12, round(target_sample_count / len(training_inputs.train))), min(40, 4000 // len(training_inputs.train))
    )
    learning_rate = spec.default_learning_rate * min(1, 6 / config.num_hidden_layers)
    return Schedule(spec.epochs or epochs, spec.learning_rate or learning_rate)
