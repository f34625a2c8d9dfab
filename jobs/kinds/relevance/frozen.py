"""`train relevance --frozen`: logistic regression on features of an unchanged encoder's two vectors."""

from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from sentmill.jobs.core.progress import ProgressReporter
from sentmill.jobs.inference.device import Device
from sentmill.jobs.inference.tokenization.texts import TextColumns
from sentmill.jobs.kinds.relevance.pair_head import HEAD_FILE, build_features
from sentmill.jobs.training.calibration import Calibration
from sentmill.jobs.training.frozen_head import EMBEDDING_FRACTION, HeadRows, embed_texts, run_solver
from sentmill.jobs.training.inputs import FitResult, TrainingInputs
from sentmill.jobs.training.regression import Regression


def fit_head(training_inputs: TrainingInputs, device: Device, progress: ProgressReporter) -> FitResult:
    rows = HeadRows(training_inputs)
    texts = TextColumns.from_rows((training_inputs.train + training_inputs.valid).inputs).stack_columns()
    encoder, precision = training_inputs.request.model, training_inputs.spec.precision
    vectors = embed_texts(encoder, texts, precision, device, progress.select_range(0, EMBEDDING_FRACTION))
    regression = run_solver(lambda: Regression(build_features(vectors)), progress)
    fit = run_solver(lambda: rows.fit_fold_heads([regression] * len(rows.folds)), progress)
    head = run_solver(lambda: rows.fit_final_head(regression, fit), progress)

    def save(directory: Path, calibration: Calibration) -> None:
        training_inputs.base.copy_to(directory)
        weight, bias = calibration.fold_into(*head)
        save_file({"weight": np.ascontiguousarray(weight), "bias": bias}, directory / HEAD_FILE)

    return FitResult(
        fit.logits, save, rows.describe_fit(fit), rows.is_refitted, rows.held_out, is_encoder_trained=False
    )
