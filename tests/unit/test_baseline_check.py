"""The baseline check accepts useful models and refuses those whose scores are unrelated to the labels."""

from itertools import permutations

import numpy as np
import pytest
from scipy.stats import spearmanr
from sklearn.metrics import roc_auc_score

from sentmill.jobs.data.examples import NOT_RELEVANT, RELEVANT, Examples
from sentmill.jobs.metrics import baseline
from sentmill.jobs.metrics.baseline import describe_baseline_failure, measure_rank_correlation
from sentmill.jobs.metrics.correlation import measure_ratings
from sentmill.jobs.training.calibration import estimate_metrics


def simulate_validation(task, seed, shift, row_count=300):
    """Return the validation metrics of a useful model, with the labels shifted by `shift` rows."""
    rng = np.random.default_rng(seed)
    names = [NOT_RELEVANT, RELEVANT] if task == "pairs" else ["a", "b", "c"]
    if task == "multi_label":
        truth = rng.random((row_count, 3)) < 0.05
    else:
        priors = {"pairs": [0.95, 0.05], "topics": [0.34, 0.33, 0.33], "imbalanced_topics": [0.9, 0.05, 0.05]}[task]
        truth = np.eye(len(names), dtype=bool)[rng.choice(len(names), row_count, p=priors)]
    logits = 2 * truth + rng.normal(size=truth.shape) + np.log(truth.mean(0)) / 2
    labels = [tuple(np.array(names)[row].tolist()) for row in np.roll(truth, shift, 0)]
    examples = Examples([(f"text {row}",) for row in range(row_count)], labels)
    return estimate_metrics(logits, examples, names, task == "multi_label", RELEVANT if task == "pairs" else None)


@pytest.mark.parametrize("task", ["topics", "imbalanced_topics", "pairs", "multi_label"])
def test_a_useful_model_passes_and_shifted_labels_fail(task):
    for seed in range(4):
        assert describe_baseline_failure(simulate_validation(task, seed, shift=0)) is None
        assert describe_baseline_failure(simulate_validation(task, seed, shift=1))


def test_an_accuracy_above_the_majority_by_chance_fails():
    runs = (simulate_validation("topics", seed, shift=1) for seed in range(50))
    metrics = next(run for run in runs if run["accuracy"] > run["majority_baseline"]["accuracy"])
    assert "chance" in describe_baseline_failure(metrics)


def test_ratings_on_the_wrong_scale_fail_despite_their_correlation():
    ratings = np.arange(20.0)
    examples = Examples([(str(row), "b") for row in range(20)], [(str(rating),) for rating in ratings])
    assert describe_baseline_failure(measure_ratings(ratings + 1, examples, True)) is None
    assert "mean rating gives 33.2500" in describe_baseline_failure(measure_ratings(ratings + 6, examples, True))


def test_the_correlation_equals_the_standard_measures():
    scores, noise = np.random.default_rng(0).normal(size=(2, 200, 1))
    ratings = scores + noise
    expected = [2 * roc_auc_score(ratings > 1, scores) - 1, spearmanr(scores, ratings).statistic]
    measured = [measure_rank_correlation(scores, targets)["rank_correlation"] for targets in (ratings > 1, ratings)]
    assert measured == pytest.approx(expected, abs=1e-5)


def test_the_standard_error_is_that_of_all_permutations(monkeypatch):
    monkeypatch.setattr(baseline, "_CORRELATION_LIMITS", (0, np.inf))
    scores, targets = np.random.default_rng(0).normal(size=(5, 3)), np.eye(3)[[0, 0, 1, 1, 2]]
    checks = [measure_rank_correlation(scores, targets[list(order)]) for order in permutations(range(5))]
    assert checks[0]["required"] == pytest.approx(3 * np.std([check["rank_correlation"] for check in checks]), abs=1e-4)
