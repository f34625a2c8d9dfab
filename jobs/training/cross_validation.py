"""Choose a regression's regularization on held-out rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize_scalar
from scipy.special import log_expit, log_softmax

from sentmill.jobs.inference.weights import Floats
from sentmill.jobs.training.regression import Head, Regression

# Inverse regularization strengths. The stronger penalties are tried only if the first of the others is the best.
_WEAKER_PENALTIES, _STRONGER_PENALTIES = (2.0, 8.0, 32.0, 128.0, 512.0), (0.5, 0.125)
_DEFAULT_INVERSE_REGULARIZATION = 32.0
# Another penalty must raise the held-out log-likelihood by this many nats.
_MIN_IMPROVEMENT = 1.0


class Fold(NamedTuple):
    train_rows: NDArray[np.int_]
    held_out_rows: NDArray[np.int_]


@dataclass(frozen=True)
class ValidatedFit:
    inverse_regularization: float
    # One for each fold.
    heads: list[Head]
    # Of the folds' held-out rows, in the order of the folds.
    logits: Floats


def build_folds(fold_ids: NDArray[np.int_]) -> list[Fold]:
    """Return a fold for each id. Rows with the id -1 are training rows in all folds."""
    return [
        Fold(np.flatnonzero(fold_ids != fold_id), np.flatnonzero(fold_ids == fold_id))
        for fold_id in np.unique(fold_ids[fold_ids >= 0])
    ]


def list_held_out_rows(folds: Sequence[Fold]) -> NDArray[np.int_]:
    return np.concatenate([np.zeros(0, int), *(fold.held_out_rows for fold in folds)])


def compute_held_out_logits(regressions: Sequence[Regression], folds: Sequence[Fold], heads: Sequence[Head]) -> Floats:
    return np.concatenate(
        [
            head.compute_logits(regression.features[fold.held_out_rows])
            for regression, fold, head in zip(regressions, folds, heads, strict=True)
        ]
    )


def choose_regularization(regressions: Sequence[Regression], targets: Floats, folds: Sequence[Fold]) -> ValidatedFit:
    """Change the penalty while the held-out log-likelihood rises. `regressions` has one entry for each fold."""
    best = ValidatedFit(_DEFAULT_INVERSE_REGULARIZATION, [], targets[:0])
    best_score, truth = -np.inf, targets[list_held_out_rows(folds)] > 0
    for path in (_WEAKER_PENALTIES, _STRONGER_PENALTIES) if folds else ():
        for inverse_regularization in path:
            heads = [
                regression.fit(fold.train_rows, targets[fold.train_rows], inverse_regularization, initial)
                for regression, fold, initial in zip_longest(regressions, folds, best.heads)
            ]
            logits = compute_held_out_logits(regressions, folds, heads)
            _, score = fit_logit_scale(logits, truth, regressions[0].multi_label)
            if score <= best_score + _MIN_IMPROVEMENT:
                break
            best, best_score = ValidatedFit(inverse_regularization, heads, logits), score
        if best.inverse_regularization != path[0]:
            break
    return best


def fit_logit_scale(logits: Floats, truth: NDArray[np.bool_], multi_label: bool = False) -> tuple[float, float]:
    """Return the factor of `logits` that maximizes the log-likelihood, under a prior near 1, and that maximum."""

    def compute_cost(log_scale: float) -> float:
        scaled = logits * np.float32(np.exp(log_scale))
        return 2 * log_scale**2 - _compute_log_likelihoods(scaled, truth, multi_label).sum(dtype=float)

    result = minimize_scalar(compute_cost, bounds=(-3, 3), options={"xatol": 0.01})
    return float(np.exp(result.x)), -float(result.fun)


def is_significantly_worse(logits: Floats, other_logits: Floats, truth: NDArray[np.bool_], multi_label: bool) -> bool:
    """Return whether the calibrated log-likelihood of `logits` is the lower one by more than a standard error."""
    first, second = (
        _compute_log_likelihoods(values * fit_logit_scale(values, truth, multi_label)[0], truth, multi_label)
        for values in (logits, other_logits)
    )
    return bool((second - first).mean() > (second - first).std() / np.sqrt(len(truth)))


def _compute_log_likelihoods(logits: Floats, truth: NDArray[np.bool_], multi_label: bool) -> Floats:
    return log_expit(np.where(truth, logits, -logits)).sum(1) if multi_label else log_softmax(logits, 1)[truth]
