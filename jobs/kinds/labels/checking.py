"""Predict each row's label from the other rows, in a way that wrong labels among those hardly affect."""

from itertools import zip_longest

import numpy as np
from numpy.typing import NDArray

from sentmill.jobs.corpus.search import search_exact
from sentmill.jobs.data.examples import Indicators
from sentmill.jobs.inference.device import Device
from sentmill.jobs.inference.pooling import sigmoid, softmax
from sentmill.jobs.inference.weights import Floats
from sentmill.jobs.training.cross_validation import build_folds, fit_logit_scale
from sentmill.jobs.training.regression import Head, Regression

# The first fit sees every label at full weight, so it has the stronger penalty.
_FIRST_INVERSE_REGULARIZATION, _SECOND_INVERSE_REGULARIZATION = 8.0, 32.0
# The prior probability that a label is wrong.
_ERROR_RATE = 0.05
_NEIGHBOR_COUNT = 20
# A neighbor's vote falls by a factor of e for each such drop in cosine from the nearest one.
_VOTE_TEMPERATURE = 0.07
# Added to each label's fraction of the votes, so that the neighbors cannot rule a label out.
_VOTE_SMOOTHING = 0.03


class LabelPredictor:
    """The product of a cross-validated logistic regression and the neighbors' votes, over reference rows.

    The references are distinct pairs of text and label. Both parts weigh a reference by the probability that its label
    is right, which a first regression estimates.
    """

    def __init__(
        self, vectors: Floats, truth: Indicators, fold_ids: NDArray[np.int_], multi_label: bool, device: Device
    ) -> None:
        self._vectors, self._truth, self._fold_ids = vectors, truth, fold_ids
        self._multi_label, self._device = multi_label, device
        self._regression = Regression(vectors, multi_label)
        self._heads: list[Head] = []
        self._weights = np.ones(len(vectors), np.float32)
        self._fit_heads(_FIRST_INVERSE_REGULARIZATION)
        if not multi_label:  # There a row can be wrong in one label and right in the others.
            logits = self._compute_head_logits(vectors, fold_ids)
            given = softmax(fit_logit_scale(logits, truth)[0] * logits)[truth]
            right, wrong = (1 - _ERROR_RATE) * given, _ERROR_RATE / (truth.shape[1] - 1) * (1 - given)
            self._weights = right / (right + wrong)
        self._fit_heads(_SECOND_INVERSE_REGULARIZATION)
        self._scale = fit_logit_scale(self._compute_logits(vectors, np.arange(len(vectors))), truth, multi_label)[0]

    def predict(self, vectors: Floats, references: NDArray[np.int_]) -> Floats:
        """Return the labels' probabilities. `references` is each row's own reference, which is left out, or -1."""
        return (sigmoid if self._multi_label else softmax)(self._scale * self._compute_logits(vectors, references))

    def _fit_heads(self, inverse_regularization: float) -> None:
        folds, targets = build_folds(self._fold_ids), self._truth * self._weights[:, None]
        self._heads = [
            self._regression.fit(fold.train_rows, targets[fold.train_rows], inverse_regularization, initial)
            for fold, initial in zip_longest(folds, self._heads)
        ]

    def _compute_head_logits(self, vectors: Floats, fold_ids: NDArray[np.int_]) -> Floats:
        """Apply the head that has not seen each row's fold. A row without a fold gets the mean of all heads."""
        mean_head = Head(*(np.mean(arrays, 0) for arrays in zip(*self._heads, strict=True)))
        logits = np.empty((len(vectors), self._truth.shape[1]), np.float32)
        for fold_id, head in enumerate([mean_head, *self._heads], start=-1):
            logits[fold_ids == fold_id] = head.compute_logits(vectors[fold_ids == fold_id])
        return logits

    def _compute_logits(self, vectors: Floats, references: NDArray[np.int_]) -> Floats:
        logits = self._compute_head_logits(vectors, np.where(references < 0, -1, self._fold_ids[references]))
        neighbors, cosines = search_exact(vectors, self._vectors, _NEIGHBOR_COUNT + 1, self._device)
        cosines = np.where(neighbors == references[:, None], -np.inf, cosines)
        weights = np.exp((cosines - cosines.max(1, keepdims=True)) / _VOTE_TEMPERATURE) * self._weights[neighbors]
        weights /= np.maximum(weights.sum(1, keepdims=True), 1e-30)
        votes = np.zeros_like(logits)
        for column, column_weights in zip(neighbors.T, weights.T, strict=True):
            votes += self._truth[column] * column_weights[:, None]
        logits += np.log(votes + _VOTE_SMOOTHING)
        return logits - np.log(1 - votes + _VOTE_SMOOTHING) if self._multi_label else logits
