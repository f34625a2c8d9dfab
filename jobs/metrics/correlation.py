"""Relatedness metrics, from predicted scores and true ratings."""

import numpy as np
from scipy.stats import pearsonr, rankdata
from sklearn.metrics import mean_squared_error

from sentmill.jobs.data.examples import Examples
from sentmill.jobs.metrics.classification import Numbers, compute_paired_intervals, round_metrics
from sentmill.storage.records import Json

_MIN_VARIANCE = 1e-20


def measure_ratings(scores: Numbers, examples: Examples, same_scale: bool) -> Json:
    ratings = examples.get_ratings()
    metrics: Json = {
        "pearson": compute_pearson(scores, ratings),
        "spearman": compute_pearson(rankdata(scores), rankdata(ratings)),
    }
    if same_scale:
        metrics |= {"mse": mean_squared_error(ratings, scores), "mean_baseline": {"mse": ratings.var()}}
    return round_metrics(metrics)


def compare_ratings(candidate: Numbers, baseline: Numbers, examples: Examples) -> Json:
    ratings = examples.get_ratings()

    def compute_differences(weights: Numbers) -> dict[str, float]:
        correlations = [_compute_weighted_pearson(scores, ratings, weights) for scores in (candidate, baseline)]
        return {"pearson": correlations[0] - correlations[1]}

    return round_metrics(compute_paired_intervals(compute_differences, examples))


def compute_pearson(first: Numbers, second: Numbers) -> float:
    """Return the Pearson correlation, or 0 if `first` or `second` is constant."""
    values = np.array([first, second], float)
    return float(pearsonr(*values).statistic) if values.var(1).min() > _MIN_VARIANCE else 0.0


def _compute_weighted_pearson(first: Numbers, second: Numbers, weights: Numbers) -> float:
    covariance = np.cov(first, second, aweights=weights, ddof=0)
    variances = covariance.diagonal()
    return float(covariance[0, 1] / np.sqrt(variances.prod())) if variances.min() > _MIN_VARIANCE else 0.0
