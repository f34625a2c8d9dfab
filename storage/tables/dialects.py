"""Detect the dialect and header of a delimited file."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from sentmill.storage.errors import InputError
from sentmill.storage.tables.blocks import BlockReader
from sentmill.storage.tables.escapes import has_only_sql_escapes
from sentmill.storage.tables.formats import Format, get_input_format
from sentmill.storage.tables.headers import (
    SAMPLE_ROWS,
    AmbiguousLayoutError,
    count_extra_header_rows,
    find_header,
    has_names,
    sample_records,
)
from sentmill.storage.tables.options import NO_DELIMITER, Quoting, ReadOptions
from sentmill.storage.tables.records import Dialect, Record, parse_lines, parse_records
from sentmill.storage.tables.text_files import UNDECODABLE, TextFile

DELIMITERS = "\t,;|"
# Detection of the quoting stops when one dialect is ahead by this many records.
_DECISIVE_LEAD = 1000
_MAX_ESCAPE_BLOCKS = 6
_EXCEL_HINT = re.compile(r"sep=(.)\s*")


@dataclass(frozen=True)
class DelimitedLayout:
    dialect: Dialect
    # The header's cells, or None if the file has none.
    header: list[str] | None
    # Records that begin before this line are a title or the header.
    first_data_line: int
    # Plain text, as opposed to a table with one column.
    plain: bool = False
    has_extra_header_rows: bool = False


def detect_layout(file: TextFile, options: ReadOptions, expected_columns: Sequence[str]) -> DelimitedLayout:
    lines = list(islice(file, SAMPLE_ROWS))
    is_table = get_input_format(file.path) in (Format.CSV, Format.TSV) or any(
        has_names(record, expected_columns)
        for candidate in DELIMITERS
        if expected_columns
        for record in islice(parse_records(file, Dialect(candidate)), 1)
    )
    hint = _EXCEL_HINT.fullmatch(lines[0]) if is_table and lines else None
    explicit_delimiter = options.delimiter or (hint and hint[1])
    if explicit_delimiter:
        delimiter = None if explicit_delimiter == NO_DELIMITER else explicit_delimiter
    elif is_table:
        delimiter = _detect_delimiter(file, lines, has_header=options.header is not False)
    else:
        # Commas are common in prose, so only tabs make a .txt file a table.
        has_tab = ["\t" in line.lstrip("\t") for line in lines if line.strip()]
        delimiter = "\t" if 2 * sum(has_tab) > len(has_tab) else None
    plain = delimiter is None and not is_table
    quoting = options.quoting if options.quoting != "auto" else "none" if plain else _detect_quoting(file, delimiter)
    dialect = _build_dialect(delimiter, quoting)

    records = sample_records(parse_records(file, dialect))[bool(hint) :]
    if not (options.header or (options.header is None and not plain)) or not records:
        if not explicit_delimiter and delimiter != "\t" and _is_split_prose(records):
            raise AmbiguousLayoutError(
                f"Cannot tell whether {delimiter!r} separates columns in {file.path} or is part of its text. "
                f"Pass --delimiter none if each line is one text, or --delimiter {delimiter!r}."
            )
        return DelimitedLayout(dialect, None, file.first_line_number + bool(hint), plain)

    header = find_header(file.path, records, options, expected_columns)
    if any(UNDECODABLE in name for name in header.cells):
        raise InputError(f"The header of {file.path} is not valid {file.encoding}. Name the file's --encoding.")
    if len(header.cells) == 1 and not explicit_delimiter:
        dialect = replace(dialect, delimiter=None)  # The only column's commas are part of its text.
    elif _is_spaced(header):
        dialect = replace(dialect, space_after_delimiter=True)
        header = next(record for record in parse_records(file, dialect) if record.line_number >= header.line_number)
    extra_row_count = count_extra_header_rows(header, records)
    last_header_row = [record for record in records if record.line_number >= header.line_number][extra_row_count]
    return DelimitedLayout(dialect, header.cells, last_header_row.line_number + 1, plain, bool(extra_row_count))


def _detect_delimiter(file: TextFile, lines: list[str], has_header: bool) -> str | None:
    # A delimiter splits most rows. The header takes priority, as it rarely has other punctuation.
    candidates = [candidate for candidate in DELIMITERS if any(candidate in line for line in lines)]
    samples = {candidate: sample_records(parse_records(file, Dialect(candidate))) for candidate in candidates}
    splits = {candidate: [len(record.cells) > 1 for record in records] for candidate, records in samples.items()}
    in_first_row = [candidate for candidate, split in splits.items() if split[:1] == [True]]
    in_most_rows = [candidate for candidate, split in splits.items() if 2 * sum(split) > len(split)]
    in_half_of_rows = [candidate for candidate, split in splits.items() if any(split) and 2 * sum(split) == len(split)]
    if has_header and "\t" in in_first_row:
        return "\t"
    candidates = (
        [candidate for candidate in in_first_row if candidate in in_most_rows]
        or in_most_rows
        or (in_first_row if has_header else in_half_of_rows)
    )
    candidates = [
        candidate for candidate in candidates if candidate == "\t" or not _is_split_prose(samples[candidate])
    ] or candidates
    if len(candidates) < 2 or "\t" in candidates:
        return next(iter(candidates), None)

    from clevercsv import Detector  # Slow to import, and most files have only one candidate.

    detected = Detector().detect("".join(lines)[:50_000], delimiters=candidates)
    return detected.delimiter if detected and detected.delimiter else candidates[0]


def _build_dialect(delimiter: str | None, quoting: Quoting) -> Dialect:
    if quoting == "backslash":
        return Dialect(delimiter, escapes=quoting)
    if quoting == "sql":  # Tab-separated dumps have no quoting.
        return Dialect(delimiter, "none" if delimiter in ("\t", None) else "auto", escapes=quoting)
    return Dialect(delimiter, quoting)


def _detect_quoting(file: TextFile, delimiter: str | None) -> Quoting:
    """Return "auto" for standard CSV. The evidence for another dialect can be anywhere in the file."""
    dialect = Dialect(delimiter)
    if file.has_backslash:
        if _is_sql_dump(file, delimiter):
            return "sql"
        error_count = _count_misparsed_records(file, dialect)
        if error_count and _count_misparsed_records(file, _build_dialect(delimiter, "backslash")) < error_count:
            return "backslash"
    return "none" if delimiter == "\t" and file.has_quote and _has_literal_quotes(file, dialect) else "auto"


def _is_sql_dump(file: TextFile, delimiter: str | None) -> bool:
    """Return whether every backslash is a valid escape, and a null or a row's width shows that escapes are in use."""
    separator = re.escape(delimiter or "\n")
    null = re.compile(rf"\\N(?<![^{separator}\n]\\N)(?![^{separator}\r\n])")
    has_null = has_continuation = False
    with file.open() as stream:
        for block in BlockReader(file, stream).read_blocks():
            if b"\\" in block.data:
                if not has_only_sql_escapes(text := block.decode()):
                    return False
                has_null = has_null or bool(null.search(text))
                has_continuation = has_continuation or any(f"\\{end}" in text for end in "\t\r\n")
    if has_null or not has_continuation:
        return has_null
    # Without its escapes, the dump's dialect shows whether stray quote marks alone make the difference.
    sql = _build_dialect(delimiter, "sql")
    sql_count, *other_counts = (
        _count_misparsed_records(file, dialect, "\\")
        for dialect in (sql, replace(sql, escapes=None), Dialect(delimiter))
    )
    return sql_count < min(other_counts)


def _count_misparsed_records(file: TextFile, dialect: Dialect, marker: str = '\\"') -> int:
    """Return how many records are misquoted or differ from the modal width, in the first blocks with `marker`."""
    widths: Counter[int | None] = Counter()
    with file.open() as stream:
        reader = BlockReader(file, stream)
        blocks = (
            block
            for block in reader.read_blocks(is_quoted=True)
            if marker.encode() in block.data or block.line_number == 1
        )
        for block in islice(blocks, _MAX_ESCAPE_BLOCKS):
            records = parse_lines(file, dialect, file.split_lines(block.decode()), block.line_number, reader.read_line)
            widths.update(None if record.misquoted else len(record.cells) for record in records if any(record.cells))
    return widths.total() - max((count for width, count in widths.items() if width), default=0)


def _has_literal_quotes(file: TextFile, dialect: Dialect) -> bool:
    """Return whether a tab-separated file has more records with literal quote marks than with CSV quoting."""
    lead = 0
    with file.open() as stream:
        reader = BlockReader(file, stream)
        for block in reader.read_blocks():
            lines = file.split_lines(block.decode() if b'"' in block.data else "")
            for record in parse_lines(file, dialect, lines, block.line_number, reader.read_line, only_quoted=True):
                # A CSV writer doubles every quote mark that is part of a text.
                lead += -1 if record.escaped else record.misquoted or '"' in "".join(record.cells)
                if abs(lead) == _DECISIVE_LEAD:
                    return lead > 0
    return lead > 0


def _is_split_prose(records: Iterable[Record]) -> bool:
    """Return whether most `records` have a space after each delimiter, as prose does."""
    is_spaced = [_is_spaced(record) for record in records if len(record.cells) > 1]
    return 2 * sum(is_spaced) > len(is_spaced)


def _is_spaced(record: Record) -> bool:
    return len(record.cells) > 1 and all(cell.startswith(" ") for cell in record.cells[1:])
