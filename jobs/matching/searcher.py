"""Search a corpus's distinct texts by the fused score.

Where that is affordable, every pair is scored. Otherwise only the candidates from the neighbor index and from each
query's rarest terms are, and their number is raised until the measured recall is high enough.
"""

import math
import operator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_array
from threadpoolctl import threadpool_limits

from sentmill.jobs.corpus.arrays import Arrays
from sentmill.jobs.corpus.index import (
    MIN_RECALL,
    NeighborIndex,
    build_index,
    build_inverted_file,
    compute_scores,
    load_index,
    measure_recall,
    sample_indices,
)
from sentmill.jobs.corpus.search import Neighbors, Progress, create_neighbors, merge_block, select_best
from sentmill.jobs.corpus.vectors import Indices, Vectors
from sentmill.jobs.inference.device import Device
from sentmill.jobs.inference.weights import Floats
from sentmill.jobs.matching.fusion import DENSE, SIMILARITIES, TERM_KINDS, fuse_similarities
from sentmill.jobs.matching.lexical import QueryTable, TermIndex, build_matrix, load_term_index
from sentmill.storage.records import Json

# Scoring this many pairs takes seconds on one core.
_MAX_EXACT_PAIRS = 4e8
# Tuning scores a sample exactly, so it pays only for several times as many queries.
_RECALL_SAMPLE_ROWS, _MIN_APPROXIMATE_QUERIES = 400, 2000
_QUERY_BLOCK_ROWS, _CORPUS_BLOCK_ROWS = 256, 1024
_MAX_CANDIDATES_PER_BLOCK = 1 << 13
# A GPU loads the corpus's vectors once for this many blocks of queries.
_BLOCKS_PER_DENSE_SEARCH = 128
# At effort 1: the candidates beyond `k`, the postings that a query reads, and the probed lists.
_BASE_CANDIDATES, _BASE_POSTINGS, _BASE_PROBES = 16, 1000, 16
_DENSE_NEIGHBORS_PER_CANDIDATE = 4
# How far the cosine of a text that is no dense neighbor is assumed to be below that of the last one.
_DENSE_MARGIN = 0.03
_EFFORT_FACTOR = 1.4
# The cost of a candidate, relative to a pair in exact search.
_CANDIDATE_COST = 250


@dataclass(frozen=True)
class Queries:
    texts: pa.ChunkedArray
    vectors: Vectors

    def select(self, indices: Indices) -> "Queries":
        return Queries(self.texts.take(indices), self.vectors.select(indices))


@dataclass
class Searcher:
    weights: dict[str, float]
    floor: float
    # Its `k` is the number of matches. With the method dense it searches alone, and otherwise proposes candidates.
    neighbors: NeighborIndex
    term_indices: dict[str, TermIndex]
    # Scales the number of candidates. 0 for exact search.
    effort: float = 0
    recall: float = 1

    @property
    def metrics(self) -> Json:
        if not self.term_indices:
            return self.neighbors.metrics
        weights = {name: round(weight, 3) for name, weight in self.weights.items()}
        return {
            "method": "approximate" if self.effort else "exact",
            "recall": round(self.recall, 4),
            "weights": weights,
        }

    def tune(self, queries: Queries, earlier: NeighborIndex | None, progress: Progress) -> None:
        """Choose how to search for `queries`. `earlier` may hold an inverted file of the same vectors."""
        vectors, k, device = self.neighbors.vectors, self.neighbors.k, self.neighbors.device
        inverted_file, query_count = earlier and earlier.inverted_file, len(queries.texts)
        if not self.term_indices:
            self.neighbors = build_index(vectors, queries.vectors, k, device, progress, inverted_file=inverted_file)
            return
        max_effort = (len(vectors) / _CANDIDATE_COST - k) / _BASE_CANDIDATES
        if query_count < _MIN_APPROXIMATE_QUERIES or query_count * len(vectors) <= _MAX_EXACT_PAIRS or max_effort < 1:
            return
        sample = queries.select(sample_indices(query_count, _RECALL_SAMPLE_ROWS))
        expected = self.search(sample, progress)
        for term_index in self.term_indices.values():
            term_index.build_postings()
        if DENSE in self.weights and not device.is_gpu:
            self.neighbors.inverted_file = inverted_file or build_inverted_file(vectors, progress)
        self.effort = 1
        while self.effort <= max_effort:
            found = self.search(sample, progress)
            self.recall, standard_error = measure_recall(found, expected, np.finfo(np.float32).smallest_normal.item())
            if self.recall - 2 * standard_error >= MIN_RECALL:
                return
            self.effort *= _EFFORT_FACTOR
        self.effort, self.recall = 0, 1

    def search(self, queries: Queries, progress: Progress) -> Neighbors:
        if not self.term_indices:
            indices, cosines = self.neighbors.search(queries.vectors, progress)
            return Neighbors(indices, fuse_similarities(self.weights, {DENSE: cosines}, self.floor))
        terms = {name: index.encode_queries(queries.texts) for name, index in self.term_indices.items()}
        best, device = create_neighbors(len(queries.texts), self.neighbors.k), self.neighbors.device
        block_rows = min(_QUERY_BLOCK_ROWS, -(-len(queries.texts) // device.threads))
        if self.effort:
            block_rows = max(1, min(block_rows, _MAX_CANDIDATES_PER_BLOCK // self._count_candidates()))

        def search_block(start: int, dense: Neighbors | None) -> None:
            rows = slice(start, start + block_rows)
            vectors, block_terms = queries.vectors[rows], {name: matrix[rows] for name, matrix in terms.items()}
            best.indices[rows], best.scores[rows] = (
                self._score_candidates(vectors, block_terms, self._select_candidates(block_terms, dense))
                if self.effort
                else self._score_all_pairs(vectors, block_terms)
            )

        for start, vectors in queries.vectors.iterate_blocks(block_rows * _BLOCKS_PER_DENSE_SEARCH):
            dense, offsets = self._estimate_dense_neighbors(vectors), range(0, len(vectors), block_rows)
            blocks = [dense and dense.select_rows(slice(row, row + block_rows)) for row in offsets]
            # SciPy's sparse products release the GIL, but use one core each.
            with threadpool_limits(1, "blas"), ThreadPoolExecutor(device.threads) as executor:
                results = executor.map(search_block, [start + offset for offset in offsets], blocks)
                for offset, _ in zip(offsets, results, strict=True):
                    progress((start + offset) / len(queries.texts))
        return best

    def _score_all_pairs(self, vectors: Floats, terms: dict[str, csr_array]) -> Neighbors:
        best = create_neighbors(len(vectors), self.neighbors.k)
        tables = {name: QueryTable(index, terms[name]) for name, index in self.term_indices.items()}
        for offset, block in self.neighbors.vectors.iterate_blocks(_CORPUS_BLOCK_ROWS):
            similarities = {name: table.score_range(offset, offset + len(block)) for name, table in tables.items()}
            similarities[DENSE] = block @ vectors.T
            merge_block(best, np.ascontiguousarray(fuse_similarities(self.weights, similarities, self.floor).T), offset)
        return best

    def _score_candidates(self, vectors: Floats, terms: dict[str, csr_array], candidates: Indices) -> Neighbors:
        is_present = candidates >= 0
        query_indices, text_indices = np.nonzero(is_present)[0], candidates[is_present]
        similarities = {
            name: QueryTable(index, terms[name]).score_pairs(query_indices, text_indices)
            for name, index in self.term_indices.items()
        }
        similarities[DENSE] = compute_scores(vectors, self.neighbors.vectors, candidates)[is_present]
        scores = np.full(candidates.shape, -np.inf, np.float32)
        scores[is_present] = fuse_similarities(self.weights, similarities, self.floor)
        return select_best(candidates, scores, self.neighbors.k)

    def _count_candidates(self) -> int:
        return self.neighbors.k + math.ceil(_BASE_CANDIDATES * self.effort)

    def _estimate_dense_neighbors(self, vectors: Floats) -> Neighbors | None:
        if not self.effort or DENSE not in self.weights:
            return None
        k, probe_count = (
            _DENSE_NEIGHBORS_PER_CANDIDATE * self._count_candidates(),
            math.ceil(_BASE_PROBES * self.effort),
        )
        return replace(self.neighbors, k=k, probe_count=probe_count).estimate_neighbors(vectors)

    def _select_candidates(self, terms: dict[str, csr_array], dense: Neighbors | None) -> Indices:
        """Return the texts with the best partial scores, from rare terms and `dense` neighbors, padded with -1."""
        budget = _BASE_POSTINGS * self.effort / sum(self.weights[name] for name in terms)
        partials = [
            index.score_rare_terms(terms[name] * self.weights[name], math.ceil(budget * self.weights[name]))
            for name, index in self.term_indices.items()
        ]
        if dense:
            is_present = dense.indices >= 0
            margins = dense.scores - dense.scores.min(1, keepdims=True, initial=1, where=is_present) + _DENSE_MARGIN
            values = margins[is_present] * (self.weights[DENSE] / (1 - self.floor))
            offsets = np.append(0, is_present.sum(1).cumsum())
            partials.append(build_matrix(values, dense.indices[is_present], offsets, len(self.neighbors.vectors)))
        partial, count = reduce(operator.add, sorted(partials, key=lambda matrix: matrix.nnz)), self._count_candidates()
        candidates = np.full((partial.shape[0], count), -1)
        for row, start, stop in zip(candidates, partial.indptr[:-1], partial.indptr[1:], strict=True):
            top = np.argpartition(partial.data[start:stop], -count)[-count:] if stop - start > count else slice(None)
            row[: stop - start] = partial.indices[start:stop][top]
        return candidates

    def to_arrays(self) -> Arrays:
        arrays = self.neighbors.to_arrays() | {"searcher": np.array([self.floor, self.effort, self.recall])}
        arrays["weights"] = np.array([self.weights.get(name, 0) for name in SIMILARITIES])
        for term_index in self.term_indices.values():
            arrays |= term_index.to_arrays()
        return arrays


def load_searcher(arrays: Arrays, vectors: Vectors, device: Device) -> Searcher:
    floor, effort, recall = arrays["searcher"].tolist()
    weights = {name: weight for name, weight in zip(SIMILARITIES, arrays["weights"].tolist(), strict=True) if weight}
    term_indices: dict[str, TermIndex] = {kind: load_term_index(kind, arrays) for kind in TERM_KINDS if kind in weights}
    return Searcher(weights, floor, load_index(arrays, vectors, device), term_indices, effort, recall)
