"""Read one sheet of a workbook as a table, preserving text, number and date types."""

from collections.abc import Iterator, Sequence
from datetime import date, datetime
from itertools import islice, repeat, zip_longest
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa

from sentmill.storage.errors import InputError
from sentmill.storage.tables.batch import Batch, deduplicate_names, split_into_batches
from sentmill.storage.tables.cells import JSON
from sentmill.storage.tables.columns import format_names, normalize_name
from sentmill.storage.tables.headers import count_extra_header_rows, find_header, has_names, sample_records
from sentmill.storage.tables.limits import check_column_count
from sentmill.storage.tables.options import ReadOptions
from sentmill.storage.tables.records import Record
from sentmill.storage.tables.workbooks import WorkbookReader, open_workbook

_TYPES = {str: pa.string(), date: pa.date32(), datetime: pa.timestamp("ms"), type(None): pa.null()}


def read_sheet(path: Path, options: ReadOptions, expected_columns: Sequence[str]) -> Iterator[Batch]:
    with open_workbook(path) as workbook:
        sheet, sample = _choose_sheet(workbook, path, options, expected_columns)
        if not sample:
            yield Batch(pa.table({}), [])
            return
        # A table need not start in column A.
        column_offset = min(next(index for index, cell in enumerate(record.cells) if cell.strip()) for record in sample)
        sample = [record._replace(cells=record.cells[column_offset:]) for record in sample]
        header = None if options.header is False else find_header(path, sample, options, expected_columns)
        names = dict(enumerate(header.cells if header else [], start=column_offset))
        if header:
            header = sample[sample.index(header) + count_extra_header_rows(header, sample)]
        width = len(names) or max(len(record.cells) for record in sample)
        rows = islice(workbook.iterate_rows(sheet), header.line_number if header else sample[0].line_number - 1, None)
        for batch in split_into_batches(_drop_blank_rows(rows, keep_inner=width == 1), get_size=_estimate_size):
            check_column_count(max(map(len, batch), default=0), path)
            columns = dict(enumerate(zip_longest(*batch)))
            # Cells beside the table are kept too, after its own columns.
            filled_indices = [index for index, cells in columns.items() if any(cell is not None for cell in cells)]
            indices = dict.fromkeys([*range(column_offset, column_offset + width), *filled_indices])
            arrays = [_build_array(columns.get(index, [None] * len(batch))) for index in indices]
            column_names = deduplicate_names(names.get(index, f"column_{index + 1}") for index in indices)
            yield Batch(pa.table(arrays, names=column_names), [None] * len(batch))


def _choose_sheet(
    workbook: WorkbookReader, path: Path, options: ReadOptions, expected_columns: Sequence[str]
) -> tuple[str, list[Record]]:
    """Return the sheet's name and first rows. Raise `InputError` if several sheets qualify."""
    names = list(workbook.is_visible)
    if options.sheet is not None:
        numbered = [name for number, name in enumerate(names, start=1) if str(number) == options.sheet]
        candidates = [name for name in names if normalize_name(name) == normalize_name(options.sheet)][:1] or numbered
        if not candidates:
            raise InputError(f"{path} has no sheet {options.sheet!r}. Choose from {format_names(names)}.")
    else:
        candidates = [name for name in names if workbook.is_visible[name]]
    samples = {
        name: sample
        for name in candidates
        if (sample := sample_records(_read_records(workbook, name, options.skip_rows)))
    }
    matches = [
        name for name, sample in samples.items() if any(has_names(record, expected_columns) for record in sample)
    ]
    if len(selected := matches or list(samples)) > 1:
        raise InputError(
            f"{path} has several sheets: {format_names(names)}. Choose one with --sheet, "
            f"or save it as a file of its own."
        )
    return (selected[0], samples[selected[0]]) if selected else ("", [])


def _read_records(workbook: WorkbookReader, sheet: str, skip_rows: int) -> Iterator[Record]:
    for number, values in islice(enumerate(workbook.iterate_rows(sheet), start=1), skip_rows, None):
        yield Record(number, ["" if value is None else str(value) for value in values], _estimate_size(values))


def _drop_blank_rows(rows: Iterator[list[Any]], keep_inner: bool) -> Iterator[list[Any]]:
    """Yield the non-blank `rows`, and with `keep_inner` also the blank rows that precede one."""
    blank_count = 0
    for values in rows:
        if values:
            yield from repeat([], blank_count if keep_inner else 0)
            yield values
        blank_count = 0 if values else blank_count + 1


def _estimate_size(values: list[Any]) -> int:
    return sum(len(value) if isinstance(value, str) else 8 for value in values)


def _build_array(values: Sequence[Any]) -> pa.Array:
    """Return `values` as an array. Numbers are stored as JSON, so that each cell of a mixed column keeps its type."""
    value_types = {type(value) for value in values if value is not None} or {type(None)}
    if len(value_types) == 1 and (data_type := _TYPES.get(value_types.pop())):
        return pa.array(values, data_type)
    sources = [msgspec.json.encode(str(value) if isinstance(value, date) else value) for value in values]
    return pa.ExtensionArray.from_storage(JSON, pa.array(sources, pa.string()))
