"""The validation profile of a student topic model. The teacher's does not describe its features or its errors."""

import numpy as np

from sentmill.jobs.core.progress import ProgressReporter
from sentmill.jobs.data.examples import Examples
from sentmill.jobs.distillation.payloads import DistillationRequest
from sentmill.jobs.inference.model import Model
from sentmill.jobs.inference.pooling import sigmoid, softmax
from sentmill.jobs.models.config import ModelConfig
from sentmill.jobs.models.validation_profile import ValidationProfile
from sentmill.jobs.training.profiling import compute_features, select_training_rows, write_profile


def profile_student(
    request: DistillationRequest, teacher: ModelConfig, student: Model, progress: ProgressReporter
) -> None:
    train, valid = (Examples.load(request.files[name]).inputs for name in ("train", "valid"))
    train = train[: request.plan.data_summary.train_rows]  # The augmented copies follow.
    with np.load(request.files["targets"]) as targets:
        classes, teacher_logits = targets["train"][: len(train)].argmax(1), targets["valid"]
    rows, model_config = select_training_rows(train, classes), student.model_config
    features = compute_features(student, [*(train[row] for row in rows), *valid], request.spec.precision, progress)
    logits = student.run(valid, "fp32", "chunks", progress=lambda _: progress.send_heartbeat()).values
    if model_config.is_multi_label:
        probabilities = sigmoid(logits)
        predicted = probabilities >= np.asarray(model_config.metadata.get("thresholds", 0.5))
    else:
        probabilities, predicted = softmax(logits), np.arange(logits.shape[1]) == logits.argmax(1)[:, None]
    # The rows have no labels. A calibrated teacher's probability of the student's topic is its chance of being right.
    teacher_profile = ValidationProfile.load(teacher.directory)
    correctness = softmax(teacher_logits) if teacher_profile and len(teacher_profile.promised_accuracies) else None
    write_profile(model_config, features, classes[rows], predicted, probabilities, correctness, progress)
