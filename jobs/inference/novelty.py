"""Novelty: the distance from a classifier's features to its nearest prototype, as a quantile of held-out rows."""

import numpy as np

from sentmill.jobs.inference.pooling import normalize_vectors
from sentmill.jobs.inference.weights import Floats
from sentmill.jobs.models.validation_profile import ValidationProfile

_BLOCK_ROWS = 4096
# The largest distance between a unit vector and a mean of unit vectors.
_MAX_DISTANCE = 2.0


def compute_distances(features: Floats, prototypes: Floats) -> Floats:
    """Return the Euclidean distance from each normalized row of `features` to its nearest prototype."""
    squared_distances = np.empty(len(features), np.float32)
    offsets = np.square(prototypes).sum(1) / 2
    for start in range(0, len(features), _BLOCK_ROWS):
        similarities = normalize_vectors(features[start : start + _BLOCK_ROWS]) @ prototypes.T
        similarities -= offsets
        squared_distances[start : start + _BLOCK_ROWS] = 1 - 2 * similarities.max(
            1, initial=1 / 2 - _MAX_DISTANCE**2 / 2
        )
    return np.sqrt(np.maximum(squared_distances, 0))


def compute_novelty(features: Floats, profile: ValidationProfile) -> Floats:
    """Return one column: the fraction of the held-out rows that are closer to the training rows than each row is.

    The value is interpolated, and keeps rising beyond the farthest held-out row, so that such rows stay in order.
    """
    knots = np.concatenate([[0], profile.distances, [_MAX_DISTANCE]])
    novelty = np.interp(compute_distances(features, profile.prototypes), knots, np.linspace(0, 1, len(knots)))
    return novelty.astype(np.float32)[:, None]
