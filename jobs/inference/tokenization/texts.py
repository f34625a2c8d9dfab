"""A model's inputs as Arrow columns, so that no step between a shard and the tokenizer loops over rows."""

from collections.abc import Iterator, Sequence
from typing import Any, overload

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

# One text, or a pair.
Input = tuple[str, ...]


class TextColumns(Sequence[Input]):
    """One column of texts, or two for pairs."""

    def __init__(self, *columns: pa.Array | pa.ChunkedArray) -> None:
        arrays = (column.cast(pa.large_string()) for column in columns)
        self.columns = [array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array for array in arrays]

    @staticmethod
    def from_rows(inputs: Sequence[Input]) -> "TextColumns":
        if isinstance(inputs, TextColumns):
            return inputs
        columns = zip(*inputs, strict=True) if inputs else [()]
        return TextColumns(*(pa.array(column, pa.large_string()) for column in columns))

    def __len__(self) -> int:
        return len(self.columns[0]) if self.columns else 0

    def __iter__(self) -> Iterator[Input]:
        return zip(*(column.to_pylist() for column in self.columns), strict=True)

    @overload
    def __getitem__(self, index: int) -> Input: ...

    @overload
    def __getitem__(self, index: slice) -> "TextColumns": ...

    def __getitem__(self, index: int | slice) -> "Input | TextColumns":
        if isinstance(index, slice):
            return TextColumns(*(column[index] for column in self.columns))
        return tuple(column[index].as_py() for column in self.columns)

    def take(self, indices: NDArray[Any]) -> "TextColumns":
        return TextColumns(*(column.take(indices) for column in self.columns))

    def stack_columns(self) -> "TextColumns":
        """Return one column: every first text, then every second text."""
        return TextColumns(pa.concat_arrays(self.columns))

    def deduplicate(self) -> "tuple[TextColumns, NDArray[np.int32] | None]":
        """Return the distinct rows and each row's index among them, which is None if no row repeats."""
        keys = np.zeros(len(self), np.int64)
        for column in self.columns:
            encoded = pc.dictionary_encode(column)
            if len(encoded.dictionary) == len(self):
                return self, None
            keys = keys * len(encoded.dictionary) + encoded.indices.to_numpy()
        encoded = pc.dictionary_encode(pa.array(keys))
        inverse = encoded.indices.to_numpy()
        representatives = np.empty(len(encoded.dictionary), np.int64)
        representatives[inverse] = np.arange(len(self))
        return self.take(representatives), inverse
