"""A scoring job's result shards, read as one table."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import pyarrow as pa

from sentmill.jobs.data import shards
from sentmill.storage.tables.columns import normalize_name
from sentmill.storage.tables.formats import Format, get_format
from sentmill.storage.tables.writing import TableStream

# The four of explained relevance. The default for jobs stored without `added_column_count`.
MAX_ADDED_COLUMN_COUNT = 4


class OutputLimits:
    """Checks the output format's size limits during staging, before any row is scored."""

    def __init__(
        self, output: Path, added_column_count: int = MAX_ADDED_COLUMN_COUNT, quotation_overhead: int = 0
    ) -> None:
        self._is_sheet = get_format(output) == Format.XLSX
        self._added_column_count, self._quotation_overhead = added_column_count, quotation_overhead
        self._rows = 0
        self._columns = {shards.TRUNCATED, shards.ERROR}

    def check_table(self, staged: pa.Table) -> pa.Table:
        if self._is_sheet:
            from sentmill.storage.tables import sheet_writing  # XlsxWriter is slow to import.

            names = shards.list_columns_with_prefix((shards.CELL, shards.SOURCE, shards.ERROR), staged)
            self._columns.update(names)
            sheet_writing.check_sheet_size(self._rows + staged.num_rows, len(self._columns) + self._added_column_count)
            sheet_writing.check_header([name.removeprefix(shards.CELL) for name in names])
            for name in names:
                sheet_writing.convert_to_sheet_text(staged[name], name.removeprefix(shards.CELL), self._rows)
            for name in shards.list_columns_with_prefix(shards.TEXT, staged) if self._quotation_overhead else ():
                sheet_writing.convert_to_sheet_text(staged[name], name, self._rows, self._quotation_overhead)
            self._rows += staged.num_rows
        return staged


def merge_result_shards(paths: Sequence[Path], only_vectors: bool, check: Callable[[], None]) -> TableStream:
    types: dict[str, set[pa.DataType]] = {}
    rows = 0
    for path in paths:
        schema, row_count = shards.read_metadata(path)
        rows += row_count
        for field in schema:
            # Equal list types can hash differently: Parquet and Arrow name their element field differently.
            if field.type not in list(types.setdefault(field.name, set())):
                types[field.name].add(field.type)
    names = {"embedding": "embedding"} if only_vectors else map_output_names(list(types))
    stored_names = {output_name: stored for stored, output_name in names.items()}

    def read_columns(columns: list[str]) -> Iterator[pa.Table]:
        for path in paths:
            check()
            batch = shards.read_shard(path, [stored_names[name] for name in columns])
            yield batch.rename_columns([names[stored] for stored in batch.column_names])

    return TableStream({output_name: types[stored] for stored, output_name in names.items()}, rows, read_columns)


def map_output_names(stored: list[str]) -> dict[str, str]:
    """Return the output name of each stored column, input columns first.

    An added column gets a prefix if its name collides case-insensitively, as it would in SQL and Excel.
    """
    names = {name: name.removeprefix(shards.CELL) for name in stored if name.startswith(shards.CELL)}
    used_names = {*map(normalize_name, names.values())}
    for name in sorted((name for name in stored if name not in names), key=lambda name: name != shards.SOURCE):
        names[name] = name
        while normalize_name(names[name]) in used_names:
            names[name] = f"sentmill_{names[name]}"
    return names
