"""A trained head over two sentence vectors: a distribution over the scale's levels, and its expectation."""

from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from sentmill.jobs.inference.pair_features import compute_pair_features, standardize_vectors
from sentmill.jobs.inference.pooling import softmax
from sentmill.jobs.inference.weights import Floats

HEAD_FILE = "relatedness.safetensors"
LAYERS = ("first", "second", "output")
# Small enough for a block's features to fit in the CPU cache.
_BLOCK_ROWS = 256


class RelatednessHead:
    def __init__(self, directory: Path) -> None:
        self._weights = load_file(directory / HEAD_FILE)

    def __call__(self, first: Floats, second: Floats) -> Floats:
        blocks = (slice(start, start + _BLOCK_ROWS) for start in range(0, len(first), _BLOCK_ROWS))
        return np.concatenate([self._compute_expectation(first[block], second[block]) for block in blocks])

    def _compute_expectation(self, first: Floats, second: Floats) -> Floats:
        values = compute_pair_features(standardize_vectors(first), standardize_vectors(second), np)
        for layer in LAYERS:
            values = values @ self._weights[f"{layer}.weight"].T + self._weights[f"{layer}.bias"]
            values = softmax(values) if layer == LAYERS[-1] else np.maximum(values, 0)
        return values @ self._weights["levels"]
