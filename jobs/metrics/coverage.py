"""Accuracy against coverage, for a classifier that answers only the rows whose confidence reaches a threshold."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from sentmill.jobs.data.examples import Examples
from sentmill.jobs.metrics.classification import Predictions
from sentmill.jobs.models.validation_profile import MIN_ROWS_FOR_ACCURACY, ValidationProfile, choose_min_score
from sentmill.storage.records import Json

Values = NDArray[np.float64]

_LISTED_ACCURACIES = (0.8, 0.9, 0.95, 0.97, 0.98, 0.99)
_MIN_ANSWERED_ROWS = 50
_CURVE_POINTS = 100


def estimate_promised_accuracies(confidences: Values, correctness: Values) -> Values:
    """Return, for each row, a lower estimate of the accuracy on new rows that are at least as confident.

    `correctness` is 0 or 1, or the probability of a correct label. The result is empty if the rows are too few.
    """
    if len(confidences) < MIN_ROWS_FOR_ACCURACY:
        return np.zeros(0)
    row_counts, accuracies = _average_above(confidences, correctness, confidences)
    # The Wilson bound at one standard error. A wider one would leave far more rows unanswered than the promise needs.
    deviations = np.sqrt(accuracies * (1 - accuracies) * row_counts + 1 / 4)
    bounds = (accuracies * row_counts + 1 / 2 - deviations) / (row_counts + 1)
    return np.where(row_counts >= _MIN_ANSWERED_ROWS, bounds, 0)


def measure_coverage(confidences: Values, is_correct: NDArray[np.bool_], profile: ValidationProfile | None) -> Json:
    """Return the curve of [coverage, accuracy], and the result of each listed `--accuracy` on these rows.

    The thresholds are those of `profile`. If it has none, they are fitted on these rows.
    """
    correctness = is_correct.astype(float)
    if profile and len(profile.promised_accuracies):
        reference, source = (profile.confidences, profile.promised_accuracies), "model"
    else:
        reference, source = (confidences, estimate_promised_accuracies(confidences, correctness)), "these rows"

    def measure_thresholds(thresholds: Values) -> list[list[float]]:
        row_counts, accuracies = _average_above(confidences, correctness, thresholds)
        return np.stack([row_counts / len(confidences), accuracies], 1).round(4).tolist()

    promises = {}
    for promised in _LISTED_ACCURACIES:
        if (min_score := choose_min_score(*reference, promised)) is not None and min_score <= confidences.max():
            [(coverage, accuracy)] = measure_thresholds(np.array([min_score]))
            promises[str(promised)] = {"min_score": min_score, "coverage": coverage, "accuracy": accuracy}
    quantiles = np.quantile(confidences, np.linspace(0, 1, _CURVE_POINTS, endpoint=False), method="lower")
    curve = measure_thresholds(np.unique(quantiles)[::-1])
    return {"promises": promises, "thresholds_from": source, "diagnostics": {"curve": curve}}


def measure_predictions(predictions: Predictions, examples: Examples, model_directory: Path) -> Json:
    """Return the metric `accuracy_by_coverage` of the model in `model_directory`, if it is a single-label model."""
    if predictions.multi_label or predictions.positive_label:
        return {}
    is_correct = examples.build_indicators(predictions.names)[predictions.predicted]
    confidences = predictions.probabilities[predictions.predicted].astype(float).round(6)
    return {"accuracy_by_coverage": measure_coverage(confidences, is_correct, ValidationProfile.load(model_directory))}


def _average_above(confidences: Values, values: Values, thresholds: Values) -> tuple[NDArray[np.int64], Values]:
    """Return the count of the rows whose confidence reaches each threshold, and the mean of their `values`."""
    order = np.argsort(-confidences)
    row_counts = np.searchsorted(-confidences[order], -thresholds, side="right")
    return row_counts, values[order].cumsum()[row_counts - 1] / row_counts
