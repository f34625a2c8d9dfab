"""Learn from unlabeled rows: propagate a head's predictions over a neighbor graph, and refit on them as soft labels."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from sentmill.jobs.corpus.search import search_exact
from sentmill.jobs.inference.device import Device
from sentmill.jobs.inference.pooling import normalize_vectors, softmax
from sentmill.jobs.inference.weights import Floats
from sentmill.jobs.training.cross_validation import (
    ValidatedFit,
    compute_held_out_logits,
    fit_logit_scale,
)
from sentmill.jobs.training.frozen_head import HeadRows
from sentmill.jobs.training.regression import Head, Regression
from sentmill.storage.records import Json

_MAX_ROUNDS = 2
_NEIGHBOR_COUNT = 15
# An edge's weight falls by a factor of e for each such drop in cosine from the row's nearest neighbor.
_EDGE_TEMPERATURE = 0.1
# The relative weight of an edge between rows that are not each other's neighbors.
_ONE_WAY_EDGE_WEIGHT = 0.1
# In each propagation step, the neighbors' fraction of a row's label. The rest is the head's prediction.
_PROPAGATION_STEPS, _NEIGHBOR_FRACTION = 10, 0.9
_SHARPENING_EXPONENT = 2.5
_SINKHORN_ITERATIONS = 5
_PSEUDO_LABEL_WEIGHT, _INVERSE_REGULARIZATION = 0.3, 32.0
# A row is out of scope if its nearest labeled row is farther than for all but this fraction of the labeled rows.
_OUT_OF_SCOPE_QUANTILE = 0.01


@dataclass(frozen=True)
class SelfTrainingResult:
    head: Head
    held_out_logits: Floats
    metadata: Json


class SelfTrainer:
    def __init__(self, features: Floats, targets: Floats, device: Device) -> None:
        """`features` has the rows of `targets`, then the unlabeled rows."""
        self.regression, self._targets, self._device = Regression(features), targets, device
        self._vectors = normalize_vectors(features)
        self._graph = _build_graph(self._vectors, device)

    def run_rounds(
        self, labeled_rows: NDArray[np.int_], head: Head, logit_scale: float, round_count: int
    ) -> tuple[list[Head], int]:
        """Return `head` and the head after each round, and the number of unlabeled rows that are in scope.

        `logit_scale` calibrates `head`. Labeled rows other than `labeled_rows` are not in the graph.
        """
        unlabeled_rows, targets = self._select_in_scope_rows(labeled_rows), self._targets[labeled_rows]
        if not len(unlabeled_rows):
            return [head] * (round_count + 1), 0
        rows, features = np.concatenate([labeled_rows, unlabeled_rows]), self.regression.features[unlabeled_rows]
        edges = self._graph[unlabeled_rows][:, rows]
        transitions = sparse.diags_array(1 / np.maximum(edges.sum(1), 1e-12)) @ edges
        probabilities = softmax(logit_scale * head.compute_logits(features))
        # Fixed for all rounds, or large classes absorb small ones. The labeled rows' proportions may not be the file's.
        class_totals, heads = probabilities.sum(0), [head]
        for _ in range(round_count):
            pseudo_labels = _match_totals(_propagate(transitions, targets > 0, probabilities), class_totals)
            all_targets = np.vstack([targets, _PSEUDO_LABEL_WEIGHT * pseudo_labels])
            heads.append(self.regression.fit(rows, all_targets, _INVERSE_REGULARIZATION, heads[-1]))
            probabilities = softmax(heads[-1].compute_logits(features))
        return heads, len(unlabeled_rows)

    def _select_in_scope_rows(self, labeled_rows: NDArray[np.int_]) -> NDArray[np.int_]:
        labeled, first_row = self._vectors[labeled_rows], len(self._targets)
        # A labeled row's nearest neighbor is itself.
        min_cosine = np.quantile(search_exact(labeled, labeled, 2, self._device).scores[:, 1], _OUT_OF_SCOPE_QUANTILE)
        cosines = search_exact(self._vectors[first_row:], labeled, 1, self._device).scores[:, 0]
        return first_row + np.flatnonzero(cosines >= min_cosine)


def self_train(
    trainer: SelfTrainer, fold_trainers: list[SelfTrainer], rows: HeadRows, fit: ValidatedFit, head: Head
) -> SelfTrainingResult:
    """Improve the supervised `head` for as many rounds, from zero, as give the best held-out accuracy."""
    truth = rows.held_out_truth
    logit_scale = fit_logit_scale(fit.logits, truth)[0]
    logits, round_count, accuracies = [fit.logits] * 2, 1, []
    if rows.folds:
        fold_heads = [
            fold_trainer.run_rounds(fold.train_rows, fold_head, logit_scale, _MAX_ROUNDS)[0]
            for fold_trainer, fold, fold_head in zip(fold_trainers, rows.folds, fit.heads, strict=True)
        ]
        regressions = [fold_trainer.regression for fold_trainer in fold_trainers]
        logits = [compute_held_out_logits(regressions, rows.folds, heads) for heads in zip(*fold_heads, strict=True)]
        accuracies = [float(truth[np.arange(len(truth)), values.argmax(1)].mean().round(6)) for values in logits]
        round_count = max(range(_MAX_ROUNDS, -1, -1), key=accuracies.__getitem__)
    heads, used_count = trainer.run_rounds(rows.final_rows, head, logit_scale, round_count)
    metadata = {"rounds": round_count, "accuracy_by_round": accuracies, "rows": used_count if round_count else 0}
    return SelfTrainingResult(heads[-1], logits[round_count], metadata)


def _build_graph(vectors: Floats, device: Device) -> sparse.csr_array:
    """Return symmetric edge weights between nearest neighbors."""
    indices, scores = (values[:, 1:] for values in search_exact(vectors, vectors, _NEIGHBOR_COUNT + 1, device))
    weights = np.exp((scores - scores[:, :1]) / np.float32(_EDGE_TEMPERATURE))
    offsets = np.arange(len(vectors) + 1) * indices.shape[1]
    graph = sparse.csr_array((weights.ravel(), indices.ravel(), offsets), (len(vectors), len(vectors)))
    return graph.minimum(graph.T) + _ONE_WAY_EDGE_WEIGHT * (graph + graph.T)


def _propagate(transitions: sparse.csr_array, truth: NDArray[np.bool_], probabilities: Floats) -> Floats:
    """Return sharpened scores of the unlabeled rows. The columns of `transitions` start with the labeled rows."""
    scores = probabilities
    for _ in range(_PROPAGATION_STEPS):
        neighbor_scores = transitions @ np.vstack([truth, scores])
        scores = _NEIGHBOR_FRACTION * neighbor_scores + (1 - _NEIGHBOR_FRACTION) * probabilities
    return scores**_SHARPENING_EXPONENT + 1e-12


def _match_totals(scores: Floats, class_totals: Floats) -> Floats:
    """Rescale `scores` to probabilities whose column sums are close to `class_totals`."""
    scores = scores / scores.sum(1, keepdims=True)
    for _ in range(_SINKHORN_ITERATIONS):
        scores *= class_totals / np.maximum(scores.sum(0), 1e-12)
        scores /= scores.sum(1, keepdims=True)
    return scores
