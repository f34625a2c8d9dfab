"""Variable-length sequences of token ids, as one flat array and offsets."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
from numpy.typing import NDArray

TokenIds = NDArray[np.int32]
Indices = NDArray[np.int64]


def compute_offsets(lengths: Indices) -> Indices:
    """Return the start of each sequence, followed by the end of the last."""
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def gather_ranges(values: TokenIds, starts: Indices, lengths: Indices) -> TokenIds:
    """Concatenate `values[start : start + length]` for each range."""
    offsets = compute_offsets(lengths)
    shifts = starts - offsets[:-1]
    if not shifts.any():
        return values[: offsets[-1]]
    return values[np.repeat(shifts, lengths) + np.arange(offsets[-1])]


@dataclass(frozen=True)
class TokenSequences:
    token_ids: TokenIds
    # Sequence i is token_ids[offsets[i] : offsets[i + 1]].
    offsets: Indices

    @staticmethod
    def from_lists(sequences: Sequence[Sequence[int]]) -> "TokenSequences":
        lengths = np.fromiter(map(len, sequences), np.int64, len(sequences))
        return TokenSequences(np.fromiter(chain.from_iterable(sequences), np.int32), compute_offsets(lengths))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def lengths(self) -> Indices:
        return np.diff(self.offsets)

    def to_lists(self) -> list[list[int]]:
        return [ids.tolist() for ids in np.split(self.token_ids, self.offsets[1:])[:-1]]

    def take(self, indices: Indices) -> "TokenSequences":
        lengths = self.lengths[indices]
        return TokenSequences(gather_ranges(self.token_ids, self.offsets[indices], lengths), compute_offsets(lengths))

    def replace_sequences(self, indices: Indices, replacements: "TokenSequences") -> "TokenSequences":
        token_ids = np.concatenate([self.token_ids, replacements.token_ids])
        offsets = np.concatenate([self.offsets, replacements.offsets[1:] + self.offsets[-1]])
        order = np.arange(len(self))
        order[indices] = len(self) + np.arange(len(indices))
        return TokenSequences(token_ids, offsets).take(order)

    def find_sequences(self, token_mask: NDArray[np.bool_]) -> Indices:
        """Return the indices of the sequences in which `token_mask` selects a token."""
        return np.unique(np.searchsorted(self.offsets, np.flatnonzero(token_mask), "right") - 1)
