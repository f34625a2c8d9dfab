import numpy as np
import pytest
from scipy.stats import binom
from sklearn.metrics import ndcg_score

from sentmill.jobs.metrics.classification import compare_classifiers, compute_classification_metrics
from tests.unit.test_metrics import create_pairs, create_predictions

QUERY_COUNT, PASSAGE_COUNT = 200, 25
QUERIES = np.repeat(np.arange(QUERY_COUNT), PASSAGE_COUNT).tolist()


def generate_rankings():
    rng = np.random.default_rng(0)
    truth = rng.random((QUERY_COUNT, PASSAGE_COUNT)) < rng.random((QUERY_COUNT, 1)) ** 2
    return truth, 0.1 * truth + 0.9 * rng.random(truth.shape), rng.random(truth.shape)


def test_ndcg_and_precision_at_1_match_their_references():
    truth, scores, _ = generate_rankings()
    metrics = compute_classification_metrics(create_predictions(scores.ravel()), create_pairs(truth.ravel(), QUERIES))
    truth, scores = truth[truth.any(1)], scores[truth.any(1)]
    assert metrics["queries"] == len(truth) < QUERY_COUNT
    assert metrics["ndcg_at_10"] == pytest.approx(ndcg_score(truth, scores, k=10), abs=1e-6)
    precision = truth[np.arange(len(truth)), scores.argmax(1)].mean()
    assert metrics["precision_at_1"] == pytest.approx(precision, abs=1e-6)
    expected_interval = np.array(binom.interval(0.95, len(truth), precision)) / len(truth)
    assert metrics["intervals"]["precision_at_1"] == pytest.approx(expected_interval, abs=0.012)


def test_ties_get_no_credit():
    metrics = compute_classification_metrics(create_predictions([0.5, 0.5]), create_pairs([1, 0], [1, 1]))
    assert (metrics["precision_at_1"], metrics["ndcg_at_10"]) == (0, pytest.approx(1 / np.log2(3), abs=1e-6))


def test_a_comparison_bounds_the_ranking_differences():
    truth, *scores = generate_rankings()
    examples, variants = create_pairs(truth.ravel(), QUERIES), [create_predictions(values.ravel()) for values in scores]
    candidate, baseline = (compute_classification_metrics(variant, examples)["ndcg_at_10"] for variant in variants)
    comparison = compare_classifiers(*variants, examples)
    assert comparison["ndcg_at_10_difference"] == pytest.approx(candidate - baseline, abs=1e-5)
    assert 0 < comparison["ndcg_at_10_interval"][0] < candidate - baseline < comparison["ndcg_at_10_interval"][1]
