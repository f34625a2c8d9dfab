"""Nearest-neighbor search over the token embedding matrix."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sentmill.jobs.inference.pooling import normalize_vectors
from sentmill.jobs.inference.weights import Floats
from sentmill.jobs.kinds.surgery.vocabulary import Vocabulary

# The matrix may have millions of rows and exceed the available memory.
_ROW_BATCH_SIZE = 16_384
_WORD_BATCH_SIZE = 256


def compute_word_vector(vocabulary: Vocabulary, matrix: Floats, word: str) -> Floats | None:
    """Return the mean embedding of the tokens of `word`, or None if the tokenizer cannot encode it."""
    pieces = vocabulary.get_pieces(word)
    return matrix[pieces].mean(0) if vocabulary.can_encode(pieces) else None


def find_nearest_tokens(
    vocabulary: Vocabulary, matrix: Floats, words: Sequence[str], count: int, send_heartbeat: Callable[[], None]
) -> list[list[dict[str, Any]]]:
    """Return each word's `count` nearest tokens by cosine, excluding its own, special and unused tokens."""
    vectors = {word: vector for word in words if (vector := compute_word_vector(vocabulary, matrix, word)) is not None}
    if not vectors:
        return [[] for _ in words]
    queries = normalize_vectors(np.array(list(vectors.values())))
    word_rows = {word: vocabulary.get_word_rows(word) for word in vectors}
    candidate_count = count + max(map(len, word_rows.values()))
    candidates = np.flatnonzero(vocabulary.get_regular_token_mask()[: len(matrix)])
    best_rows, best_cosines = [], []
    for block in _split_array(candidates, _ROW_BATCH_SIZE):
        unit_vectors = normalize_vectors(matrix[block]).T
        indices, values = zip(
            *(
                _find_top_k(query_batch @ unit_vectors, candidate_count)
                for query_batch in _split_array(queries, _WORD_BATCH_SIZE)
            ),
            strict=True,
        )
        best_rows.append(block[np.concatenate(indices)])
        best_cosines.append(np.concatenate(values))
        send_heartbeat()
    top_indices, cosines = _find_top_k(np.concatenate(best_cosines, 1), candidate_count)
    rows = np.take_along_axis(np.concatenate(best_rows, 1), top_indices, 1)
    neighbors = {
        word: [
            {"token": vocabulary.format_token(row), "cosine": round(cosine, 4)}
            for row, cosine in zip(neighbor_rows, neighbor_cosines, strict=True)
            if row not in word_rows[word]
        ][:count]
        for word, neighbor_rows, neighbor_cosines in zip(vectors, rows.tolist(), cosines.tolist(), strict=True)
    }
    return [neighbors.get(word, []) for word in words]


def _split_array(array: NDArray[Any], size: int) -> list[NDArray[Any]]:
    return np.split(array, range(size, len(array), size))


def _find_top_k(values: Floats, count: int) -> tuple[NDArray[np.intp], Floats]:
    """Return the indices and values of each row's `count` largest entries. Overwrites them in `values`.

    For a small `count`, repeated argmax is faster than partitioning.
    """
    row_indices, top_columns, top_values = np.arange(len(values)), [], []
    for _ in range(min(count, values.shape[1])):
        top_columns.append(values.argmax(1))
        top_values.append(values[row_indices, top_columns[-1]])
        values[row_indices, top_columns[-1]] = -np.inf
    return np.stack(top_columns, 1), np.stack(top_values, 1)
