import numpy as np
import pytest

from sentmill.jobs.metrics.drift import compare_fractions, compare_tails

FRACTIONS = np.random.default_rng(0).dirichlet(np.full(77, 5))


@pytest.mark.parametrize("validation_rows", [60, 1000])
@pytest.mark.parametrize("job_rows", [1, 30, 1_000_000])
def test_sampling_noise_is_not_drift(validation_rows, job_rows):
    rng, sizes = np.random.default_rng(1), (validation_rows, job_rows)
    distributions = [FRACTIONS] + [[0.9, 0.1], [0.6, 0.3, 0.099, 0.001]] * 20
    alarms = [compare_fractions(*(rng.multinomial(size, values) for size in sizes))[0] for values in distributions]
    assert sum(alarms) <= 1  # Each has a probability of at most 0.002.
    tail_count = validation_rows // 20
    for rate in rng.beta(tail_count, validation_rows + 1 - tail_count, 30):  # The rate beyond an order statistic.
        assert not compare_tails(tail_count, validation_rows, rng.binomial(job_rows, rate), job_rows)["drifted"]


def test_a_small_but_significant_change_is_not_drift():
    assert not compare_tails(5000, 100_000, 80_000, 1_000_000)["drifted"]
    assert not compare_fractions(np.array([50_000, 50_000]), np.array([560_000, 440_000]))[0]


@pytest.mark.parametrize(("job_count", "job_rows"), [(10, 30), (130, 1000), (130_000, 1_000_000)])
def test_a_heavier_tail_is_drift_and_a_lighter_one_is_not(job_count, job_rows):
    assert compare_tails(50, 1000, job_count, job_rows)["drifted"]
    assert not compare_tails(50, 1000, 0, job_rows)["drifted"]


@pytest.mark.parametrize(("job_rows", "added_fraction"), [(30, 0.5), (1000, 0.1), (1_000_000, 0.07)])
def test_a_surge_of_one_topic_is_drift(job_rows, added_fraction):
    rng, fractions = np.random.default_rng(2), FRACTIONS * (1 - added_fraction)
    fractions[3] += added_fraction
    has_drifted, mask = compare_fractions(rng.multinomial(1000, FRACTIONS), rng.multinomial(job_rows, fractions))
    assert has_drifted
    assert np.flatnonzero(mask).tolist() == [3]


def test_many_small_changes_add_up_to_drift():
    has_drifted, mask = compare_fractions(np.full(150, 10), np.repeat([0, 20], 75))
    assert has_drifted
    assert not mask.any()
