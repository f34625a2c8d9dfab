"""Parse lines into records. An unbalanced quote mark affects only its own line."""

import re
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.util import find_spec, module_from_spec
from itertools import islice
from types import ModuleType
from typing import NamedTuple

from sentmill.storage.tables.escapes import MASKED_LINE_FEED, MASKED_RETURN, EscapeStyle, mask_escapes, unmask_cells
from sentmill.storage.tables.limits import MAX_CHARACTERS, MAX_COLUMNS, create_too_long_error
from sentmill.storage.tables.options import Quoting
from sentmill.storage.tables.text_files import TextFile


def _load_private_csv_module() -> ModuleType:
    """Return a new instance of `_csv`, whose `field_size_limit` is separate from that of the caller's `csv`."""
    spec = find_spec("_csv")
    assert spec and spec.loader
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(MAX_CHARACTERS)
    return module


_csv = _load_private_csv_module()
_LONE_RETURN = re.compile(r"\r(?!\r*(?:\n|\Z))")


@dataclass(frozen=True)
class Dialect:
    # None when each line is one cell.
    delimiter: str | None
    quoting: Quoting = "auto"
    space_after_delimiter: bool = False
    escapes: EscapeStyle | None = None


class Record(NamedTuple):
    line_number: int
    cells: list[str]
    characters: int
    # Its quote marks do not follow CSV's rules, so they were kept as text.
    misquoted: bool = False
    # It has what only CSV quoting gives: a doubled quote mark, or a line break in a cell.
    escaped: bool = False


def parse_records(file: TextFile, dialect: Dialect) -> Iterator[Record]:
    return parse_lines(file, dialect, iter(file), file.first_line_number, read_line=lambda: "")


def parse_lines(
    file: TextFile,
    dialect: Dialect,
    source: Iterator[str],
    line_number: int,
    read_line: Callable[[], str],
    only_quoted: bool = False,
) -> Iterator[Record]:
    """Parse the lines of `source`, which start at `line_number` of `file`.

    `read_line` returns the lines after them, and is called only inside a quoted cell. Every line read is parsed.
    `only_quoted` skips the records without a quote mark.
    """
    pushed_back: deque[str] = deque()
    consumed: list[str] = []

    def mask_line(line: str) -> str:
        if dialect.escapes and "\\" in line:
            lines, size = [mask_escapes(line, dialect.escapes)], len(line)
            # An escaped line end continues the record.
            while line.endswith(("\\\n", "\\\r\n")) and lines[-1].endswith(MASKED_LINE_FEED):
                lines.append(mask_escapes(line := next(source, "") or read_line(), dialect.escapes))
                if (size := size + len(line)) > MAX_CHARACTERS:
                    raise create_too_long_error(f"The row that starts on line {line_number:,}", file.path)
            continuation_counts.append(len(lines) - 1)
            return "".join(lines)
        return line

    def consume_lines() -> Iterator[str]:
        size = 0
        while line := pushed_back.popleft() if pushed_back else mask_line(next(source, "") or read_line()):
            consumed.append(line)
            if (size := size + len(line)) > MAX_CHARACTERS:
                if _is_closed(islice(file, line_number - file.first_line_number + len(consumed) - 1, None), dialect):
                    hint = "Split it into several rows, or pass --quoting none if quote marks are part of the text."
                    raise create_too_long_error(f"The quoted text that starts on line {line_number:,}", file.path, hint)
                return
            # The csv module ends a record at a carriage return in an unquoted cell.
            yield line if file.has_return_line_ends or "\r" not in line else _LONE_RETURN.sub(MASKED_RETURN, line)

    continuation_counts: list[int] = []
    while line := pushed_back.popleft() if pushed_back else mask_line(next(source, "")):
        if only_quoted and '"' not in line:
            line_number += 1
            continue
        consumed[:] = [line]
        if dialect.quoting == "none" or '"' not in line:
            record = Record(line_number, _split(line, dialect), len(line))
        else:
            pushed_back.appendleft(consumed.pop())
            cells = _unquote(consume_lines(), dialect)
            if cells is None or joins_whole_rows(consumed, len(cells), dialect):
                pushed_back.extendleft(reversed(consumed[1:]))
                del consumed[1:]
                record = Record(line_number, _split(line, dialect), len(line), misquoted=True)
            else:
                record = Record(line_number, cells, sum(map(len, consumed)), escaped=len(consumed) > 1 or '""' in line)
        if dialect.escapes or ('"' in line and any(MASKED_RETURN in cell for cell in record.cells)):
            record = record._replace(cells=unmask_cells(record.cells, "".join(consumed), dialect.escapes))
        yield record
        line_number += len(consumed) + sum(continuation_counts)
        continuation_counts.clear()


def _split(line: str, dialect: Dialect) -> list[str]:
    line = line.rstrip("\r\n")
    if dialect.delimiter is None:
        return [line]
    cells = line.split(dialect.delimiter, MAX_COLUMNS)  # One too many is enough to refuse the file.
    return [cell.lstrip(" ") for cell in cells] if dialect.space_after_delimiter else cells


def _unquote(lines: Iterator[str], dialect: Dialect) -> list[str] | None:
    delimiter = dialect.delimiter or "\udfff"  # A lone surrogate occurs in no text.
    try:
        return next(
            _csv.reader(lines, delimiter=delimiter, skipinitialspace=dialect.space_after_delimiter, strict=True)
        )
    except _csv.Error:
        return None


def _is_closed(lines: Iterator[str], dialect: Dialect) -> bool:
    """Return whether the quoted cell that `lines` continue has a valid closing quote mark."""
    for line in lines:
        _, quote, remainder = line.replace('""', "").partition('"')
        if quote:
            return remainder[:1] in ("", "\r", "\n", dialect.delimiter)
    return False


def joins_whole_rows(lines: list[str], width: int, dialect: Dialect) -> bool:
    """Return whether each of `lines` has the tabs of a full row. Tabs are rare in prose, so these are separate rows."""
    if dialect.quoting == "csv" or dialect.delimiter != "\t" or len(lines) == 1 or width == 1:
        return False
    return all(line.count("\t") >= width - 1 for line in lines)
