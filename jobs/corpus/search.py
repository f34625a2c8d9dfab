"""Exact nearest-neighbor search by inner product, in blocks: with NumPy on a CPU, and with torch on a GPU."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sentmill.jobs.corpus.vectors import Indices, Vectors
from sentmill.jobs.inference.device import Device
from sentmill.jobs.inference.weights import Floats

# Takes the completed fraction.
Progress = Callable[[float], None]

_QUERY_BLOCK_ROWS = 1024
_CORPUS_BLOCK_ROWS = 8192
_GPU_QUERY_BLOCK_ROWS = 4096
_GPU_CORPUS_BLOCK_ROWS = 32_768
# The number of column groups, per neighbor, whose maxima bound a row's k-th score from below.
_GROUPS_PER_NEIGHBOR = 4
_INDEX_MASK = (1 << 32) - 1


class Neighbors(NamedTuple):
    """[queries, k] arrays, best first and then by index. A missing neighbor has index -1 and score -inf."""

    indices: Indices
    scores: Floats

    def select_rows(self, rows: slice) -> "Neighbors":
        """Return views of `rows`."""
        return Neighbors(self.indices[rows], self.scores[rows])


def create_neighbors(query_count: int, k: int) -> Neighbors:
    """Return a result in which every neighbor is missing."""
    return Neighbors(np.full((query_count, k), -1), np.full((query_count, k), -np.inf, np.float32))


def ignore_progress(_: float) -> None:
    pass


def search_exact(
    queries: Vectors | Floats, corpus: Vectors | Floats, k: int, device: Device, progress: Progress | None = None
) -> Neighbors:
    """Return the `k` rows of `corpus`, or all if it has fewer, with the highest inner product with each query."""
    queries, corpus, progress = Vectors.wrap(queries), Vectors.wrap(corpus), progress or ignore_progress
    k = min(k, len(corpus))
    if device.is_gpu and k:
        return search_with_torch(queries, corpus, k, device.name, progress)
    best = create_neighbors(len(queries), k)
    buffer = np.empty(min(len(queries), _QUERY_BLOCK_ROWS) * min(len(corpus), _CORPUS_BLOCK_ROWS), np.float32)
    for offset, block in corpus.iterate_blocks(_CORPUS_BLOCK_ROWS) if k else ():
        for start, query_block in queries.iterate_blocks(_QUERY_BLOCK_ROWS):
            scores = buffer[: len(query_block) * len(block)].reshape(len(query_block), -1)
            np.matmul(query_block, block.T, out=scores)
            stop = start + len(query_block)
            merge_block(best.select_rows(slice(start, stop)), scores, offset)
            progress((offset + len(block) * stop / len(queries)) / len(corpus))
    return best


def merge_block(best: Neighbors, scores: Floats, offset: int) -> None:
    """Update `best` in place with `scores`, whose columns are the indices from `offset`, above all those in `best`."""
    k, thresholds = best.scores.shape[1], best.scores[:, -1]
    group_count = _GROUPS_PER_NEIGHBOR * k
    if offset < scores.shape[1] and scores.shape[1] >= group_count:
        groups = scores[:, : scores.shape[1] // group_count * group_count].reshape(len(scores), -1, group_count)
        lower_bounds = np.partition(groups.max(1), -k)[:, -k]
        thresholds = np.maximum(thresholds, np.nextafter(lower_bounds, -np.inf))
    candidates = np.flatnonzero(scores > thresholds[:, None])
    rows, columns = np.divmod(candidates, scores.shape[1])
    counts = np.bincount(rows, minlength=len(scores))
    keys = np.full((len(scores), k + counts.max(initial=0)), np.iinfo(np.int64).max)
    keys[:, :k] = _encode_keys(best.scores.view(np.int32).astype(np.int64), best.indices)
    ranks = np.arange(len(rows)) - (counts.cumsum() - counts)[rows]
    keys[rows, k + ranks] = _encode_keys(scores.ravel()[candidates].view(np.int32).astype(np.int64), columns + offset)
    best.indices[:], best.scores[:] = _decode_keys(np.sort(keys)[:, :k])


def select_best(indices: Indices, scores: Floats, k: int) -> Neighbors:
    """Return the `k` best candidates in each row."""
    keys = _encode_keys(np.ascontiguousarray(scores, np.float32).view(np.int32).astype(np.int64), indices)
    return _decode_keys(np.sort(keys)[:, :k])


def search_with_torch(queries: Vectors, corpus: Vectors, k: int, device_name: str, progress: Progress) -> Neighbors:
    import torch

    best = torch.full((len(queries), k), np.iinfo(np.int64).max, device=device_name)
    for offset, block in corpus.iterate_blocks(_GPU_CORPUS_BLOCK_ROWS):
        corpus_block = torch.tensor(block, device=device_name)
        indices = torch.arange(offset, offset + len(block), device=device_name)
        for start, query_block in queries.iterate_blocks(_GPU_QUERY_BLOCK_ROWS):
            scores, stop = torch.tensor(query_block, device=device_name) @ corpus_block.T, start + len(query_block)
            top_scores, columns = scores.topk(min(k + 1, len(block)))
            keys = _encode_keys(top_scores.view(torch.int32).long(), indices[columns])[:, :k]
            if len(block) > k:  # `topk` breaks ties arbitrarily, which matters only at the cutoff.
                tied = torch.nonzero(top_scores[:, k - 1] == top_scores[:, k])[:, 0]
                keys[tied] = _encode_keys(scores[tied].view(torch.int32).long(), indices).topk(k, largest=False).values
            best[start:stop] = torch.cat([best[start:stop], keys], 1).topk(k, largest=False).values
            progress((offset + len(block) * stop / len(queries)) / len(corpus))
    return _decode_keys(best.cpu().numpy())


def _encode_keys(score_bits: Any, indices: Any) -> Any:
    """Return int64 keys that ascend with descending score, then with the index. The arrays are NumPy's or torch's."""
    return (~_flip_negatives(score_bits) << 32) | (indices & _INDEX_MASK)


def _decode_keys(keys: NDArray[np.int64]) -> Neighbors:
    scores = _flip_negatives(~(keys >> 32)).astype(np.int32).view(np.float32)
    return Neighbors(keys.astype(np.int32).astype(np.int64), scores)


def _flip_negatives(bits: Any) -> Any:
    """Map the bits of float32 values to integers in the same order, and back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)
