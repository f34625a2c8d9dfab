"""Choose uncertain rows that represent many other uncertain rows, by greedy facility location."""

import numpy as np
from numpy.typing import NDArray

from sentmill.jobs.inference.pooling import normalize_vectors
from sentmill.jobs.inference.weights import Floats

# The number of most uncertain rows that are considered, for each row to choose.
CANDIDATES_PER_ROW = 5
# The similarity matrix has the square of this many candidates, so more are split into interleaved partitions.
_MAX_PARTITION_ROWS = 5000
# A candidate represents another by this power of their cosine.
_SIMILARITY_EXPONENT = 4


def choose_candidates(features: Floats, uncertainties: Floats, count: int) -> NDArray[np.int_]:
    """Return the indices of `count` candidates, or of all if they are fewer, the most useful first."""
    vectors = normalize_vectors(features - features.mean(0))
    partition_count = -(-len(vectors) // _MAX_PARTITION_ROWS)
    ranks = np.full(len(vectors), np.inf)
    for start in range(partition_count):
        rows = np.arange(start, len(vectors), partition_count)
        chosen = _cover_greedily(vectors[rows], uncertainties[rows], min(len(rows), -(-count // partition_count)))
        ranks[rows[chosen]] = np.arange(len(chosen))
    return np.argsort(ranks, kind="stable")[:count]


def _cover_greedily(vectors: Floats, weights: Floats, count: int) -> list[int]:
    """Repeatedly pick the row that adds most to the weighted sum of each row's similarity to its nearest pick."""
    similarities = np.maximum(vectors @ vectors.T, 0) ** _SIMILARITY_EXPONENT
    coverage, gains, chosen = np.zeros(len(vectors), np.float32), (similarities @ weights).astype(float), []
    for _ in range(count):
        chosen.append(best := int(gains.argmax()))
        covered = np.flatnonzero(similarities[best] > coverage)
        old, new = coverage[covered, None], similarities[best, covered, None]
        gains -= weights[covered] @ (similarities[covered].clip(old, new) - old)
        coverage[covered], gains[best] = new[:, 0], -np.inf
    return chosen
