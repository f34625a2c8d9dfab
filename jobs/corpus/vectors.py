"""A matrix whose rows stay in the memory maps of several shards."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sentmill.jobs.inference.weights import Floats

Indices = NDArray[np.int64]

_BLOCK_ROWS = 8192


class Vectors:
    def __init__(self, blocks: Sequence[Floats], selection: Indices | None = None) -> None:
        """`selection` restricts the matrix to these rows of the concatenated `blocks`."""
        self._blocks, self._selection = blocks, selection
        self._offsets = np.cumsum([0, *map(len, blocks)])
        self.dimension: int = blocks[0].shape[1] if blocks else 0

    @staticmethod
    def wrap(vectors: "Vectors | Floats") -> "Vectors":
        return vectors if isinstance(vectors, Vectors) else Vectors([np.asarray(vectors, np.float32)])

    def __len__(self) -> int:
        return int(self._offsets[-1]) if self._selection is None else len(self._selection)

    def __getitem__(self, rows: slice) -> Floats:
        """Return consecutive `rows`, as a read-only view if one block holds them all."""
        start, stop, step = rows.indices(len(self))
        if self._selection is None and step == 1 and start < stop:
            block = int(np.searchsorted(self._offsets, start, "right")) - 1
            if stop <= self._offsets[block + 1]:
                return self._blocks[block][start - self._offsets[block] : stop - self._offsets[block]]
        return self.take(np.arange(start, stop, step))

    def take(self, indices: NDArray[Any]) -> Floats:
        """Return a copy of the rows at `indices`, which may have any shape."""
        rows = indices if self._selection is None else self._selection[indices]
        if len(self._blocks) == 1:
            return self._blocks[0].take(rows, axis=0)
        taken = np.empty((rows.size, self.dimension), np.float32)
        for block, positions, block_rows in group_by_block(self._offsets, rows.ravel()):
            taken[positions] = self._blocks[block].take(block_rows, axis=0)
        return taken.reshape(*rows.shape, self.dimension)

    def select(self, indices: NDArray[Any]) -> "Vectors":
        """Return the rows at `indices`, without copying them."""
        if len(indices) == len(self) and np.array_equal(indices, np.arange(len(self))):
            return self
        return Vectors(self._blocks, indices if self._selection is None else self._selection[indices])

    def iterate_blocks(self, row_count: int = _BLOCK_ROWS) -> Iterator[tuple[int, Floats]]:
        """Yield the index of the first row and the rows of each block of at most `row_count` rows."""
        for start in range(0, len(self), row_count):
            yield start, self[start : start + row_count]


def group_by_block(offsets: NDArray[Any], rows: NDArray[Any]) -> Iterator[tuple[int, Indices, Indices]]:
    """Yield each block that holds some of `rows`, their positions in `rows`, and their indices in the block."""
    blocks = np.searchsorted(offsets, rows, "right") - 1
    order = np.argsort(blocks.astype(np.min_scalar_type(len(offsets))), kind="stable")  # A radix sort.
    for positions in np.split(order, np.flatnonzero(np.diff(blocks[order])) + 1) if len(rows) else ():
        block = int(blocks[positions[0]])
        yield block, positions, rows[positions] - offsets[block]
