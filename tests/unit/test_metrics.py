import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn import metrics as sklearn

from sentmill.jobs.data.examples import NOT_RELEVANT, RELEVANT, Examples
from sentmill.jobs.metrics.classification import Predictions, compare_classifiers, compute_classification_metrics
from sentmill.jobs.training.calibration import estimate_metrics, fit_calibration

NAMES = [NOT_RELEVANT, RELEVANT]


def create_pairs(truth, queries=None):
    inputs = [(f"query {query}", f"passage {row}") for row, query in enumerate(queries or range(len(truth)))]
    return Examples(inputs, [(NAMES[int(label)],) for label in truth])


def create_predictions(scores):
    scores = np.array(scores)
    return Predictions(
        NAMES, np.stack([scores < 0.5, scores >= 0.5], 1), np.stack([1 - scores, scores], 1), positive_label=NAMES[1]
    )


def test_relevance_metrics_match_scikit_learn():
    rng = np.random.default_rng(0)
    scores = rng.random(500).round(1)
    truth = rng.random(500) < scores**2
    metrics = compute_classification_metrics(create_predictions(scores), create_pairs(truth))
    for name in ("accuracy", "precision", "recall", "f1"):
        assert metrics[name] == pytest.approx(getattr(sklearn, f"{name}_score")(truth, scores >= 0.5), abs=1e-6)
    assert metrics["average_precision"] == pytest.approx(sklearn.average_precision_score(truth, scores), abs=1e-6)
    assert metrics["majority_baseline"]["accuracy"] == pytest.approx(1 - truth.mean())
    assert "map" not in metrics


def test_ranking_is_over_the_queries_that_have_an_answer():
    truth, scores = [0, 1, 1, 1, 0, 0, 0], [0.9, 0.8, 0.1, 0.7, 0.7, 0.3, 0.2]
    metrics = compute_classification_metrics(
        create_predictions(scores), create_pairs(truth, queries=[1, 1, 1, 2, 2, 3, 3])
    )
    assert metrics["map"] == pytest.approx(((1 / 2 + 2 / 3) / 2 + 1 / 2) / 2, abs=1e-6)
    assert (metrics["mrr"], metrics["queries"]) == (0.5, 2)


@pytest.mark.parametrize("multi_label", [False, True])
def test_topic_metrics_match_scikit_learn_and_unknown_labels_count_as_wrong(multi_label):
    rng = np.random.default_rng(1)
    names = [*"abcde"]
    truth = rng.random((300, 5)) < 0.3 if multi_label else np.eye(5, dtype=bool)[rng.integers(5, size=300)]
    scores = (0.4 * truth + 0.6 * rng.random(truth.shape))[:, :4]
    predicted = scores > 0.5 if multi_label else scores == scores.max(1, keepdims=True)
    examples = Examples([("text",)] * 300, [tuple(np.array(names)[row]) for row in truth])
    metrics = compute_classification_metrics(Predictions(names[:4], predicted, scores, multi_label), examples)
    predicted = np.pad(predicted, ((0, 0), (0, 1)))
    assert metrics["accuracy"] == pytest.approx(sklearn.accuracy_score(truth, predicted), abs=1e-6)
    for average in ("macro", "micro"):
        assert metrics[f"{average}_f1"] == pytest.approx(sklearn.f1_score(truth, predicted, average=average), abs=1e-6)
    assert metrics["per_class"]["e"]["recall"] == 0


def test_a_comparison_counts_rows_and_bounds_the_difference():
    truth = np.arange(400) % 2
    candidate, baseline = truth.astype(float), truth.astype(float)
    candidate[:10], baseline[10:50] = 1 - candidate[:10], 1 - baseline[10:50]
    metrics = compare_classifiers(create_predictions(candidate), create_predictions(baseline), create_pairs(truth))
    assert (metrics["fixed"], metrics["broken"], metrics["accuracy_difference"]) == (40, 10, 0.075)
    half_width = 1.96 * np.sqrt((50 / 400 - 0.075**2) / 400)
    assert metrics["accuracy_interval"] == pytest.approx([0.075 - half_width, 0.075 + half_width], abs=0.005)


def test_a_difference_is_that_of_the_two_reported_metrics():
    examples = Examples([(f"text {row}",) for row in range(8)], [("a",)] * 4 + [("b",)] * 4)
    candidate, baseline = (
        np.eye(4, dtype=bool)[predicted] for predicted in ([0, 0, 0, 2, 1, 1, 1, 3], [0, 0, 1, 1, 1, 1, 0, 1])
    )
    predictions = [Predictions([*"abcd"], predicted, 1.0 * predicted) for predicted in (candidate, baseline)]
    difference = (
        compute_classification_metrics(predictions[0], examples)["f1"]
        - compute_classification_metrics(predictions[1], examples)["f1"]
    )
    assert compare_classifiers(*predictions, examples)["f1_difference"] == pytest.approx(difference, abs=1e-5)


def test_calibration_corrects_overconfidence_and_a_shifted_prior():
    rng = np.random.default_rng(2)
    true_odds = rng.normal(-2, 2, 20_000)
    truth = rng.random(20_000) < expit(true_odds)
    logits = np.stack([0 * true_odds, 3 * true_odds + 4], 1)
    calibration = fit_calibration(logits, create_pairs(truth).build_indicators(NAMES), pairs=True, multi_label=False)
    predicted, probabilities = calibration.decide(logits, multi_label=False)
    assert abs(probabilities[:, 1] - expit(true_odds)).mean() < 0.01
    best = max(sklearn.f1_score(truth, expit(true_odds) > threshold) for threshold in np.arange(0.1, 0.9, 0.05))
    assert sklearn.f1_score(truth, predicted[:, 1]) > best - 0.005

    true_logits = rng.normal(0, 2, (5000, 4))
    classes = np.array([rng.multinomial(1, row) for row in softmax(true_logits, axis=1)], bool)
    assert fit_calibration(4 * true_logits, classes, False, False).scale == pytest.approx([0.25] * 4, abs=0.02)


def test_the_estimate_is_not_inflated_by_its_own_calibration():
    # Each label has one row, just below the threshold. Only a calibration fitted on that row predicts it.
    names, truth = [*"abcdefghij"], np.eye(10, dtype=bool)
    logits = np.where(truth, -0.1, -8)
    examples = Examples([(f"text {name}",) for name in names], [(name,) for name in names])
    assert np.array_equal(fit_calibration(logits, truth, False, True).decide(logits, True)[0], truth)
    assert estimate_metrics(logits, examples, names, True)["macro_f1"] == 0
