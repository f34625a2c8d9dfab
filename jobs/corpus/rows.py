"""The results of a job's shard steps, as one memory-mapped table."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sentmill.jobs.corpus.payloads import ShardFile
from sentmill.jobs.corpus.spec import EMBEDDING
from sentmill.jobs.corpus.vectors import Indices, Vectors, group_by_block
from sentmill.jobs.data import shards
from sentmill.storage.tables.cells import convert_column, convert_to_text
from sentmill.storage.tables.fields import extract_field, join_texts


class Corpus:
    """An index counts only the valid rows of `files`. A row counts all rows of the input, from 0."""

    def __init__(self, files: Sequence[ShardFile]) -> None:
        self._files = files
        self.tables = [shards.read_shard(file.path) for file in files]
        # The first row of each table, then the end of the last.
        self.row_offsets = np.cumsum([files[0].first_row if files else 0, *map(len, self.tables)])

    def __len__(self) -> int:
        return len(self.row_indices)

    @cached_property
    def row_indices(self) -> Indices:
        """The row of each index."""
        errors = pa.chunked_array([chunk for table in self.tables for chunk in table[shards.ERROR].chunks], pa.string())
        return np.flatnonzero(errors.is_null().to_numpy()) + self.row_offsets[0]

    @cached_property
    def vectors(self) -> Vectors:
        chunks = [chunk for table in self.tables for chunk in table[EMBEDDING].chunks]
        return Vectors(
            [
                chunk.flatten().to_numpy().reshape(row_count, -1)
                for chunk in chunks
                if (row_count := len(chunk) - chunk.null_count)
            ]
        )

    @cached_property
    def texts(self) -> pa.ChunkedArray:
        chunks = []
        for file, table in zip(self._files, self.tables, strict=True):
            if table[shards.ERROR].null_count:
                fields = ((shards.CELL + name, *keys) for name, *keys in file.text_fields)
                texts = join_texts([convert_to_text(extract_field(table, field, len(table))) for field in fields])
                chunks += _select_valid_rows(pa.table([texts], ["text"]), table)["text"].chunks
        return pa.chunked_array(chunks, pa.string())

    def read_column(self, name: str) -> pa.ChunkedArray:
        """Return the value at each index, which is null where a shard lacks the column."""
        tables = []
        for table in self.tables:
            values = table.select([name]) if name in table.column_names else pa.table({name: pa.nulls(len(table))})
            tables.append(_select_valid_rows(values, table))
        return _concatenate_tables(tables or [pa.table({name: pa.nulls(0)})])[name]

    def find_indices(self, start: int, stop: int) -> Indices:
        """Return the indices of the valid rows from `start` to `stop`."""
        first, end = np.searchsorted(self.row_indices, [start, stop])
        return np.arange(first, end)

    def find_distinct(self) -> tuple[Indices, Indices]:
        """Return the first index of each distinct text in ascending order, and each index's position among those."""
        return find_distinct(self.texts)

    def take_texts(self, indices: NDArray[Any]) -> pa.ChunkedArray:
        """Return the texts at `indices`, which may exceed the 2 GB of one string array."""
        return self.texts.cast(pa.large_string()).take(indices)

    def take_rows(self, rows: NDArray[Any], names: Sequence[str]) -> pa.Table:
        """Return `rows` with those of the columns `names` that their shards have."""
        tables, positions = [], []
        for block, block_positions, block_rows in group_by_block(self.row_offsets, rows):
            table = self.tables[block]
            present = set(table.column_names)
            # The extra column keeps the row count of a shard that has none of `names`.
            taken = table.select([name for name in names if name in present]).take(block_rows)
            tables.append(pa.table([*taken.columns, pa.nulls(len(block_rows))], [*taken.column_names, ""]))
            positions.append(block_positions)
        if len(tables) < 2:
            return tables[0].drop_columns("") if tables else pa.table({})
        return _concatenate_tables(tables).take(np.argsort(np.concatenate(positions))).drop_columns("")


def find_distinct(texts: pa.Array | pa.ChunkedArray) -> tuple[Indices, Indices]:
    """Return the first index of each distinct text in ascending order, and each text's position among those."""
    encoded = pc.dictionary_encode(pa.chunked_array(texts).cast(pa.large_string()))
    # Codes are assigned in order of first occurrence, across chunks.
    inverse = np.concatenate([np.zeros(0, np.int64), *(chunk.indices.to_numpy() for chunk in encoded.chunks)])
    return np.flatnonzero(np.diff(np.maximum.accumulate(inverse), prepend=-1)), inverse


def _select_valid_rows(values: pa.Table, shard: pa.Table) -> pa.Table:
    errors = shard[shards.ERROR]
    return values if errors.null_count == len(errors) else values.filter(errors.is_null())


def _concatenate_tables(tables: Sequence[pa.Table]) -> pa.Table:
    """Concatenate `tables`. A missing column becomes null, and one whose type differs between them becomes text."""
    types: dict[str, pa.DataType] = {}
    for field in (field for table in tables for field in table.schema if field.type != pa.null()):
        if types.setdefault(field.name, field.type) != field.type:
            types[field.name] = pa.string()
    converted = [
        pa.table(
            {
                name: column if column.type == pa.null() else convert_column(column, types[name])
                for name, column in zip(table.column_names, table.columns, strict=True)
            }
        )
        for table in tables
    ]
    return pa.concat_tables(converted, promote_options="default")
