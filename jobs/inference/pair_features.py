"""Features of a pair of sentence vectors (Kiros et al., 2015), for heads over a frozen encoder."""

from typing import Any

import numpy as np

from sentmill.jobs.inference.pooling import normalize_vectors
from sentmill.jobs.inference.weights import Floats


def standardize_vectors(vectors: Floats) -> Floats:
    """Scale `vectors` so that their components have a root mean square of 1."""
    return normalize_vectors(vectors) * np.float32(np.sqrt(vectors.shape[1]))


def compute_pair_features(first: Any, second: Any, library: Any) -> Any:
    """Return the element-wise product and absolute difference. `library` is numpy or torch."""
    return library.concatenate([first * second, abs(first - second)], 1)
