"""Map an encoder's similarities to the scale from 1 to 5, calibrated so that unrelated texts score under 2."""

from collections.abc import Sequence
from importlib import resources

import numpy as np

from sentmill.jobs.inference.model import Model
from sentmill.jobs.inference.pooling import compute_cosines
from sentmill.jobs.inference.weights import Floats

# The key in sentmill.json of the similarity floor that a student inherits from its teacher.
FLOOR_KEY = "similarity_floor"

# This quantile of the unrelated pairs' similarities maps to at most 2, a quarter of the way up the scale.
_UNRELATED_QUANTILE, _UNRELATED_FRACTION = 0.995, 0.25
# An encoder whose quantile is under this cosine already uses the whole scale. The default encoder's is 0.28.
_MAX_UNCALIBRATED_COSINE = 0.3
# Positive cosines below the floor keep their order within this fraction of the scale, from 1 to 1.1.
_TAIL_FRACTION = 0.025
# Limits the scale factor, and so the amplification of rounding errors, if all embeddings are nearly equal.
_MIN_RANGE = 1e-4
_DISTANCE_NORMS = {"euclidean": 2, "manhattan": 1}


def compute_similarities(first: Floats, second: Floats, function: str) -> Floats:
    """Return row-wise similarities as sentence-transformers defines `function`: cosine or negative distance."""
    if function == "cosine":
        return compute_cosines(first, second)
    return -np.linalg.norm(first - second, _DISTANCE_NORMS[function], axis=1)


def load_floor(model: Model) -> float:
    """Return the similarity that maps to 1. It is computed once for each model and host."""
    if model.model_config.is_transformer and model.model_config.metadata:
        # A student has its teacher's scale. The first release recorded no floor, and trained students for 0.
        return float(model.model_config.metadata.get(FLOOR_KEY, 0))
    function = model.model_config.similarity
    return float(model.cache.get_or_compute("similarity-floor", lambda: _compute_floor(model, function)))


def load_cosine_floor(model: Model) -> float:
    """Return the floor of the model's cosines, even if it declares a distance as its similarity."""
    return float(model.cache.get_or_compute("cosine-floor", lambda: _compute_floor(model, "cosine")))


def _compute_floor(model: Model, function: str) -> float:
    """Compute the floor from the fp32 similarities of a fixed set of unrelated texts."""
    texts = resources.files(__package__).joinpath("unrelated_texts.txt").read_text(encoding="utf-8").splitlines()
    if not len(similarities := measure_pair_similarities(model, texts, function)):
        return _get_ceiling(function) - 1
    return fit_floor(similarities, function)


def measure_pair_similarities(model: Model, texts: Sequence[str], function: str) -> Floats:
    """Return the fp32 similarities of all pairs of those `texts` that `model` can read."""
    vectors = model.run([(text,) for text in texts], "fp32").values
    # A small vocabulary may give a text no tokens, or two texts the same tokens.
    vectors = np.unique(vectors[np.isfinite(vectors).all(1)], axis=0)
    similarities = [
        compute_similarities(vectors[:index], np.broadcast_to(vector, vectors[:index].shape), function)
        for index, vector in enumerate(vectors)
    ]
    return np.concatenate(similarities or [np.empty(0, np.float32)])


def are_scored_as_related(similarities: Floats, function: str, floor: float) -> bool:
    """Return whether at least half of `similarities` score 2 or more with `floor`."""
    threshold = floor + _UNRELATED_FRACTION * (_get_ceiling(function) - floor)
    return bool(len(similarities) and np.median(similarities) >= threshold)


def fit_floor(similarities: Floats, function: str) -> float:
    """Return the floor with which `similarities`, those of unrelated texts, score under 2."""
    ceiling, unrelated = _get_ceiling(function), float(np.quantile(similarities, _UNRELATED_QUANTILE))
    if function == "cosine" and unrelated < _MAX_UNCALIBRATED_COSINE:
        return 0.0
    similarity_range = max((ceiling - unrelated) / (1 - _UNRELATED_FRACTION), _MIN_RANGE)
    # To three significant digits, so that separate jobs on different hardware almost always get the same value.
    return ceiling - float(f"{similarity_range:.3g}")


def score_embeddings(first: Floats, second: Floats, function: str, floor: float | Floats) -> Floats:
    """Return each pair's score, which is linear from 1 at `floor` to 5 for equal vectors."""
    similarities = compute_similarities(first, second, function)
    fractions = np.maximum((similarities - floor) / (_get_ceiling(function) - floor), _TAIL_FRACTION * similarities)
    # Scaling would amplify the rounding error in a vector's similarity with itself.
    near_top = np.flatnonzero(fractions > 0.99)
    fractions[near_top[(first[near_top] == second[near_top]).all(1)]] = 1
    return map_to_scale(fractions)


def map_to_scale(fractions: Floats) -> Floats:
    return 1 + 4 * np.clip(fractions, 0, 1)


def _get_ceiling(function: str) -> float:
    """Return the similarity of a vector with itself."""
    return 1.0 if function == "cosine" else 0.0
