"""Read CSV, TSV and plain text. All cells are strings."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, repeat, zip_longest
from pathlib import Path

import pyarrow as pa

from sentmill.storage.tables.batch import BATCH_ROWS, Batch, deduplicate_names, split_into_batches
from sentmill.storage.tables.blocks import BlockReader, collect_batches
from sentmill.storage.tables.delimited_blocks import parse_block
from sentmill.storage.tables.dialects import DelimitedLayout, detect_layout
from sentmill.storage.tables.fasttext import is_fasttext, read_fasttext
from sentmill.storage.tables.footers import count_footer_lines, remove_footer
from sentmill.storage.tables.limits import check_column_count
from sentmill.storage.tables.options import ReadOptions
from sentmill.storage.tables.records import Record, parse_lines, parse_records
from sentmill.storage.tables.text_files import UNDECODABLE, TextFile


def read_delimited(path: Path, options: ReadOptions, expected_columns: Sequence[str]) -> Iterator[Batch]:
    file = TextFile(path, options.encoding, options.skip_rows)
    if options.delimiter is None and is_fasttext(file):
        return read_fasttext(file)
    layout = detect_layout(file, options, expected_columns)
    width = len(layout.header or ())
    if not width:
        records = _drop_trailing_empty_records(_filter_rows(parse_records(file, layout.dialect), layout))
        first_records = next(split_into_batches(records, _get_size))
        width = _compute_modal_width(first_records) if first_records else int(layout.plain)
    items = _drop_trailing_empty_records(_read_items(file, layout, width))
    batches = collect_batches(items, _get_size, lambda records: _build_batch(records, file, layout, width))
    delimiter = layout.dialect.delimiter
    if delimiter and width > 1 and not options.skip_footer and (count := count_footer_lines(file, delimiter)):
        return remove_footer(batches, count, f"the file ends in a footer: pass --skip-footer {count} to skip it")
    return batches


def _read_items(file: TextFile, layout: DelimitedLayout, width: int) -> Iterator[Record | pa.Table]:
    """Yield a table for each well-formed block after the first batch, and the records of every other block."""
    dialect, names = layout.dialect, _build_column_names(layout, width)
    keeps_blank_lines, row_count = _keeps_blank_lines(layout), 0
    with file.open() as stream:
        reader = BlockReader(file, stream)
        for block in reader.read_blocks(is_quoted=dialect.quoting != "none"):
            is_eligible = block.is_regular and row_count >= BATCH_ROWS
            if is_eligible and (table := parse_block(block.data, dialect, names, keeps_blank_lines)) is not None:
                yield table
                continue
            records = parse_lines(file, dialect, file.split_lines(block.decode()), block.line_number, reader.read_line)
            for record in _filter_rows(records, layout):
                row_count += 1
                yield record


def _build_batch(records: list[Record], file: TextFile, layout: DelimitedLayout, width: int) -> Batch:
    check_column_count(max((len(record.cells) for record in records), default=0), file.path)
    errors = [_describe_record_error(record, width, layout) for record in records]
    columns = list(zip_longest(*(record.cells for record in records)))
    columns += [(None,) * len(records)] * (width - len(columns))
    # Delimiters at the ends of lines add no column.
    while len(columns) > width and not any(columns[-1]):
        columns.pop()
    arrays = []
    for column in columns:
        try:
            arrays.append(pa.array(column, pa.string()))
        except UnicodeEncodeError:
            for index, cell in enumerate(column):
                if cell and UNDECODABLE in cell:
                    errors[index] = file.format_decode_error(records[index].line_number)
            arrays.append(pa.array([cell and cell.replace(UNDECODABLE, "\ufffd") for cell in column], pa.string()))
    return Batch(pa.table(arrays, names=_build_column_names(layout, len(arrays))), errors)


def _get_size(record: Record) -> int:
    return record.characters


def _keeps_blank_lines(layout: DelimitedLayout) -> bool:
    """Return whether a blank line is a row without text, which is true only of files with one column."""
    return layout.dialect.delimiter is None or len(layout.header or ()) == 1


def _filter_rows(records: Iterable[Record], layout: DelimitedLayout) -> Iterator[Record]:
    keeps_blank_lines = _keeps_blank_lines(layout)
    for record in records:
        is_blank = len(record.cells) == 1 and not record.cells[0].strip()
        if record.line_number >= layout.first_data_line and (keeps_blank_lines or not is_blank):
            yield record


def _drop_trailing_empty_records(items: Iterable[Record | pa.Table]) -> Iterator[Record | pa.Table]:
    """Drop the empty rows, up to a million, that spreadsheets append. Pending ones are run-length encoded."""
    pending: list[tuple[Record, int]] = []
    for is_empty, run in groupby(items, key=_is_empty_record):
        if is_empty:
            pending = [
                (next(duplicates), 1 + sum(1 for _ in duplicates))
                for _, duplicates in groupby(run, key=lambda record: record.cells)
            ]
            continue
        for record, count in pending:
            yield from repeat(record, count)
        yield from run


def _is_empty_record(item: Record | pa.Table) -> bool:
    """Return whether `item` has only delimiters and a line end. Spaces or quote marks denote an empty text."""
    return isinstance(item, Record) and not any(item.cells) and item.characters <= len(item.cells) + 1


def _compute_modal_width(records: Sequence[Record]) -> int:
    """Return the most common cell count. The smaller wins a tie, so that rows with a split text are rejected."""
    counts = Counter(len(record.cells) for record in records)
    return max(counts, key=lambda width: (width > 1, counts[width], -width))


def _describe_record_error(record: Record, width: int, layout: DelimitedLayout) -> str | None:
    if len(record.cells) == width:
        return None
    if record.misquoted:
        return f"line {record.line_number} has an unbalanced quote mark"
    # Extra cells usually mean an unquoted delimiter has split a text, except for tabs, which are rare in text.
    may_widen = layout.header is None and layout.dialect.delimiter == "\t"
    if not may_widen and any(cell.strip() for cell in record.cells[width:]):
        baseline = "the first row has" if layout.header else "other rows have"
        return f"line {record.line_number} has {len(record.cells)} cells where {baseline} {width}"
    return None


def _build_column_names(layout: DelimitedLayout, count: int) -> list[str]:
    names = layout.header or (["text"] if layout.plain else [])
    return deduplicate_names([*names, *(f"column_{position + 1}" for position in range(len(names), count))])
