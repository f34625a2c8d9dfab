"""Chart data for a job's report, of bounded size: a curve or confusion matrix, and the largest errors."""

from collections import Counter
from collections.abc import Callable

import numpy as np
from sklearn.metrics import precision_recall_curve

from sentmill.jobs.data.examples import Examples, Indicators
from sentmill.jobs.metrics.classification import Numbers, Predictions, list_label_names, round_metrics
from sentmill.storage.records import Json

_CURVE_POINTS, _SCATTER_POINTS, _MAX_MISTAKES, _TEXT_CHARACTERS = 200, 1000, 20, 400

# Returns a row's texts, if the examples do not hold them.
TextReader = Callable[[int], tuple[str, ...]]


def diagnose_labels(predictions: Predictions, examples: Examples, read_texts: TextReader | None = None) -> Json:
    read_texts = read_texts or examples.inputs.__getitem__
    names = list_label_names(examples, predictions)
    truth, predicted = examples.build_indicators(names), predictions.select_decisions(names)
    known_truth, probabilities = truth[:, : len(predictions.names)], predictions.probabilities
    if predictions.multi_label:
        charts: Json = {"pr_curve": _compute_precision_recall_curve(known_truth.ravel(), probabilities.ravel())}
        confidence = np.where(known_truth != predictions.predicted, abs(probabilities - known_truth), 0).max(1)
    else:
        cells = Counter(zip(truth.argmax(1).tolist(), predicted.argmax(1).tolist(), strict=True))
        charts = {"confusion": {"labels": names, "cells": [[*cell, count] for cell, count in sorted(cells.items())]}}
        confidence = probabilities[predictions.predicted]
        if label := predictions.positive_label:
            charts["pr_curve"] = _compute_precision_recall_curve(
                known_truth[:, names.index(label)], probabilities[:, names.index(label)]
            )
    error_indices = np.flatnonzero((truth != predicted).any(1))
    mistakes = [
        _describe_mistake(read_texts(row), ", ".join(examples.labels[row]), ", ".join(np.array(names)[predicted[row]]))
        | {"confidence": round_metrics(confidence[row])}
        for row in error_indices[np.argsort(-confidence[error_indices], kind="stable")][:_MAX_MISTAKES].tolist()
    ]
    return charts | {"mistakes": mistakes}


def diagnose_ratings(
    scores: Numbers, examples: Examples, same_scale: bool, read_texts: TextReader | None = None
) -> Json:
    read_texts = read_texts or examples.inputs.__getitem__
    ratings = examples.get_ratings()
    points = np.stack([ratings, scores], 1).round(3)
    fitted = scores if same_scale or not scores.std() else np.polyval(np.polyfit(scores, ratings, 1), scores)
    error_indices = np.argsort(-abs(fitted - ratings), kind="stable")[:_MAX_MISTAKES].tolist()
    return {
        "scatter": np.random.default_rng(0).permutation(points)[:_SCATTER_POINTS].tolist(),
        "mistakes": [
            _describe_mistake(read_texts(row), *points[row].tolist()) | {"confidence": None} for row in error_indices
        ],
    }


def _describe_mistake(row_texts: tuple[str, ...], true: str | float, predicted: str | float) -> Json:
    texts = [text if len(text) <= _TEXT_CHARACTERS else f"{text[:_TEXT_CHARACTERS]}…" for text in row_texts]
    return {"texts": texts, "true": true, "predicted": predicted}


def _compute_precision_recall_curve(truth: Indicators, scores: Numbers) -> list[list[float]]:
    """Return [recall, precision] points at thresholds spaced evenly over the positive rows."""
    true_scores = np.sort(scores[truth])
    if not len(true_scores):
        return []
    selected = np.unique(true_scores[np.linspace(0, len(true_scores) - 1, _CURVE_POINTS).astype(int)])[::-1]
    precision, recall, thresholds = precision_recall_curve(truth, scores)
    return np.stack([recall, precision], 1)[np.searchsorted(thresholds, selected)].round(4).tolist()
