import numpy as np
import pytest

from sentmill.jobs.metrics.coverage import estimate_promised_accuracies, measure_coverage
from sentmill.jobs.models.validation_profile import choose_min_score


def choose_threshold(confidences, is_correct, accuracy):
    return choose_min_score(confidences, estimate_promised_accuracies(confidences, 1.0 * is_correct), accuracy)


@pytest.mark.parametrize("exponent", [0.5, 1, 2], ids=["underconfident", "calibrated", "overconfident"])
@pytest.mark.parametrize("accuracy", [0.95, 0.98])
def test_a_threshold_keeps_its_promise_on_new_rows(exponent, accuracy):
    rng = np.random.default_rng(0)
    new_confidences, errors = rng.beta(2, 0.4, 100_000), []
    for confidences in rng.beta(2, 0.4, (20, 1500)):
        threshold = choose_threshold(confidences, rng.random(1500) < confidences**exponent, accuracy)
        errors.append((new_confidences[new_confidences >= threshold] ** exponent).mean() - accuracy)
    assert 0 < np.mean(errors) < 0.01
    assert np.mean(np.array(errors) > -0.01) >= 0.9


def test_a_promise_needs_evidence():
    confidences, is_correct = np.linspace(0.9, 1, 1000), np.ones(1000, bool)
    assert choose_threshold(confidences, is_correct, 0.99) == 0.9
    assert choose_threshold(confidences[:99], is_correct[:99], 0.8) is None
    assert choose_threshold(confidences[:100], is_correct[:100], 0.995) is None
    assert choose_threshold(confidences, np.arange(1000) % 10 > 0, 0.95) is None


def test_tied_confidences_are_answered_together():
    confidences, is_correct = np.repeat([1.0, 0.5], 200), np.arange(400) < 300
    coverage = measure_coverage(confidences, is_correct, None)
    assert coverage["diagnostics"]["curve"] == [[0.5, 1], [1, 0.75]]
    assert coverage["promises"]["0.95"] == {"min_score": 1, "coverage": 0.5, "accuracy": 1}
    assert coverage["thresholds_from"] == "these rows"
