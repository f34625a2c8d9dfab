"""Classification metrics, from [rows, labels] matrices of true labels, predictions and probabilities."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array
from sklearn.metrics import accuracy_score, average_precision_score, f1_score, precision_recall_fscore_support

from sentmill.jobs.data.examples import Examples, Indicators
from sentmill.jobs.data.splitting import compute_group_ids
from sentmill.jobs.metrics.ranking import RANKING_METRICS, RESAMPLE_COUNT, measure_queries, summarize_queries
from sentmill.storage.records import Json

Numbers = NDArray[np.floating[Any]]

_CALIBRATION_BINS = 15


@dataclass(frozen=True)
class Predictions:
    names: list[str]
    predicted: Indicators
    # For a single-label model only the predicted label's is needed.
    probabilities: Numbers
    multi_label: bool = False
    # For binary classification, the label that precision, recall and the ranking metrics describe.
    positive_label: str | None = None

    def select_decisions(self, names: list[str]) -> Indicators:
        """Return the prediction matrix with one column for each of `names`."""
        columns = dict(zip(self.names, self.predicted.T, strict=True))
        return np.stack([columns.get(name, np.zeros(len(self.predicted), bool)) for name in names], 1)


def compute_classification_metrics(predictions: Predictions, examples: Examples) -> Json:
    """Return the metrics of `predictions`.

    Precision, recall and F1 are those of `positive_label`, or else macro averages over the true classes.
    """
    names = list_label_names(examples, predictions)
    truth, predicted = examples.build_indicators(names), predictions.select_decisions(names)
    metrics = _compute_decision_metrics(truth, predicted, names, predictions.positive_label)
    per_class = metrics.pop("per_class")
    known_truth, probabilities = truth[:, : len(predictions.names)], predictions.probabilities
    if positive_label := predictions.positive_label:
        relevant, relevance = known_truth[:, names.index(positive_label)], probabilities[:, names.index(positive_label)]
        metrics["average_precision"] = compute_average_precision(relevant, relevance)
        metrics |= summarize_queries(_measure_queries(predictions, examples))
        metrics["calibration_error"] = _compute_calibration_error(relevant, relevance)
    elif predictions.multi_label:
        metrics["average_precision"] = compute_mean_average_precision(known_truth, probabilities)
        metrics["calibration_error"] = _compute_calibration_error(known_truth.ravel(), probabilities.ravel())
    else:
        metrics["calibration_error"] = _compute_calibration_error(
            known_truth[predictions.predicted], probabilities[predictions.predicted]
        )
    majority = np.broadcast_to(np.arange(len(names)) == truth.sum(0).argmax(), truth.shape)
    baseline = _compute_decision_metrics(truth, majority, names, predictions.positive_label)
    baseline = {name: baseline[name] for name in ("accuracy", "f1", "macro_f1", "micro_f1")}
    metrics = round_metrics(metrics | {"majority_baseline": baseline, "per_class": per_class})
    return metrics | {"classes_without_rows": [name for name in predictions.names if name not in per_class]}


def compare_classifiers(candidate: Predictions, baseline: Predictions, examples: Examples) -> Json:
    """Return the counts of fixed and broken rows, and paired bootstrap 95% intervals of the differences."""
    names = list_label_names(examples, candidate, baseline)
    truth = examples.build_indicators(names)
    decisions = [variant.select_decisions(names) for variant in (candidate, baseline)]
    is_correct = [find_correct_rows(variant, examples) for variant in (candidate, baseline)]
    class_mask = np.array(names) == candidate.positive_label if candidate.positive_label else np.ones(len(names), bool)
    # Sparse, since a dense [rows, labels] matrix of floats would dominate the memory and the time.
    true_rows = csr_array(truth)[:, class_mask].astype(float)
    predicted_rows = [csr_array(predicted)[:, class_mask].astype(float) for predicted in decisions]
    true_positive_rows = [true_rows * predicted for predicted in predicted_rows]
    changes = 1.0 * is_correct[0] - is_correct[1]

    def compute_differences(weights: Numbers) -> dict[str, float]:
        support = weights @ true_rows
        f1 = [
            _compute_masked_mean(2 * (weights @ hits) / np.maximum(weights @ predicted + support, 1), support > 0)
            for hits, predicted in zip(true_positive_rows, predicted_rows, strict=True)
        ]
        return {"accuracy": weights @ changes / weights.sum(), "f1": f1[0] - f1[1]}

    comparison: Json = {"fixed": int((changes > 0).sum()), "broken": int((changes < 0).sum())}
    comparison |= compute_paired_intervals(compute_differences, examples)
    if candidate.positive_label:
        ranking = summarize_queries(_measure_queries(candidate, examples) - _measure_queries(baseline, examples))
        for name in RANKING_METRICS if ranking else ():
            comparison |= {f"{name}_difference": ranking[name], f"{name}_interval": ranking["intervals"][name]}
    return round_metrics(comparison)


def find_correct_rows(predictions: Predictions, examples: Examples) -> Indicators:
    """Return whether each row's predicted labels are exactly its true ones."""
    names = list_label_names(examples, predictions)
    return np.all(predictions.select_decisions(names) == examples.build_indicators(names), axis=1)


def compute_paired_intervals(compute_differences: Callable[[Numbers], dict[str, float]], examples: Examples) -> Json:
    """Return each metric difference with its 95% bootstrap interval.

    `compute_differences` receives the number of times that each row was sampled.
    """
    # Rows with the same query are correlated, so whole groups are resampled.
    group_ids = compute_group_ids(examples)
    rng, group_count = np.random.default_rng(0), group_ids.max() + 1
    draws = (
        np.bincount(rng.integers(group_count, size=group_count), minlength=group_count) for _ in range(RESAMPLE_COUNT)
    )
    samples = [compute_differences(1.0 * draw_counts[group_ids]) for draw_counts in draws]
    result: Json = {}
    for name, difference in compute_differences(np.ones(len(examples))).items():
        interval = np.quantile([sample[name] for sample in samples], [0.025, 0.975])
        result |= {f"{name}_difference": difference, f"{name}_interval": list(interval)}
    return result


def compute_average_precision(truth: Indicators, scores: Numbers) -> float:
    """Return 0 without a positive row, and NaN if a score is not finite."""
    if not np.isfinite(scores).all():
        return np.nan
    return float(average_precision_score(truth, scores)) if truth.any() else 0.0


def compute_mean_average_precision(truth: Indicators, scores: Numbers) -> float:
    present = np.flatnonzero(truth.any(0))
    return sum(compute_average_precision(truth[:, label], scores[:, label]) for label in present) / max(len(present), 1)


def _compute_decision_metrics(
    truth: Indicators, predicted: Indicators, names: list[str], positive_label: str | None
) -> Json:
    matrices = csr_array(truth), csr_array(predicted)
    precision, recall, f1, support = precision_recall_fscore_support(*matrices, zero_division=0)
    by_class = {"precision": precision, "recall": recall, "f1": f1}
    # The classes must not depend on the predictions, or two models' means would be over different ones.
    present = support > 0
    averaged_mask = np.array(names) == positive_label if positive_label else present
    return {
        "accuracy": accuracy_score(*matrices),
        **{name: _compute_masked_mean(values, averaged_mask) for name, values in by_class.items()},
        "macro_f1": _compute_masked_mean(by_class["f1"], present),
        "micro_f1": f1_score(*matrices, average="micro", zero_division=0),
        "per_class": {
            names[label]: {name: values[label] for name, values in by_class.items()} | {"rows": int(support[label])}
            for label in np.flatnonzero(present).tolist()
        },
    }


def _compute_masked_mean(values: Numbers, mask: Indicators) -> float:
    return float(values[mask].sum() / max(mask.sum(), 1))


def _measure_queries(predictions: Predictions, examples: Examples) -> NDArray[np.float64]:
    assert predictions.positive_label
    truth = examples.build_indicators([predictions.positive_label])[:, 0]
    scores = predictions.probabilities[:, predictions.names.index(predictions.positive_label)]
    return measure_queries(truth, scores, [texts[0] for texts in examples.inputs])


def _compute_calibration_error(truth: Indicators, probabilities: Numbers) -> float:
    """Return the expected calibration error over equal-width probability bins."""
    bins = np.minimum(probabilities * _CALIBRATION_BINS, _CALIBRATION_BINS - 1).astype(int)
    return float(np.abs(np.bincount(bins, probabilities - truth)).sum() / len(truth))


def list_label_names(examples: Examples, *variants: Predictions) -> list[str]:
    """Return the labels of `variants` and `examples`, so that a label unknown to a model counts as an error."""
    return list(
        dict.fromkeys([*(name for variant in variants for name in variant.names), *sorted(examples.count_labels())])
    )


def round_metrics(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: round_metrics(item) for name, item in value.items()}
    if isinstance(value, list):
        return [round_metrics(item) for item in value]
    return value if isinstance(value, int) else round(float(value), 6)
