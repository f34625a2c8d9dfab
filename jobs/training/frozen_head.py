"""The parts that the logistic regressions over a sentence encoder share."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from sentmill.jobs.core.calls import LocalModel
from sentmill.jobs.core.progress import ProgressReporter
from sentmill.jobs.data.examples import Examples
from sentmill.jobs.data.splitting import assign_folds
from sentmill.jobs.inference.device import Device
from sentmill.jobs.inference.model import Model
from sentmill.jobs.inference.tokenization.texts import Input
from sentmill.jobs.inference.weights import Floats
from sentmill.jobs.training.cross_validation import ValidatedFit, build_folds, choose_regularization, list_held_out_rows
from sentmill.jobs.training.heartbeat import run_with_heartbeats
from sentmill.jobs.training.inputs import TrainingInputs
from sentmill.jobs.training.regression import Head, Regression
from sentmill.storage.records import Json

Result = TypeVar("Result")
# The fraction of the step's progress that embedding takes.
EMBEDDING_FRACTION = 0.8


class HeadRows:
    """The labeled rows, and which of them are held out and fitted.

    After them come the rows of `extra`, which are always fitted and never held out.
    """

    def __init__(self, training_inputs: TrainingInputs, extra: Examples | None = None) -> None:
        spec, train, valid = training_inputs.spec, training_inputs.train, training_inputs.valid
        extra = extra or Examples([], [])
        examples = train + valid + extra
        fold_ids = np.repeat([-1, 0, -1], [len(train), len(valid), len(extra)])
        fold_count = training_inputs.request.plan.data.get("folds", 0)
        self.is_cross_validated = fold_count > 0
        if self.is_cross_validated:
            fold_ids[: len(train)] = assign_folds(train, spec.seed)
            fold_ids[fold_ids >= fold_count] = -1
        self.folds = build_folds(fold_ids)
        self.held_out = examples.take(list_held_out_rows(self.folds).tolist())
        # Rows that the job held out itself are fitted too, once they have chosen the penalty.
        self.is_refitted = bool(self.folds) and spec.valid is None
        self.final_rows: NDArray[np.int_] = np.flatnonzero((fold_ids < 0) | self.is_refitted)
        self.targets = examples.build_indicators(training_inputs.labels).astype(np.float32)
        self.multi_label = training_inputs.multi_label
        self.held_out_truth = self.targets[list_held_out_rows(self.folds)] > 0
        if spec.imbalance == "weights":
            counts = np.maximum(self.targets[: len(train)].sum(0), 1)
            self.targets *= np.maximum(len(train) / counts - 1, 1) if self.multi_label else counts.mean() / counts

    def fit_fold_heads(self, regressions: Sequence[Regression]) -> ValidatedFit:
        """Fit the head of each fold with its entry of `regressions`."""
        return choose_regularization(regressions, self.targets, self.folds)

    def fit_final_head(self, regression: Regression, fit: ValidatedFit) -> Head:
        initial, targets = next(iter(fit.heads), None), self.targets[self.final_rows]
        return regression.fit(self.final_rows, targets, fit.inverse_regularization, initial)

    def describe_fit(self, fit: ValidatedFit) -> Json:
        return {"inverse_penalty": fit.inverse_regularization, "refitted_on_all_rows": self.is_refitted}


def embed_texts(
    encoder: LocalModel, texts: Sequence[Input], precision: str, device: Device, progress: ProgressReporter
) -> Floats:
    """Return the vector of each text, which is NaN if `encoder` finds no token in it."""
    model = Model(encoder.directory, encoder.cache_directory, device)
    model.model_config.settings.pop("truncate_dim", None)  # A saved classifier does not truncate its vectors.
    return model.run(texts, model.choose_feature_precision(precision), "chunks", progress=progress).values


def run_solver(function: Callable[[], Result], progress: ProgressReporter) -> Result:
    # NumPy and SciPy each have a BLAS thread pool. L-BFGS alternates between them, and the idle one busy-waits.
    with threadpool_limits(1, "blas"):
        return run_with_heartbeats(function, progress)
