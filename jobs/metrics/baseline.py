"""Decide whether a trained model beats a constant prediction on its validation rows."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.stats import rankdata

from sentmill.storage.records import Json

# The required rank correlation is this many standard errors, within `_CORRELATION_LIMITS`. The upper limit applies to
# a validation split that is too small for any model to reach significance.
_STANDARD_ERRORS = 3
_CORRELATION_LIMITS = 0.1, 0.5


def measure_rank_correlation(scores: ArrayLike, targets: ArrayLike) -> Json:
    """Return the rank correlation of `scores` with `targets`, and the value that rules out chance.

    Both are [rows, labels]. For one binary column the correlation is 2 * AUROC - 1, and for ratings it is Spearman's.
    The standard error is the exact one under random permutation of the rows of `targets`.
    """
    score_ranks, target_ranks = (
        rankdata(values, axis=0) - (len(values) + 1) / 2 for values in map(np.asarray, (scores, targets))
    )
    row_count = len(score_ranks)
    maximum = float(np.arange(row_count) @ np.sort(target_ranks, axis=0).sum(1)) or 1.0
    variance = ((score_ranks.T @ score_ranks) * (target_ranks.T @ target_ranks)).sum() / max(row_count - 1, 1)
    required = np.clip(_STANDARD_ERRORS * np.sqrt(variance) / maximum, *_CORRELATION_LIMITS)
    correlation = (score_ranks * target_ranks).sum() / maximum
    return {"rank_correlation": round(float(correlation), 6), "required": round(float(required), 6)}


def describe_baseline_failure(metrics: Json) -> str | None:
    """Return why the validation `metrics` do not beat the baseline. Return None if they do, or are absent."""
    if (mean := metrics.get("mean_baseline")) and not metrics["mse"] < mean["mse"]:
        return f"its mse is {metrics['mse']:.4f}, and always predicting the mean rating gives {mean['mse']:.4f}"
    # With a tuned threshold, a useful model of a rare label can have a lower accuracy than the majority class.
    is_argmax = "majority_baseline" in metrics and "average_precision" not in metrics
    if is_argmax and not any(metrics[name] > metrics["majority_baseline"][name] for name in ("accuracy", "macro_f1")):
        return (
            f"its accuracy is {metrics['accuracy']:.4f}, and always predicting the majority class gives "
            f"{metrics['majority_baseline']['accuracy']:.4f}"
        )
    if (base := metrics.get("against", {})).get("ndcg_at_10_interval", [0, 0])[1] < 0:
        return f"its nDCG@10 is {metrics['ndcg_at_10']:.4f}, and that of {base['model']} is {base['ndcg_at_10']:.4f}"
    if (check := metrics.get("baseline_check")) and not check["rank_correlation"] >= check["required"]:
        return (
            f"the rank correlation of its scores with the labels is {check['rank_correlation']:.4f}, and "
            f"{check['required']:.4f} is required to distinguish it from chance"
        )
    return None
