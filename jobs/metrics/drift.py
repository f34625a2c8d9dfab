"""Compare the results of a scoring job with those of the model's validation rows.

A change counts as drift if it is both large and significant. Size alone would flag the sampling noise of 30 rows, and
significance alone any million rows. Sizes are Cohen's h, and null distributions are simulated for both row counts.
"""

import numpy as np
from numpy.typing import NDArray

from sentmill.storage.records import Json

Counts = NDArray[np.int64]

# The fraction of the validation rows that counts as unconfident, or as novel.
TAIL_FRACTION = 0.05
_FALSE_ALARM_RATE = 0.001
_SIMULATION_COUNT = 5000
# From 5% to 12% of the rows, from 1% to 5%, or from 50% to 62%.
_MIN_EFFECT = 0.25
_MIN_OVERALL_EFFECT = 0.5


def compare_tails(validation_count: int, validation_rows: int, job_count: int, job_rows: int) -> Json:
    """Return the fractions of rows beyond a cut-off, and whether the job's has risen."""
    expected, observed = validation_count / validation_rows, job_count / job_rows
    rng = np.random.default_rng(0)
    rates = rng.beta(validation_count + 1, validation_rows - validation_count + 1, _SIMULATION_COUNT)
    is_significant = (rng.binomial(job_rows, rates) >= job_count).mean() <= _FALSE_ALARM_RATE
    is_large = _compute_angles(np.array(observed)) - _compute_angles(np.array(expected)) >= _MIN_EFFECT
    return {"validation": round(expected, 4), "job": round(observed, 4), "drifted": bool(is_significant and is_large)}


def compare_fractions(validation_counts: Counts, job_counts: Counts) -> tuple[bool, NDArray[np.bool_]]:
    """Return whether the distribution has drifted, and the mask of the categories that have drifted by themselves."""
    rng = np.random.default_rng(0)
    totals = int(validation_counts.sum()), int(job_counts.sum())
    # A permutation test: the pooled rows are split at random into two sets of the same sizes.
    pooled = validation_counts + job_counts
    permuted = rng.multivariate_hypergeometric(pooled, totals[0], _SIMULATION_COUNT)
    noise, overall_noise = _compute_effects(permuted / totals[0], (pooled - permuted) / totals[1])
    effects, overall_effect = _compute_effects(validation_counts / totals[0], job_counts / totals[1])
    is_drifted = (effects >= _MIN_EFFECT) & (effects > np.quantile(noise.max(1), 1 - _FALSE_ALARM_RATE))
    is_significant = overall_effect > np.quantile(overall_noise, 1 - _FALSE_ALARM_RATE)
    is_large = overall_effect**2 - np.square(overall_noise).mean() >= _MIN_OVERALL_EFFECT**2
    return bool(is_drifted.any() or (is_significant and is_large)), is_drifted


def _compute_effects(
    expected: NDArray[np.float64], observed: NDArray[np.float64]
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return Cohen's h for each category, and its generalization to all: twice the Bhattacharyya angle."""
    overall = 2 * np.arccos(np.sqrt(expected * observed).sum(-1).clip(0, 1))
    return abs(_compute_angles(observed) - _compute_angles(expected)), overall


def _compute_angles(fractions: NDArray[np.float64]) -> NDArray[np.float64]:
    return 2 * np.arcsin(np.sqrt(fractions))
