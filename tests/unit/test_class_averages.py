import numpy as np
import pytest
from scipy.stats import spearmanr
from sklearn.metrics import f1_score, precision_score, recall_score

from sentmill.jobs.data.examples import Examples
from sentmill.jobs.data.labels import match_spellings
from sentmill.jobs.metrics.classification import Predictions, compare_classifiers, compute_classification_metrics
from sentmill.jobs.metrics.correlation import measure_ratings
from sentmill.jobs.metrics.notes import describe_coverage


def build_predictions(names, indices):
    predicted = np.eye(len(names), dtype=bool)[indices]
    return Predictions([*names], predicted, 1.0 * predicted)


def test_a_better_model_with_extra_classes_is_reported_as_better():
    truth = np.arange(400) % 2
    examples = Examples([(f"text {row}",) for row in range(400)], [("ab"[label],) for label in truth])
    candidate, baseline = truth.copy(), truth.copy()
    candidate[:4], baseline[4:44] = [2, 3, 2, 3], 1 - truth[4:44]
    predictions = build_predictions("abcd", candidate), build_predictions("ba", 1 - baseline)

    metrics = compute_classification_metrics(predictions[0], examples)
    for name, score in {"precision": precision_score, "recall": recall_score, "f1": f1_score}.items():
        assert metrics[name] == pytest.approx(score(truth, candidate, labels=[0, 1], average="macro"), abs=1e-6)
    assert metrics["macro_f1"] == metrics["f1"]
    assert (list(metrics["per_class"]), metrics["classes_without_rows"]) == (["a", "b"], ["c", "d"])
    assert describe_coverage(metrics)[0].endswith(": c, d.")

    comparison = compare_classifiers(*predictions, examples)
    assert comparison["f1_difference"] == pytest.approx(metrics["f1"] - 0.9, abs=1e-5)
    low, high = comparison["f1_interval"]
    assert 0.05 < low < comparison["f1_difference"] < high < 0.14


def test_a_label_without_rows_does_not_lower_a_multi_label_mean():
    examples = Examples([("one",), ("two",)], [("a", "b"), ("a",)])
    predicted = np.array([[1, 1, 0], [1, 0, 1]], bool)
    metrics = compute_classification_metrics(
        Predictions([*"abc"], predicted, 1.0 * predicted, multi_label=True), examples
    )
    assert (metrics["macro_f1"], metrics["accuracy"]) == (1, 0.5)
    assert metrics["micro_f1"] == pytest.approx(6 / 7, abs=1e-6)


def test_labels_of_two_models_match_in_any_case_and_stay_distinct():
    assert match_spellings(["BILLING", "other"], ["Billing"]) == ["Billing", "other"]
    assert match_spellings(["us", "US"], ["US"]) == ["us", "US"]


def test_spearman_averages_tied_ranks():
    scores, ratings = np.random.default_rng(0).integers(5, size=(2, 50)).astype(float)
    examples = Examples([("a", "b")] * 50, [(str(rating),) for rating in ratings])
    expected = spearmanr(scores, ratings).statistic
    assert measure_ratings(scores, examples, True)["spearman"] == pytest.approx(expected, abs=1e-6)
