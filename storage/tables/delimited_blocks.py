"""Parse a block of delimited text with Arrow, where that gives exactly the cells that the row parser gives."""

from codecs import BOM_UTF8

import numpy as np
import pyarrow as pa
from pyarrow import csv

from sentmill.storage.tables.limits import MAX_CHARACTERS
from sentmill.storage.tables.records import Dialect

_QUOTE, _LINE_FEED, _RETURN = b'"\n\r'
# The delimiter if each line is one cell. Arrow rejects a block that contains it, which then goes to the row parser.
_UNIT_SEPARATOR = "\x1f"


def parse_block(data: bytes, dialect: Dialect, names: list[str], keeps_blank_lines: bool) -> pa.Table | None:
    """Return None unless every record in the UTF-8 `data` follows RFC 4180 and has one cell for each of `names`."""
    delimiter = dialect.delimiter or _UNIT_SEPARATOR
    if dialect.space_after_delimiter or not delimiter.isascii() or (len(names) == 1 and not keeps_blank_lines):
        return None
    # Arrow drops a leading byte order mark, and its vectorized scan stops at NUL.
    if len(data) >= MAX_CHARACTERS or data.startswith(BOM_UTF8) or b"\0" in data or (dialect.escapes and b"\\" in data):
        return None
    is_quoted = dialect.quoting != "none" and b'"' in data
    if is_quoted and not _has_valid_quoting(data, dialect, len(names)):
        return None
    try:
        table = csv.read_csv(
            pa.BufferReader(data),
            csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 1),
            csv.ParseOptions(
                delimiter=delimiter,
                quote_char=is_quoted and '"',
                newlines_in_values=is_quoted,
                ignore_empty_lines=not keeps_blank_lines,
            ),
            csv.ConvertOptions(check_utf8=False, column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid:
        return None
    # Empty rows at the end of the file are dropped, which only the row parser can decide.
    return table if table.num_rows and any(column[-1].as_py() for column in table.columns) else None


def _has_valid_quoting(data: bytes, dialect: Dialect, width: int) -> bool:
    """Return whether quote marks only enclose cells or are doubled in them, and join no lines that may be rows."""
    codes = np.frombuffer(b"".join((b"\n", data, b"\n")), np.uint8)
    quotes, delimiter = np.flatnonzero(codes == _QUOTE), ord(dialect.delimiter or "\n")
    neighbors = codes.take(quotes[0::2] - 1).tobytes() + codes.take(quotes[1::2] + 1).tobytes()
    if len(quotes) % 2 or neighbors.translate(None, bytes([_QUOTE, _LINE_FEED, _RETURN, delimiter])):
        return False
    if dialect.quoting == "csv" or dialect.delimiter != "\t" or width == 1:
        return True
    is_line_end = codes == _LINE_FEED
    if b"\r" in data:
        is_line_end[:-1] |= (codes[:-1] == _RETURN) & ~is_line_end[1:]
    line_ends = np.flatnonzero(is_line_end)
    # Indices into `line_ends`: a record ends where an even number of quote marks precedes the line end.
    record_ends = np.flatnonzero(np.searchsorted(quotes, line_ends) % 2 == 0)
    # As in `joins_whole_rows`: no multi-line record may have the tabs of a full row on each of its lines.
    tab_counts = np.diff(np.searchsorted(np.flatnonzero(codes == delimiter), line_ends))
    minimum_counts = np.minimum.reduceat(tab_counts, record_ends[:-1])
    return not np.any((np.diff(record_ends) > 1) & (minimum_counts >= width - 1))
