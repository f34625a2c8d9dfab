"""Describe clusters by one unit vector each, so that the highest cosine reproduces their labels."""

import numpy as np

from sentmill.jobs.corpus.vectors import Indices
from sentmill.jobs.inference.pooling import normalize_vectors, softmax
from sentmill.jobs.inference.weights import Floats
from sentmill.jobs.kinds.discovery.clustering import build_memberships

_STEP_COUNT, _LEARNING_RATE = 30, 0.15
# The logit by which a text's own centroid exceeds the mean centroid, on average.
_MEAN_MARGIN = 8
_MAX_DEFINING_TEXTS = 25


def fit_prototypes(vectors: Floats, labels: Indices, centroids: Floats) -> Floats:
    """Move `centroids` by gradient descent on the cross-entropy of `labels`. Return the most accurate iterate."""
    memberships, rows = build_memberships(labels, len(centroids)), np.arange(len(vectors))
    sums, sizes = memberships @ vectors, memberships.sum(1)[:, None]
    prototypes = best = centroids
    cosines, best_accuracy = vectors @ centroids.T, 0.0
    # Encoders differ widely in the spread of their cosines.
    scale = _MEAN_MARGIN / max(float(cosines[rows, labels].mean() - cosines.mean()), 1e-3)
    for _ in range(_STEP_COUNT):
        if (accuracy := np.mean(cosines.argmax(1) == labels)) > best_accuracy:
            best, best_accuracy = prototypes, accuracy
        gradients = (softmax(scale * cosines).T @ vectors - sums) / sizes
        prototypes = normalize_vectors(prototypes - _LEARNING_RATE * gradients)
        cosines = vectors @ prototypes.T
    return best


def select_defining_rows(vectors: Floats, prototype: Floats) -> Indices:
    """Greedily select the rows of `vectors` whose sum has the highest cosine with `prototype` (herding)."""
    total, selected, cosines = np.zeros_like(prototype), list[int](), []
    projections = vectors @ prototype
    for _ in range(min(_MAX_DEFINING_TEXTS, len(vectors))):
        squared_norms = np.maximum(total @ total + 2 * (vectors @ total) + 1, 1e-9)
        candidates = (total @ prototype + projections) / np.sqrt(squared_norms)
        candidates[selected] = -np.inf
        selected.append(int(candidates.argmax()))
        cosines.append(candidates[selected[-1]])
        total = total + vectors[selected[-1]]
    return np.array(selected[: np.argmax(cosines) + 1])
