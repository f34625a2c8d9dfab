"""The files of a corpus job's last stage: the added columns of each output row, and the input row that it shows."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sentmill.jobs.corpus.payloads import CorpusRequest
from sentmill.jobs.corpus.rows import Corpus
from sentmill.jobs.data import shards
from sentmill.jobs.scoring.results import map_output_names
from sentmill.storage.tables.writing import TableStream

ROW = "row"

_BATCH_BYTES = 16 << 20
_MAX_BATCH_ROWS = 1 << 17


def write_results(
    request: CorpusRequest[Any], corpus: Corpus, indices: NDArray[Any], columns: pa.Table, in_input_order: bool = True
) -> None:
    """Write one output row for each of `indices`, with that row of `columns`.

    With `in_input_order`, the step's rejected rows are added with nulls, and all rows are sorted stably.
    """
    rows = corpus.row_indices[indices]
    if in_input_order:
        valid_rows = corpus.row_indices[corpus.find_indices(request.start, request.stop)]
        rejected_rows = np.setdiff1d(np.arange(request.start, request.stop), valid_rows, assume_unique=True)
        rows = np.concatenate([rows, rejected_rows])
        order = np.argsort(rows, kind="stable")
        rows, columns = rows[order], columns.take(pa.array(order, mask=order >= len(indices)))
    shards.write_shard(pa.table([*columns.columns, rows], [*columns.column_names, ROW]), request.output_path)


class OutputTable:
    """Joins the results in `paths` with the cells, `truncated` and `error` of their input rows."""

    def __init__(self, corpus: Corpus, paths: Sequence[Path]) -> None:
        self._corpus = corpus
        self._results = [shards.read_shard(path) for path in paths]
        self._input_types = collect_types(corpus.tables, (shards.CELL, shards.SOURCE))
        self._status_types = {shards.TRUNCATED: {pa.bool_()}, shards.ERROR: {pa.string()}}
        self._row_bytes = measure_row_bytes(corpus)

    def build_stream(self, check: Callable[[], None]) -> TableStream:
        types = self._input_types | self._collect_added_types() | self._status_types
        names = self._map_names(list(types))

        def read_columns(columns: list[str]) -> Iterator[pa.Table]:
            selected = [stored for stored, name in names.items() if name in columns]
            input_names = [name for name in selected if name in self._input_types or name in self._status_types]
            for results in self._iterate_batches():
                check()
                cells = self._corpus.take_rows(results[ROW].to_numpy(), input_names)
                values = dict(zip(cells.column_names, cells.columns, strict=True))
                values |= self._read_added_columns(results, selected)
                yield pa.table({names[name]: values[name] for name in selected if name in values})

        row_count = sum(map(len, self._results))
        return TableStream({name: types[stored] for stored, name in names.items()}, row_count, read_columns)

    def _collect_added_types(self) -> dict[str, set[pa.DataType]]:
        return {name: types for name, types in collect_types(self._results, "").items() if name != ROW}

    def _map_names(self, stored_names: list[str]) -> dict[str, str]:
        return map_output_names(stored_names)

    def _read_added_columns(self, results: pa.Table, names: Sequence[str]) -> dict[str, pa.ChunkedArray]:
        return {name: results[name] for name in results.column_names if name in names}

    def _iterate_batches(self) -> Iterator[pa.Table]:
        """Yield slices of the results. In input order, a slice stays in one shard, so its cells keep their types."""
        batch_rows = min(_MAX_BATCH_ROWS, max(1, _BATCH_BYTES // self._row_bytes))
        for results in self._results:
            rows, starts = results[ROW].to_numpy(), np.arange(0, len(results), batch_rows)
            is_sorted = (np.diff(rows) >= 0).all()
            boundaries = np.searchsorted(rows, self._corpus.row_offsets) if is_sorted else [len(rows)]
            edges = np.union1d(starts, boundaries).tolist()
            yield from (results.slice(start, stop - start) for start, stop in pairwise(edges))


def collect_types(tables: Sequence[pa.Table], prefix: str | tuple[str, ...]) -> dict[str, set[pa.DataType]]:
    """Return the types that each column whose name starts with `prefix` has in `tables`."""
    types: dict[str, set[pa.DataType]] = {}
    for field in (field for table in tables for field in table.schema if field.name.startswith(prefix)):
        if field.type not in list(types.setdefault(field.name, set())):  # Equal list types can hash differently.
            types[field.name].add(field.type)
    return types


def measure_row_bytes(corpus: Corpus) -> int:
    """Return the largest mean size of a row's cells among the shards, and at least 1."""
    sizes = (
        table.select(shards.list_columns_with_prefix(shards.CELL, table)).nbytes // max(len(table), 1)
        for table in corpus.tables
    )
    return max([1, *sizes])
