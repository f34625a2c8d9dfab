"""Ridge regression from a text's tokens, token bigrams and mean token embedding to another classifier's logits."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from sentmill.jobs.inference.pooling import normalize_vectors, sigmoid, softmax
from sentmill.jobs.inference.tokenization.ragged import Indices
from sentmill.jobs.inference.tokenization.windows import Windows
from sentmill.jobs.inference.weights import Floats
from sentmill.jobs.scoring.scorer import compute_log_odds

if TYPE_CHECKING:  # SciPy is slow to import, and most jobs have no draft.
    from scipy.sparse import csr_array

# An n-gram's key is its last token's id, plus for a bigram this times one more than its first token's id.
_BIGRAM_KEY_FACTOR = 1 << 31
_BIGRAM_WEIGHT = 0.7
_L2_PENALTY = 0.3
_FOLD_COUNT = 4
_MAX_SOLVER_ITERATIONS = 40
_LOGIT_SCALES = np.geomspace(0.7, 3, 16).astype(np.float32)


@dataclass
class NgramClassifier:
    # Sorted, with the inverse document frequency of each. One more frequency follows, for unknown n-grams.
    ngram_keys: Indices
    inverse_frequencies: Floats
    mean_embedding: Floats
    # One row for each n-gram, then one for each embedding dimension.
    weights: Floats
    bias: Floats

    def predict_probabilities(self, windows: Windows, embeddings: Floats, is_multi_label: bool) -> Floats:
        """Return one row for each input of `windows`. `embeddings` has one row for each token id."""
        logits = _multiply(*self.build_features(windows, embeddings), self.weights) + self.bias
        return (sigmoid if is_multi_label else softmax)(logits)

    def build_features(self, windows: Windows, embeddings: Floats) -> "tuple[csr_array, Floats]":
        """Return each input's TF-IDF vector, and its IDF-weighted mean token embedding."""
        from scipy.sparse import csr_array

        rows, keys = _list_ngrams(windows)
        input_count, ngram_count = len(windows.truncated), len(self.ngram_keys)
        columns = np.searchsorted(self.ngram_keys, keys)
        is_known = self.ngram_keys[np.minimum(columns, ngram_count - 1)] == keys
        is_token = keys < _BIGRAM_KEY_FACTOR
        values = self.inverse_frequencies[np.where(is_known, columns, ngram_count)]
        # Unknown n-grams count in the norm, which shrinks the logits of an unfamiliar text toward the bias.
        groups = 2 * rows + is_token
        norms = np.sqrt(np.bincount(groups, values**2))[groups]
        values = (values / norms * np.where(is_token, 1, _BIGRAM_WEIGHT)).astype(np.float32)
        tf_idf = csr_array((values[is_known], (rows[is_known], columns[is_known])), (input_count, ngram_count))
        token_ids, token_columns = np.unique(keys[is_token], return_inverse=True)
        token_weights = csr_array((values[is_token], (rows[is_token], token_columns)), (input_count, len(token_ids)))
        return tf_idf, normalize_vectors(token_weights @ normalize_vectors(embeddings[token_ids] - self.mean_embedding))


def fit_ngram_classifier(
    windows: Windows,
    embeddings: Floats,
    probabilities: Floats,
    is_multi_label: bool,
    send_heartbeat: Callable[[], None],
) -> tuple[NgramClassifier, Floats]:
    """Return the mean of the cross-validation models for `probabilities`, and each input's held-out prediction."""
    input_count = len(probabilities)
    keys, frequencies = np.unique(_list_ngrams(windows)[1], return_counts=True)
    is_selected = (keys < _BIGRAM_KEY_FACTOR) | (frequencies > 1)
    keys, frequencies = keys[is_selected], np.append(frequencies[is_selected], 1)
    targets = compute_log_odds(probabilities) if is_multi_label else np.log(np.maximum(probabilities, 1e-12))
    targets = (targets if is_multi_label else targets - targets.mean(1, keepdims=True)).astype(np.float32)
    classifier = NgramClassifier(
        keys,
        np.log((input_count + 2) / (frequencies + 1)).astype(np.float32),
        embeddings[keys[keys < _BIGRAM_KEY_FACTOR]].mean(0),
        np.zeros((len(keys) + embeddings.shape[1], targets.shape[1]), np.float32),
        targets.mean(0),
    )
    tf_idf, vectors = classifier.build_features(windows, embeddings)
    held_out_logits = np.empty_like(targets)
    for fold in range(_FOLD_COUNT):
        is_held_out = np.arange(input_count) % _FOLD_COUNT == fold
        residuals = targets[~is_held_out] - classifier.bias
        weights = _solve_ridge(tf_idf[~is_held_out], vectors[~is_held_out], residuals, send_heartbeat)
        held_out_logits[is_held_out] = _multiply(tf_idf[is_held_out], vectors[is_held_out], weights) + classifier.bias
        classifier.weights += weights / _FOLD_COUNT

    # Regression shrinks the logits. The median ignores the hard inputs, which are left to the full model.
    activation = sigmoid if is_multi_label else softmax
    scale = min(
        _LOGIT_SCALES, key=lambda scale: np.median(abs(activation(scale * held_out_logits) - probabilities).max(1))
    )
    classifier.weights *= scale
    classifier.bias *= scale
    return classifier, activation(scale * held_out_logits)


def count_tokens(windows: Windows) -> Indices:
    """Return the number of tokens in all the windows of each input."""
    return np.bincount(windows.input_indices, windows.lengths, len(windows.truncated)).astype(np.int64)


def _list_ngrams(windows: Windows) -> tuple[Indices, Indices]:
    """Return the input index and the key of each distinct token and bigram of each input."""
    rows, token_ids = np.repeat(windows.input_indices, windows.lengths), windows.token_ids.astype(np.int64)
    is_bigram = rows[1:] == rows[:-1]
    bigrams = (token_ids[:-1] + 1) * _BIGRAM_KEY_FACTOR + token_ids[1:]
    keys, columns = np.unique(np.concatenate([token_ids, bigrams[is_bigram]]), return_inverse=True)
    rows, columns = np.divmod(np.unique(np.concatenate([rows, rows[1:][is_bigram]]) * len(keys) + columns), len(keys))
    return rows, keys[columns]


def _multiply(tf_idf: "csr_array", vectors: Floats, weights: Floats) -> Floats:
    return tf_idf @ weights[: tf_idf.shape[1]] + vectors @ weights[tf_idf.shape[1] :]


def _solve_ridge(tf_idf: "csr_array", vectors: Floats, targets: Floats, send_heartbeat: Callable[[], None]) -> Floats:
    """Return the weights, by conjugate gradients on the dual problem, which has one unknown for each target."""
    from scipy.sparse.linalg import LinearOperator, cg

    def compute_weights(coefficients: NDArray[Any]) -> Floats:
        matrix = coefficients.reshape(targets.shape)
        return np.concatenate([tf_idf.T @ matrix, vectors.T @ matrix])

    def apply_kernel(coefficients: NDArray[Any]) -> NDArray[Any]:
        send_heartbeat()
        return _multiply(tf_idf, vectors, compute_weights(coefficients)).ravel() + _L2_PENALTY * coefficients

    kernel = LinearOperator((targets.size, targets.size), apply_kernel, dtype=np.float32)
    coefficients, _ = cg(kernel, targets.ravel(), rtol=0.01, maxiter=_MAX_SOLVER_ITERATIONS)
    return compute_weights(coefficients)
