"""The token sequences that a model reads, and their batches."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sentmill.jobs.inference.tokenization.ragged import Indices, TokenIds, TokenSequences


@dataclass(frozen=True)
class Batch:
    """Windows of one exact length, as [windows, tokens] matrices that need neither padding nor a mask."""

    rows: Indices
    ids: TokenIds
    types: TokenIds

    def split_in_half(self) -> list["Batch"]:
        halves = (np.array_split(array, 2) for array in (self.rows, self.ids, self.types))
        return [Batch(*arrays) for arrays in zip(*halves, strict=True)]


@dataclass(frozen=True)
class Windows(TokenSequences):
    """An input has one window, several if it is read in chunks, and none if the model cannot read it."""

    token_types: TokenIds
    # For each window, in ascending order.
    input_indices: Indices
    # For each input.
    truncated: NDArray[np.bool_]

    def iterate_batches(self, tokens_per_batch: int) -> Iterator[Batch]:
        """Yield the longest windows first, so that peak memory is allocated once and short batches balance the end."""
        lengths, has_types = self.lengths, self.token_types.any()
        # NumPy radix-sorts 16-bit keys.
        order = np.argsort(lengths.astype(np.min_scalar_type(lengths.max(initial=0))), kind="stable")
        for rows in reversed(np.split(order, np.flatnonzero(np.diff(lengths[order])) + 1) if len(self) else []):
            length = int(lengths[rows[0]])
            positions = self.offsets[rows, None] + np.arange(length)
            ids = self.token_ids[positions]
            types = self.token_types[positions] if has_types else np.zeros(ids.shape, np.int32)
            batch_size = max(1, tokens_per_batch // length)
            for start in range(0, len(rows), batch_size):
                selection = slice(start, start + batch_size)
                yield Batch(rows[selection], ids[selection], types[selection])
