"""Shard files: uncompressed Arrow IPC streams, or Parquet in jobs stored by earlier versions.

A staged shard has the input's cells, the texts to score and any `error` found while reading. A result shard has
the same cells and the added columns. Cells carry a prefix, so that no name in a user's file can clash.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

CELL = "cell:"
TEXT = "text:"
SOURCE = "source"
ERROR = "error"
TRUNCATED = "truncated"


def write_shard(table: pa.Table, path: Path) -> Path:
    with open_shard_writer(path, table.schema) as writer:
        for batch in table.combine_chunks().to_batches() or [pa.RecordBatch.from_pylist([], table.schema)]:
            writer.write_batch(batch)
    return path


@contextmanager
def open_shard_writer(path: Path, schema: pa.Schema) -> Iterator[pa.RecordBatchStreamWriter]:
    path.unlink(missing_ok=True)  # Truncating the file would invalidate the tables that map it.
    with pa.OSFile(os.fsencode(path), "wb") as file, pa.ipc.new_stream(file, schema) as writer:
        yield writer


def read_shard(path: Path, columns: list[str] | None = None) -> pa.Table:
    """Return those of `columns` that the shard has, or all. The table's buffers are a read-only memory map."""
    with pa.memory_map(os.fsencode(path)) as file:
        if _is_parquet(file):
            return pq.ParquetFile(file).read(columns, use_threads=False)
        table = pa.ipc.open_stream(file).read_all()
    available = set(table.column_names)
    return table if columns is None else table.select([name for name in columns if name in available])


def read_metadata(path: Path) -> tuple[pa.Schema, int]:
    """Return the shard's schema and row count."""
    with pa.memory_map(os.fsencode(path)) as file:
        if _is_parquet(file):
            parquet_file = pq.ParquetFile(file)
            return parquet_file.schema_arrow, parquet_file.metadata.num_rows
        reader = pa.ipc.open_stream(file)
        return reader.schema, sum(map(len, reader))


def _is_parquet(file: pa.NativeFile) -> bool:
    return bool(file.read_at(4, 0) == b"PAR1")


def list_columns_with_prefix(prefix: str | tuple[str, ...], table: pa.Table) -> list[str]:
    return [name for name in table.column_names if name.startswith(prefix)]


def select_texts(table: pa.Table) -> pa.Table:
    return table.select(list_columns_with_prefix(TEXT, table))


def get_inputs(table: pa.Table) -> list[tuple[str, ...]]:
    return list(zip(*(texts.to_pylist() for texts in select_texts(table).columns), strict=True))
