"""Sparse term weights, with which the inner product of a query and a corpus text is a similarity from 0 to 1.

For words it is BM25, relative to the query's score against itself. For trigrams it is the cosine of IDF weights.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from scipy.sparse import csr_array, vstack

from sentmill.jobs.corpus.arrays import Arrays
from sentmill.jobs.corpus.search import Progress
from sentmill.jobs.corpus.vectors import Indices
from sentmill.jobs.inference.weights import Floats
from sentmill.jobs.matching.terms import TermKind, Terms, list_trigrams, list_words, weigh_trigrams

_TERM_FUNCTIONS: dict[TermKind, Callable[[pa.ChunkedArray], Terms]] = {"words": list_words, "trigrams": list_trigrams}
_BM25_SATURATION, _BM25_LENGTH_WEIGHT = 1.2, 0.75
# Added to the corpus size, so that a term of a tiny corpus does not count as common.
_PRIOR_TEXT_COUNT = 20
# The trigrams of a model number must outweigh those of the words around it.
_RARITY_EXPONENTS = {"words": 1, "trigrams": 1.5}
_BLOCK_BYTES = 1 << 21
_CSR_ARRAYS = ("data", "indices", "indptr")


@dataclass
class TermIndex:
    kind: TermKind
    # Sorted keys, with the number of texts that have each.
    vocabulary: NDArray[np.uint64]
    text_counts: Indices
    mean_length: float
    # [texts, terms]
    weights: csr_array
    # Its transpose, which only approximate search needs.
    postings: csr_array | None = None

    def encode_queries(self, texts: pa.ChunkedArray) -> csr_array:
        """Return the [queries, terms] weights. Terms that the corpus lacks count only in the normalization."""
        keys, counts = _count_terms(self.kind, texts, lambda _: None)
        term_ids = np.searchsorted(self.vocabulary, keys)
        is_known = term_ids < len(self.vocabulary)
        is_known[is_known] = self.vocabulary[term_ids[is_known]] == keys[is_known]
        text_counts = np.zeros(len(keys))
        text_counts[is_known] = self.text_counts[term_ids[is_known]]
        rarities = _compute_rarities(self.kind, keys, text_counts, self.weights.shape[0])[counts.indices]
        self_weights = _saturate_counts(counts, self.mean_length) if self.kind == "words" else rarities
        self_scores = _repeat_row_sums(counts, rarities * self_weights)
        counts.data = rarities / (self_scores if self.kind == "words" else np.sqrt(self_scores))
        known = counts[:, is_known]
        return build_matrix(known.data, term_ids[is_known][known.indices], known.indptr, len(self.vocabulary))

    def build_postings(self) -> None:
        if self.postings is None:
            self.postings = self.weights.T.tocsr()

    def score_rare_terms(self, queries: csr_array, posting_budget: int) -> csr_array:
        """Return partial scores from each query's rarest terms, until their postings exceed `posting_budget`."""
        rows, sizes = _list_rows(queries), self.text_counts[queries.indices]
        order = np.argsort(rows << 32 | sizes, kind="stable")
        totals = np.append(0, sizes[order].cumsum())
        pruned = queries.copy()
        pruned.data[order[totals[:-1] - totals[queries.indptr[rows]] >= posting_budget]] = 0
        pruned.eliminate_zeros()
        return pruned @ self.postings

    def to_arrays(self) -> Arrays:
        arrays = {"vocabulary": self.vocabulary, "text_counts": self.text_counts, "mean_length": self.mean_length}
        for name, matrix in (("weights", self.weights), ("postings", self.postings)):
            arrays |= {f"{name}.{part}": getattr(matrix, part) for part in _CSR_ARRAYS if matrix is not None}
        return {f"{self.kind}.{name}": np.asarray(array) for name, array in arrays.items()}


class QueryTable:
    """The weights of a block of queries, as a dense table over only the terms that they have."""

    def __init__(self, index: TermIndex, queries: csr_array) -> None:
        self._weights = index.weights
        term_ids, columns = np.unique(queries.indices, return_inverse=True)
        # Column 0 is for all other terms.
        self._columns = np.zeros(queries.shape[1], np.int32)
        self._columns[term_ids] = np.arange(1, len(term_ids) + 1)
        self._table = np.zeros((len(term_ids) + 1, queries.shape[0]), np.float32)
        self._table[columns + 1, _list_rows(queries)] = queries.data

    def score_range(self, start: int, stop: int) -> Floats:
        """Return the [texts, queries] scores of the corpus texts from `start` to `stop`."""
        texts = self._weights[start:stop]
        columns = self._columns.take(texts.indices)
        shared = build_matrix(texts.data * (columns > 0), columns, texts.indptr, len(self._table))
        shared.eliminate_zeros()
        return shared @ self._table

    def score_pairs(self, query_indices: Indices, text_indices: Indices) -> Floats:
        texts, query_count = self._weights[text_indices], self._table.shape[1]
        cells = (self._columns * query_count).take(texts.indices)
        cells += np.repeat(query_indices.astype(np.int32), np.diff(texts.indptr))
        return build_matrix(texts.data, cells, texts.indptr, self._table.size) @ self._table.ravel()


def build_term_index(kind: TermKind, texts: pa.ChunkedArray, progress: Progress) -> TermIndex:
    vocabulary, weights = _count_terms(kind, texts, progress)
    text_counts = np.bincount(weights.indices, minlength=len(vocabulary))
    mean_length = max(1, float(weights.data.sum(dtype=np.float64)) / len(texts))
    if kind == "words":
        weights.data = _saturate_counts(weights, mean_length)
    else:
        weights.data = _compute_rarities(kind, vocabulary, text_counts, len(texts))[weights.indices]
        weights.data /= np.sqrt(_repeat_row_sums(weights, np.square(weights.data)))
    return TermIndex(kind, vocabulary, text_counts, mean_length, weights)


def load_term_index(kind: TermKind, arrays: Arrays) -> TermIndex:
    own = {name.removeprefix(f"{kind}."): array for name, array in arrays.items() if name.startswith(f"{kind}.")}

    def load_matrix(name: str, column_count: int) -> csr_array:
        data, indices, indptr = (own[f"{name}.{part}"] for part in _CSR_ARRAYS)
        return build_matrix(data, indices, indptr, column_count)

    weights = load_matrix("weights", len(own["vocabulary"]))
    postings = load_matrix("postings", weights.shape[0]) if "postings.data" in own else None
    return TermIndex(kind, own["vocabulary"], own["text_counts"], float(own["mean_length"]), weights, postings)


def _count_terms(kind: TermKind, texts: pa.ChunkedArray, progress: Progress) -> tuple[NDArray[np.uint64], csr_array]:
    """Return the sorted keys of the terms in `texts`, and the [texts, terms] counts."""
    block_ids = pc.binary_length(texts).to_numpy().cumsum(dtype=np.int64) // _BLOCK_BYTES
    starts = np.flatnonzero(np.diff(block_ids, prepend=-1)).tolist()
    blocks = []
    for start, stop in zip(starts, [*starts[1:], len(texts)], strict=True):
        rows, keys = _TERM_FUNCTIONS[kind](texts[start:stop])
        encoded = pc.dictionary_encode(pa.array(keys))
        offsets = np.searchsorted(rows, np.arange(stop - start + 1))
        counts = build_matrix(
            np.ones(len(keys), np.float32), encoded.indices.to_numpy(), offsets, len(encoded.dictionary)
        )
        counts = counts.tocsc()  # Transposing sorts the indices in linear time.
        counts.sum_duplicates()
        blocks.append((encoded.dictionary.to_numpy(), counts.tocsr()))
        progress(stop / len(texts))
    vocabulary = np.unique(np.concatenate([keys for keys, _ in blocks]))
    matrices = []
    while blocks:
        keys, counts = blocks.pop(0)
        term_ids = np.searchsorted(vocabulary, keys).astype(np.int32)
        matrices.append(build_matrix(counts.data, term_ids[counts.indices], counts.indptr, len(vocabulary)))
    return vocabulary, vstack(matrices, format="csr")


def build_matrix(data: Floats, indices: NDArray[Any], indptr: NDArray[Any], column_count: int) -> csr_array:
    """Return the matrix with 32-bit indices if they suffice: SciPy converts both operands of a mixed product."""
    index_type = np.int32 if max(len(data), column_count) < 1 << 31 else np.int64
    parts = data, indices.astype(index_type, copy=False), indptr.astype(index_type, copy=False)
    return csr_array(parts, (len(indptr) - 1, column_count))


def _compute_rarities(kind: TermKind, keys: NDArray[np.uint64], text_counts: NDArray[Any], text_count: int) -> Floats:
    """Return the weighted inverse document frequencies of the terms `keys`."""
    rarities = np.log((text_count + _PRIOR_TEXT_COUNT) / (text_counts + 0.5)).astype(np.float32)
    return rarities ** _RARITY_EXPONENTS[kind] * (weigh_trigrams(keys) if kind == "trigrams" else 1)


def _saturate_counts(counts: csr_array, mean_length: float) -> Floats:
    """Return BM25's term-frequency factor for each entry of `counts`."""
    length_factors = 1 - _BM25_LENGTH_WEIGHT + _BM25_LENGTH_WEIGHT / mean_length * _repeat_row_sums(counts, counts.data)
    return counts.data / (counts.data + _BM25_SATURATION * length_factors)


def _repeat_row_sums(matrix: csr_array, values: Floats) -> Floats:
    """Return for each entry of `matrix` the sum of its row's `values`, which are aligned with the entries."""
    sums = build_matrix(values, matrix.indices, matrix.indptr, matrix.shape[1]).sum(1)
    return np.repeat(sums, np.diff(matrix.indptr))


def _list_rows(matrix: csr_array) -> Indices:
    return np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))
