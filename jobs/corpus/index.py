"""A nearest-neighbor index for unit vectors: exact where that is affordable, and otherwise faiss's inverted file.

The inverted file holds 4-bit product-quantizer codes. Its candidates are rescored with the stored vectors.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from sentmill.jobs.corpus.arrays import Arrays
from sentmill.jobs.corpus.search import (
    Neighbors,
    Progress,
    create_neighbors,
    ignore_progress,
    search_exact,
    select_best,
)
from sentmill.jobs.corpus.vectors import Indices, Vectors
from sentmill.jobs.inference.device import Device
from sentmill.jobs.inference.weights import Floats
from sentmill.storage.records import Json

MIN_RECALL = 0.98

# Exact search is affordable up to these counts of multiply-adds: seconds on a CPU core, and minutes on a GPU.
_MAX_EXACT_CPU_OPERATIONS = 2e11
_MAX_EXACT_GPU_OPERATIONS = 5e15
# Building and tuning an index costs about as much as this many exact queries.
_MIN_INDEXED_QUERIES = 8000
_MIN_INDEXED_ROWS = 20_000
_RECALL_SAMPLE_ROWS = 1000
_TRAINING_ROWS_PER_LIST = 40
_KMEANS_ITERATIONS = 6
_QUANTIZER_TRAINING_ROWS_PER_CENTROID = 128
# The cost of scanning one code and of rescoring one candidate, relative to one exact comparison.
_SCAN_COST = 0.5
_RESCORING_COST = 40
_RESCORED_VALUES_PER_BLOCK = 1 << 20
_QUERY_BLOCK_ROWS = 2048
# Scores that are this close are ties.
_SCORE_TOLERANCE = 1e-5


@dataclass
class NeighborIndex:
    vectors: Vectors
    k: int
    device: Device
    # None for exact search.
    inverted_file: Any = None
    probe_count: int = 0
    candidate_count: int = 0
    recall: float = 1.0

    @property
    def metrics(self) -> Json:
        if self.inverted_file is None:
            return {"method": "exact", "recall": 1.0}
        lists = {"lists": self.inverted_file.nlist, "probed_lists": self.probe_count}
        return {"method": "approximate", "recall": round(self.recall, 4), **lists}

    def search(self, queries: Vectors | Floats, progress: Progress | None = None) -> Neighbors:
        queries, progress = Vectors.wrap(queries), progress or ignore_progress
        if self.inverted_file is None:
            return search_exact(queries, self.vectors, self.k, self.device, progress)
        found = create_neighbors(len(queries), self.k)
        self.inverted_file.nprobe = self.probe_count
        for start, block in queries.iterate_blocks(_QUERY_BLOCK_ROWS):
            stop, candidates = start + len(block), self.inverted_file.search(block, self.candidate_count)[1]
            scores = compute_scores(block, self.vectors, candidates)
            found.indices[start:stop], found.scores[start:stop] = select_best(candidates, scores, self.k)
            progress(stop / len(queries))
        return found

    def estimate_neighbors(self, queries: Floats) -> Neighbors:
        """Return the neighbors without rescoring, for a caller that scores them in its own way."""
        if self.inverted_file is None:
            return self.search(queries)
        self.inverted_file.nprobe = self.probe_count
        squared_distances, indices = self.inverted_file.search(queries, self.k)
        return Neighbors(indices, np.where(indices < 0, -np.inf, 1 - squared_distances / 2).astype(np.float32))

    def to_arrays(self) -> Arrays:
        arrays = {"settings": np.array([self.k, self.probe_count, self.candidate_count, self.recall])}
        if self.inverted_file is not None:
            import faiss

            arrays["inverted_file"] = faiss.serialize_index(self.inverted_file)
        return arrays


def load_index(arrays: Arrays, vectors: Vectors | Floats, device: Device) -> NeighborIndex:
    k, probe_count, candidate_count, recall = arrays["settings"].tolist()
    index = NeighborIndex(Vectors.wrap(vectors), int(k), device, None, int(probe_count), int(candidate_count), recall)
    if "inverted_file" in arrays:
        import faiss

        index.inverted_file = faiss.deserialize_index(arrays["inverted_file"])
    return index


def build_index(
    vectors: Vectors | Floats,
    queries: Vectors | Floats,
    k: int,
    device: Device,
    progress: Progress | None = None,
    min_score: float = -1,
    inverted_file: Any = None,
) -> NeighborIndex:
    """Return an index that finds the `k` nearest `vectors` to each of `queries`.

    Its recall counts the neighbors that score at least `min_score`. `inverted_file` is an earlier one of `vectors`.
    """
    vectors, queries, progress = Vectors.wrap(vectors), Vectors.wrap(queries), progress or ignore_progress
    exact_index = NeighborIndex(vectors, min(k, len(vectors)), device)
    max_operations = _MAX_EXACT_GPU_OPERATIONS if device.is_gpu else _MAX_EXACT_CPU_OPERATIONS
    is_small = len(queries) < _MIN_INDEXED_QUERIES or len(vectors) < _MIN_INDEXED_ROWS
    if is_small or len(queries) * len(vectors) * vectors.dimension <= max_operations:
        return exact_index
    inverted_file = inverted_file or build_inverted_file(vectors, progress)
    return tune_index(NeighborIndex(vectors, exact_index.k, device, inverted_file), queries, min_score) or exact_index


def build_inverted_file(vectors: Vectors, progress: Progress = ignore_progress) -> Any:
    import faiss

    list_count, dimension = math.isqrt(len(vectors)), vectors.dimension
    code_count = dimension if dimension % 2 else dimension // 2
    inverted_file = faiss.index_factory(dimension, f"IVF{list_count},PQ{code_count}x4fs")
    inverted_file.cp.niter, inverted_file.cp.min_points_per_centroid = _KMEANS_ITERATIONS, 1
    inverted_file.pq.cp.niter, inverted_file.pq.cp.min_points_per_centroid = _KMEANS_ITERATIONS, 1
    inverted_file.pq.cp.max_points_per_centroid = _QUANTIZER_TRAINING_ROWS_PER_CENTROID
    inverted_file.train(sample_rows(vectors, list_count * _TRAINING_ROWS_PER_LIST))
    for start, block in vectors.iterate_blocks():
        inverted_file.add(block)
        progress(start / len(vectors))
    return inverted_file


def tune_index(index: NeighborIndex, queries: Vectors, min_score: float = -1) -> NeighborIndex | None:
    """Widen the search until its recall on a sample of `queries` exceeds `MIN_RECALL` by two standard errors.

    Return None if that would cost more than exact search.
    """
    sample, row_count = sample_rows(queries, _RECALL_SAMPLE_ROWS), len(index.vectors)
    expected = search_exact(sample, index.vectors, index.k, index.device)
    list_count, index.probe_count, index.candidate_count = index.inverted_file.nlist, 4, 2 * index.k + 4
    # The rank of each true neighbor's list, among the lists that its query probes.
    lists = index.inverted_file.quantizer.assign(index.vectors.take(expected.indices.ravel()), 1)
    list_ranks = np.argsort(index.inverted_file.quantizer.assign(sample, list_count))
    ranks = np.take_along_axis(list_ranks, lists.reshape(expected.indices.shape), 1)[expected.scores >= min_score]
    while _SCAN_COST * index.probe_count / list_count + _RESCORING_COST * index.candidate_count / row_count < 1:
        index.recall, standard_error = measure_recall(index.search(sample), expected, min_score)
        if index.recall - 2 * standard_error >= MIN_RECALL:
            return index
        unprobed_fraction = float(np.mean(ranks >= index.probe_count))
        if unprobed_fraction >= (1 - index.recall) / 2:
            index.probe_count = min(list_count, math.ceil(1.3 * index.probe_count))
        else:
            index.candidate_count *= 2
    return None


def measure_recall(found: Neighbors, expected: Neighbors, min_score: float = -1) -> tuple[float, float]:
    """Return the fraction of the `expected` neighbors from `min_score` up that were `found`, and its standard error.

    A neighbor that ties with an expected one counts as that one.
    """
    expected_counts = (expected.scores >= min_score).sum(1)
    if not expected_counts.any():
        return 1.0, 0.0
    cutoffs = np.maximum(expected.scores[:, -1:], min_score) - _SCORE_TOLERANCE
    found_counts = np.minimum((found.scores >= cutoffs).sum(1), expected_counts)
    recall = found_counts.sum() / expected_counts.sum()
    return float(recall), float(np.linalg.norm(found_counts - recall * expected_counts) / expected_counts.sum())


def compute_scores(queries: Floats, vectors: Vectors, candidates: Any) -> Floats:
    """Return the inner product of each query with its row of `candidates`, or -inf for the index -1."""
    scores = np.empty(candidates.shape, np.float32)
    block_rows = max(1, _RESCORED_VALUES_PER_BLOCK // max(1, candidates.shape[1] * vectors.dimension))
    for start in range(0, len(queries), block_rows):
        rows = slice(start, start + block_rows)
        scores[rows] = (vectors.take(np.maximum(candidates[rows], 0)) @ queries[rows, :, None])[:, :, 0]
    scores[candidates < 0] = -np.inf
    return scores


def sample_rows(vectors: Vectors, sample_size: int) -> Floats:
    return vectors.take(sample_indices(len(vectors), sample_size))


def sample_indices(row_count: int, sample_size: int) -> Indices:
    """Return a sorted uniform sample of at most `sample_size` indices, which is the same in every call."""
    return np.sort(np.random.default_rng(0).choice(row_count, min(sample_size, row_count), replace=False))
