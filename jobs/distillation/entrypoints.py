"""Child-process entry point that trains a student on the teacher's targets and writes its model directory."""

import json
from collections.abc import Callable
from pathlib import Path

import numpy as np
from accelerate import Accelerator

from sentmill.jobs.core.progress import ProgressReporter
from sentmill.jobs.data.examples import Examples
from sentmill.jobs.distillation.objectives import CosineObjective, LabelObjective, SoftLabels
from sentmill.jobs.distillation.payloads import TRAIN, DistillationRequest
from sentmill.jobs.distillation.static import StaticObjective
from sentmill.jobs.distillation.student_metadata import build_student_metadata, uses_cosine_similarity
from sentmill.jobs.inference.device import Device
from sentmill.jobs.kinds.relatedness.objectives import CrossEncoderObjective
from sentmill.jobs.models.config import METADATA_FILE, ModelConfig, read_model_config
from sentmill.jobs.training import loop
from sentmill.jobs.training.entrypoints import load_base_model
from sentmill.jobs.training.modules import OutputModule, write_modules
from sentmill.jobs.training.network import (
    create_classifier,
    create_encoder,
    prune_unused_embeddings,
    save_classifier,
    save_network,
)
from sentmill.jobs.training.optimization import Objective
from sentmill.jobs.training.payloads import BuiltModel
from sentmill.storage.records import Json

# The training metadata, and a function that saves the model.
FitResult = tuple[Json, Callable[[Path], None]]

# The student's compute budget as a fraction of the teacher's, keyed by the number of texts per row.
_COMPUTE_FRACTION, _MIN_LAYERS = {1: 1 / 8, 2: 1 / 5}, 2
# The target number of training samples over all epochs, and the peak learning rate.
_STATIC_SCHEDULE, _SINGLE_TEXT_SCHEDULE, _PAIR_SCHEDULE = (300_000, 3e-3), (200_000, 4e-4), (30_000, 1.5e-4)


@TRAIN.implement
def train(request: DistillationRequest, device: Device, progress: ProgressReporter) -> BuiltModel:
    """Train on every rank. Rank 0 saves the model and returns its metrics."""
    distiller = _Distiller(request, device, progress)
    if distiller.spec.is_static:
        metadata, save = distiller.fit_static()
    else:
        metadata, save = (
            distiller.fit_encoder() if uses_cosine_similarity(distiller.teacher) else distiller.fit_classifier()
        )
    if not distiller.accelerator.is_main_process:
        return BuiltModel()
    directory = request.output_path
    save(directory)
    (directory / METADATA_FILE).write_text(json.dumps(distiller.student_metadata, indent=2))
    return BuiltModel({"training": metadata})


def choose_layer_count(teacher: ModelConfig, base: ModelConfig, text_count: int) -> int:
    budget_layer_count = int(
        _COMPUTE_FRACTION[text_count] * teacher.layer_count * (teacher.hidden_size / base.hidden_size) ** 2
    )
    return min(base.layer_count, max(_MIN_LAYERS, budget_layer_count))


class _Distiller:
    def __init__(self, request: DistillationRequest, device: Device, progress: ProgressReporter) -> None:
        self._request, self._progress = request, progress
        self.spec = request.spec
        self._base, self._tokenizer = load_base_model(request, self.spec.max_length)
        self.teacher = read_model_config(request.model.directory, self.spec.model)
        self.student_metadata = build_student_metadata(self.teacher, request.plan)
        self.accelerator: Accelerator = loop.start_accelerator(device, self.spec, request)
        self._train, self._valid = (Examples.load(request.files[name]).inputs for name in ("train", "valid"))
        with np.load(request.files["targets"]) as targets:
            self._targets = targets["train"], targets["valid"]
        self._multi_label = request.plan.task == "topics" and self.teacher.is_multi_label
        self._layer_count = self.spec.layers or choose_layer_count(self.teacher, self._base, len(self._train[0]))

    def fit_static(self) -> FitResult:
        with np.load(self._request.files["targets"]) as targets:
            token_vectors = targets["token_vectors"]
        labels, label_count = SoftLabels(*self._targets, self._multi_label), len(self.teacher.labels)
        objective = StaticObjective(labels, label_count, token_vectors, self._tokenizer, self._train, self._valid)
        return self._run_training(objective, *_STATIC_SCHEDULE), objective.save

    def fit_classifier(self) -> FitResult:
        labels = self.student_metadata.get("labels", ["relatedness"])
        network = create_classifier(self._base, labels, self._multi_label, 0.1, self._layer_count)
        objective_arguments = self.accelerator, network, self._tokenizer, self.spec.batch_size
        objective: LabelObjective | CrossEncoderObjective
        if "labels" in self.student_metadata:
            soft_labels = SoftLabels(*self._targets, self._multi_label)
            objective = LabelObjective(
                soft_labels, *objective_arguments, self._train, self._valid, self._progress.send_heartbeat
            )
        else:
            train, valid = (
                Examples(inputs, [(str(rating),) for rating in ratings])
                for inputs, ratings in zip((self._train, self._valid), self._targets, strict=True)
            )
            objective = CrossEncoderObjective(*objective_arguments, train, valid, self._progress.send_heartbeat)
        with prune_unused_embeddings(network, self._base, objective.collect_token_ids()):
            metadata = self._run_training(
                objective, *(_SINGLE_TEXT_SCHEDULE if len(self._train[0]) == 1 else _PAIR_SCHEDULE)
            )
        max_length = self._tokenizer.max_length
        return metadata, lambda directory: save_classifier(
            network, objective.to_scale, self._base, max_length, directory
        )

    def fit_encoder(self) -> FitResult:
        network = create_encoder(self._base, self._layer_count)
        objective_arguments = self.accelerator, network, self._tokenizer, self.spec.batch_size
        objective = CosineObjective(
            self._targets, *objective_arguments, self._train, self._valid, self._progress.send_heartbeat
        )

        def save(directory: Path) -> None:
            save_network(network, self._base, self._tokenizer.max_length, directory)
            pooling = OutputModule("Pooling", {"embedding_dimension": self._base.hidden_size, "pooling_mode": "mean"})
            write_modules(directory, [("Transformer", "")], [pooling, OutputModule("Normalize")])

        return self._run_training(objective, *_PAIR_SCHEDULE), save

    def _run_training(self, objective: Objective, target_sample_count: int, learning_rate: float) -> Json:
        epochs = max(2, min(40, round(target_sample_count / objective.row_count)))
        schedule = loop.Schedule(self.spec.epochs or epochs, self.spec.learning_rate or learning_rate)
        return loop.run_training_loop(self.accelerator, objective, self.spec, schedule, self._request, self._progress)
