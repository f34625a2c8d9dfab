"""Fit probability calibration and decision thresholds on validation rows."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, log_expit, log_softmax, softmax

from sentmill.jobs.data.examples import Examples, Indicators
from sentmill.jobs.data.splitting import compute_group_ids
from sentmill.jobs.metrics.baseline import measure_rank_correlation
from sentmill.jobs.metrics.classification import Numbers, Predictions, compute_classification_metrics
from sentmill.jobs.metrics.diagnostics import diagnose_labels
from sentmill.storage.records import Json

_FOLD_COUNT = 5
# The weight, in positive rows, of the 0.5 prior on a threshold. It keeps rare labels' thresholds above zero.
_PRIOR_ROWS = 2


@dataclass(frozen=True)
class Calibration:
    """`logits * scale + shift`, which is folded into the model's last layer."""

    scale: Numbers
    shift: Numbers
    # One for relevance, one per label for multi-label topics, and none for argmax classification.
    thresholds: list[float]

    def fold_into(self, weight: Numbers, bias: Numbers) -> tuple[Numbers, Numbers]:
        return (weight * self.scale[:, None]).astype(np.float32), (bias * self.scale + self.shift).astype(np.float32)

    def decide(self, logits: Numbers, multi_label: bool) -> tuple[Indicators, Numbers]:
        logits = logits * self.scale + self.shift
        if multi_label:
            return expit(logits) >= self.thresholds, expit(logits)
        probabilities = softmax(logits, axis=1)
        predicted_indices = (
            (probabilities[:, 1] >= self.thresholds[0]).astype(int) if self.thresholds else logits.argmax(1)
        )
        return np.eye(logits.shape[1], dtype=bool)[predicted_indices], probabilities


def fit_calibration(logits: Numbers, truth: Indicators, pairs: bool, multi_label: bool) -> Calibration:
    """Fit a calibration. Without validation rows, return the identity with thresholds of 0.5."""
    logits, label_count = logits.astype(float), logits.shape[1]
    if multi_label:
        scales, shifts, thresholds = zip(*map(_calibrate_binary, logits.T, truth.T), strict=True)
        return Calibration(np.array(scales), np.array(shifts), list(thresholds))
    if pairs:
        scale, shift, threshold = _calibrate_binary(logits[:, 1] - logits[:, 0], truth[:, 1])
        return Calibration(np.full(2, scale), np.array([0, shift]), [threshold])
    scale, _ = (
        _fit_scale_and_shift(lambda scale, _: log_softmax(logits * scale, axis=1)[truth].sum())
        if len(logits)
        else (1, 0)
    )
    return Calibration(np.full(label_count, scale), np.zeros(label_count), [])


def estimate_metrics(
    logits: Numbers, valid: Examples, labels: list[str], multi_label: bool, positive_label: str | None = None
) -> Json:
    """Return the validation metrics, with the calibration and thresholds cross-validated."""
    truth, pairs = valid.build_indicators(labels), positive_label is not None
    folds = compute_group_ids(valid) % _FOLD_COUNT
    predicted, probabilities = np.zeros(truth.shape, bool), np.zeros(truth.shape)
    for fold in np.unique(folds):
        fold_mask = folds == fold
        calibration = fit_calibration(logits[~fold_mask], truth[~fold_mask], pairs, multi_label)
        predicted[fold_mask], probabilities[fold_mask] = calibration.decide(logits[fold_mask], multi_label)
    predictions = Predictions(labels, predicted, probabilities, multi_label, positive_label)
    return compute_classification_metrics(predictions, valid) | {
        "diagnostics": diagnose_labels(predictions, valid),
        "baseline_check": measure_rank_correlation(logits if multi_label else log_softmax(logits, axis=1), truth),
    }


def _calibrate_binary(logits: Numbers, truth: Indicators) -> tuple[float, float, float]:
    """Return the Platt scale and shift, and the threshold that maximizes F1."""
    if truth.all() or not truth.any():
        return 1, 0, 0.5
    signs = np.where(truth, 1, -1)
    scale, shift = _fit_scale_and_shift(lambda scale, shift: log_expit(signs * (logits * scale + shift)).sum())
    true_positives = truth[np.argsort(-logits)].cumsum()
    best_f1 = (2 * true_positives / (np.arange(1, len(true_positives) + 1) + truth.sum())).max()
    # For calibrated probabilities the best threshold is half the best F1 (Lipton et al., 2014). On a few hundred
    # rows this has much lower variance than the empirically best threshold.
    threshold = (truth.sum() * best_f1 / 2 + _PRIOR_ROWS * 0.5) / (truth.sum() + _PRIOR_ROWS)
    return scale, shift, round(float(threshold), 4)


def _fit_scale_and_shift(log_likelihood: Any) -> tuple[float, float]:
    """Return the MAP scale and shift. The prior keeps them near the identity for small or separable data."""

    def compute_cost(values: Numbers) -> float:
        log_scale, shift = values
        return -log_likelihood(np.exp(log_scale), shift) + 2 * log_scale**2 + shift**2 / 8

    log_scale, shift = minimize(compute_cost, [0.0, 0.0], method="L-BFGS-B", bounds=[(-5, 5), (None, None)]).x
    return float(np.exp(log_scale)), float(shift)
