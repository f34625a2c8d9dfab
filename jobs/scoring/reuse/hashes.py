"""64-bit hashes of rows' texts, and a table of the rows that still lack a result."""

from collections.abc import Iterable
from itertools import repeat

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from sentmill.jobs.data import shards

HASH_TYPE = np.dtype("<u8")
# The filter has about 2**5 entries for each row, up to 16 MB.
_FILTER_EXTRA_BITS, _MAX_FILTER_BITS = 5, 24


def hash_texts(shard: pa.Table) -> NDArray[np.uint64]:
    """Return an odd hash of each row's texts, or 0 if the row has an error."""
    seeds: Iterable[int] = repeat(0)
    for texts in shards.select_texts(shard).columns:
        seeds = map(xxh3_64_intdigest, texts.cast(pa.binary()).fill_null(b"").to_numpy(), seeds)
    hashes: NDArray[np.uint64] = np.fromiter(seeds, HASH_TYPE, len(shard)) | np.uint64(1)
    hashes[shard[shards.ERROR].is_valid().to_numpy()] = 0
    return hashes


class PendingRows:
    """The rows that still lack a result, by hash."""

    def __init__(self, hashes: NDArray[np.uint64]) -> None:
        self.is_pending = hashes != 0
        self.count = int(self.is_pending.sum())
        self._rows = np.argsort(hashes)
        self._hashes = hashes[self._rows]
        self._compact()

    def find_matches(self, hashes: NDArray[np.uint64]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """Return the pending rows whose hash is in `hashes`, in ascending order, and for each its index there."""
        candidates = np.flatnonzero(self._filter.take((hashes >> self._shift).view(np.int64)))
        distinct_hashes, first_indices = np.unique(hashes[candidates], return_index=True)
        starts = self._hashes.searchsorted(distinct_hashes)
        counts = self._hashes.searchsorted(distinct_hashes, "right") - starts
        rows = self._rows[np.repeat(starts - (counts.cumsum() - counts), counts) + np.arange(counts.sum())]
        order = np.argsort(rows)
        order = order[self.is_pending[rows[order]]]
        return rows[order], np.repeat(candidates[first_indices], counts)[order]

    def remove(self, rows: NDArray[np.intp]) -> None:
        self.is_pending[rows] = False
        self.count -= len(rows)
        if self.count < len(self._rows) // 2:
            self._compact()

    def _compact(self) -> None:
        """Drop the removed rows, and rebuild the filter of hash prefixes that spares most hashes a binary search."""
        mask = self.is_pending[self._rows]
        self._rows, self._hashes = self._rows[mask], self._hashes[mask]
        bit_count = min(self.count.bit_length() + _FILTER_EXTRA_BITS, _MAX_FILTER_BITS)
        self._shift = np.uint64(64 - bit_count)
        self._filter = np.zeros(1 << bit_count, np.bool_)
        self._filter[self._hashes >> self._shift] = True
