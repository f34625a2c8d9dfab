"""Find the few earlier texts that each text may duplicate. The work for one text is bounded, however many are alike."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from sentmill.jobs.corpus.index import sample_rows
from sentmill.jobs.corpus.search import Progress, search_exact
from sentmill.jobs.corpus.vectors import Indices, Vectors
from sentmill.jobs.inference.device import Device
from sentmill.jobs.inference.weights import Floats
from sentmill.jobs.kinds.deduplication.fingerprints import NUMBER_COUNT_MASK
from sentmill.storage.parallel import map_in_threads

# Up to this many texts are one cell, so the search is exact. No more of any cell are searched.
MAX_CELL_ROWS = 16_384
NEIGHBOR_COUNT = 3
_MEAN_CELL_ROWS = 1024
_PROBE_COUNT = 6
_TRAINING_ROWS_PER_CELL = 40
_KMEANS_ITERATIONS = 6
_QUERY_BLOCK_ROWS = 256
_KEY_BYTES = 8
_KEY_STRIDE = 2


def partition_vectors(vectors: Vectors, device: Device, progress: Progress) -> tuple[Floats, Indices]:
    """Return the k-means centers of `vectors`, and the cell of each."""
    if len(vectors) <= MAX_CELL_ROWS:
        return np.zeros((1, vectors.dimension), np.float32), np.zeros(len(vectors), np.int64)
    import faiss

    cell_count = len(vectors) // _MEAN_CELL_ROWS
    kmeans = faiss.Kmeans(vectors.dimension, cell_count, niter=_KMEANS_ITERATIONS, spherical=True)
    kmeans.train(sample_rows(vectors, cell_count * _TRAINING_ROWS_PER_CELL))
    return kmeans.centroids, search_exact(vectors, kmeans.centroids, 1, device, progress).indices[:, 0]


def find_vector_neighbors(
    vectors: Vectors,
    centers: Floats,
    cells: Indices,
    rows: Indices,
    min_cosine: float,
    device: Device,
    progress: Progress,
) -> tuple[Indices, Indices]:
    """Return pairs of one of `rows` and a nearest earlier row, from each of its nearest cells, as two arrays."""
    queries = vectors.take(rows)
    probes = search_exact(queries, centers, _PROBE_COUNT, device).indices
    members_by_cell = _group_by_value(cells[: rows[-1]], len(centers))
    positions_by_cell = _group_by_value(probes.ravel(), len(centers))

    def search_cell(cell: int) -> list[Indices]:
        members, positions = members_by_cell[cell][:MAX_CELL_ROWS], positions_by_cell[cell] // probes.shape[1]
        member_vectors = vectors.take(members)
        blocks = (positions[start : start + _QUERY_BLOCK_ROWS] for start in range(0, len(positions), _QUERY_BLOCK_ROWS))
        return [
            pair
            for block in blocks
            for pair in _search_block(rows[block], queries[block], members, member_vectors, min_cosine)
        ]

    pairs = [np.empty((2, 0), np.int64)]
    with threadpool_limits(1, "blas"):  # The products are too small to divide, so the cells run in parallel.
        for cell, cell_pairs in enumerate(map_in_threads(search_cell, range(len(centers)))):
            pairs += cell_pairs
            progress(cell / len(centers))
    found_rows, neighbors = np.concatenate(pairs, axis=1)
    return found_rows, neighbors


def _group_by_value(values: Indices, value_count: int) -> list[Indices]:
    """Return for each value its positions, in ascending order."""
    return np.split(np.argsort(values, kind="stable"), np.bincount(values, minlength=value_count).cumsum()[:-1])


def _search_block(
    rows: Indices, queries: Floats, members: Indices, member_vectors: Floats, min_cosine: float
) -> Iterator[Indices]:
    first, end = np.searchsorted(members, rows[[0, -1]])
    if not end:
        return
    cosines = queries @ member_vectors[:end].T
    np.putmask(cosines[:, first:], members[first:end] >= rows[:, None], -np.inf)
    for _ in range(NEIGHBOR_COUNT):
        best = cosines.argmax(1)
        is_close = cosines[np.arange(len(rows)), best] >= min_cosine
        rows, best = rows[is_close], best[is_close]
        yield np.stack([rows, members[best]])
        cosines = cosines if is_close.all() else cosines[is_close]
        cosines[np.arange(len(rows)), best] = -np.inf


def find_lexical_neighbors(signatures: NDArray[np.uint8], number_hashes: NDArray[np.uint32]) -> Indices:
    """Return for each row the most similar earlier row found, and the same among those with its numbers; or -1.

    Rows are sorted by several windows of their MinHashes, and compared with the next row (an LSH forest).
    """
    neighbors = np.full((2, len(signatures)), -1)
    match_counts = np.zeros(neighbors.shape, np.int64)
    numbered = np.flatnonzero(number_hashes)
    words = signatures.view(np.uint64)
    # Sorting by a hash of the whole signature pairs the texts that differ only in punctuation, even in a template.
    keys = [np.bitwise_xor.reduce(words * (2 * np.arange(words.shape[1], dtype=np.uint64) + 1), axis=1)]
    for start in range(0, signatures.shape[1], _KEY_STRIDE):
        window = signatures.take(range(start, start + _KEY_BYTES), axis=1, mode="wrap")
        keys.append(window.view(np.uint64)[:, 0])
    for key in keys:
        numbered_key = number_hashes[numbered].astype(np.uint64) << 32 | key[numbered] >> 32
        orders = np.argsort(key, kind="stable"), numbered[np.argsort(numbered_key, kind="stable")]
        for kind, order in enumerate(orders):
            ordered = signatures[order]
            counts = np.count_nonzero(ordered[1:] == ordered[:-1], axis=1)
            if kind:
                counts[number_hashes[order[1:]] != number_hashes[order[:-1]]] = 0
            for rows, others in ((order[1:], order[:-1]), (order[:-1], order[1:])):
                is_better = (rows > others) & (counts > match_counts[kind, rows])
                neighbors[kind, rows[is_better]] = others[is_better]
                match_counts[kind, rows[is_better]] = counts[is_better]
    return neighbors


def have_different_numbers(hashes: NDArray[np.uint32], other_hashes: NDArray[np.uint32]) -> NDArray[np.bool_]:
    """Return where two texts have equally many numbers but not the same, so that each has one that the other lacks."""
    return (hashes != other_hashes) & ((hashes ^ other_hashes) & NUMBER_COUNT_MASK == 0)
