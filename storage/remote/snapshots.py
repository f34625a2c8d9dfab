"""Write a database's rows to one Parquet file, although a column's type may be known only after the last row."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from sentmill.storage.tables.cells import convert_column

_MAX_EXACT_FLOAT_INTEGER = 1 << 53


def write_snapshot(batches: Iterable[pa.Table], path: Path) -> Path:
    """Write `batches`, at least one, to `path`. A column whose type differs between them gets one that holds all."""
    part_paths: list[Path] = []
    for schema, group in groupby(_widen_batches(batches), lambda batch: batch.schema):
        part_paths.append(path.with_suffix(f".{len(part_paths)}"))
        _write_parquet(group, schema, part_paths[-1])
    if len(part_paths) == 1:
        return part_paths[0].replace(path)
    _write_parquet((_convert_batch(batch, schema) for batch in _consume_parts(part_paths)), schema, path)
    return path


def _widen_batches(batches: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Yield each batch in a schema that also holds all earlier batches."""
    types: dict[str, pa.DataType] = {}
    has_large_integers: set[str] = set()
    for batch in batches:
        for name, column in zip(batch.column_names, batch.columns, strict=True):
            extremes = pc.min_max(column).as_py().values() if column.type == pa.int64() else ()
            if any(abs(value or 0) > _MAX_EXACT_FLOAT_INTEGER for value in extremes):
                has_large_integers.add(name)
            candidates = {types.get(name, pa.null()), column.type} - {pa.null()} or {pa.null()}
            if candidates == {pa.int64(), pa.float64()} and name not in has_large_integers:
                candidates = {pa.float64()}
            types[name] = candidates.pop() if len(candidates) == 1 else pa.string()
        yield _convert_batch(batch, pa.schema(types))


def _convert_batch(batch: pa.Table, schema: pa.Schema) -> pa.Table:
    return pa.table([convert_column(batch[field.name], field.type) for field in schema], schema=schema)


def _write_parquet(batches: Iterable[pa.Table], schema: pa.Schema, path: Path) -> None:
    with pq.ParquetWriter(path, schema, use_dictionary=False, write_statistics=False, compression="none") as writer:
        for batch in batches:
            writer.write_table(batch)
    pa.default_memory_pool().release_unused()  # The allocator would keep these pages while the snapshot is read.


def _consume_parts(paths: Iterable[Path]) -> Iterator[pa.Table]:
    """Yield the row groups of each file, and then remove it."""
    for path in paths:
        with pq.ParquetFile(path) as file:
            yield from map(file.read_row_group, range(file.num_row_groups))
        path.unlink()
