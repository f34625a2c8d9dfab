"""Find the header row of a table."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path

from sentmill.storage.errors import InputError
from sentmill.storage.tables.columns import format_names, looks_like_data, normalize_name
from sentmill.storage.tables.fields import parse_reference
from sentmill.storage.tables.limits import check_column_count
from sentmill.storage.tables.options import ReadOptions
from sentmill.storage.tables.records import Record

SAMPLE_ROWS = 100
_TITLE_ROWS = 10
_COLUMN_WORD = re.compile(
    r"\b(abstract|answer|author|body|category|class|col|column|comment|content|date|description|doc|document|feedback"
    r"|field|headline|hypothesis|id|input|intent|item|key|keyword|label|message|name|note|number|passage|phrase|post"
    r"|premise|prompt|query|question|rating|response|review|score|sentence|source|subject|summary|tag|target|term|text"
    r"|title|topic|tweet|type|utterance|value|word)s?\b"
)
_QUALIFIER = re.compile(
    r"\b(article|case|clean|client|customer|e?mail|event|first|free|full|issue|job|last|line|main|open|order|original"
    r"|page|product|raw|row|search|second|short|support|survey|task|ticket|user|your)\b"
)
_SECOND_HEADER_CELLS = {("StartDate", "Start Date"), ("ResponseId", "Response ID"), ("V1", "ResponseID")}
_ONE_WORD_MESSAGE = re.compile(
    r"amazing|awesome|awful|bad|excellent|fine|good|great|hello|help|hey|hi|nice|no|none|nothing|ok|okay|perfect"
    r"|terrible|thanks|wow|yes"
)
_NAME = re.compile(r"[\w-]+")
_DIGITS = re.compile(r"\d+")


class AmbiguousLayoutError(InputError):
    """The file has two interpretations. The message names the options that select one."""


def sample_records(records: Iterable[Record]) -> list[Record]:
    """Return the first non-empty `records`. A sample of lines could truncate a multi-line cell."""
    return list(islice(filter(_count_filled_cells, records), SAMPLE_ROWS))


def find_header(path: Path, records: list[Record], options: ReadOptions, expected_columns: Sequence[str]) -> Record:
    """Return the header among `records`. `expected_columns` identifies it below a title."""
    check_column_count(max(len(record.cells) for record in records), path)
    for index, record in enumerate(records[:_TITLE_ROWS]):
        if not has_names(record, expected_columns):
            continue
        if not index or _is_title(records[:index], record):
            return record
        raise AmbiguousLayoutError(
            f"The first row of {path} does not name {' and '.join(map(repr, expected_columns))}, but line "
            f"{record.line_number} does. Pass --skip-rows {record.line_number - 1} if that line is the header, "
            f"or choose from {format_names(records[0].cells)}."
        )
    if options.header is None and not options.skip_rows:
        _reject_title(path, records)
    if options.header is None and _may_be_data(records[0], records[1:], is_expected=bool(expected_columns)):
        raise AmbiguousLayoutError(
            f"The first row of {path} looks like data, not column names. "
            "Pass --no-header if it is data, or --header if it names the columns."
        )
    return records[0]


def has_names(record: Record, expected_columns: Sequence[str]) -> bool:
    names = list({*map(normalize_name, record.cells)})
    return bool(expected_columns) and all(
        normalize_name(name) in names or (not name.isdecimal() and parse_reference(name, names))
        for name in expected_columns
    )


def count_extra_header_rows(header: Record, records: Sequence[Record]) -> int:
    """Return how many `records` below `header` describe its columns, as in Qualtrics and SurveyMonkey exports."""
    rows = [record.cells for record in records if record.line_number > header.line_number][:2]
    if len(rows) == 2 and all(cell.startswith(('{"ImportId"', "{'ImportId'")) for cell in rows[1]):
        return 2
    if not rows:
        return 0
    pairs = set(zip(header.cells, rows[0], strict=False))
    return int(bool(pairs & _SECOND_HEADER_CELLS) or (not rows[0][0] and "Open-Ended Response" in rows[0]))


def _reject_title(path: Path, records: list[Record]) -> None:
    first, remaining = records[0], records[1:]
    if not remaining or not first.cells[0].strip():
        return
    modal_width, modal_count = Counter(map(_count_filled_cells, remaining)).most_common(1)[0]
    start = next(record for record in records if _count_filled_cells(record) >= modal_width)
    is_heading = _count_filled_cells(first) == 1 and " " in first.cells[0].strip()
    # Rows with a cell too many are also wider than the first, but they look like data or a split text.
    names_follow = modal_count > 1 and not any(name.startswith(" ") or looks_like_data(name) for name in start.cells)
    if start is not first and (is_heading or names_follow):
        raise AmbiguousLayoutError(
            f"{path} seems to begin with a title, {first.cells[0][:40]!r}. Pass --skip-rows "
            f"{start.line_number - 1} to skip it, or --header if it names the columns."
        )


def _is_title(preceding: list[Record], header: Record) -> bool:
    """Return whether `preceding` is narrower than `header`, or separated from it by a blank line."""
    last_line = preceding[-1].line_number + sum(cell.count("\n") for cell in preceding[-1].cells)
    return last_line + 1 < header.line_number or all(
        _count_filled_cells(record) < _count_filled_cells(header) for record in preceding
    )


def _may_be_data(first: Record, remaining: list[Record], is_expected: bool) -> bool:
    """Return whether `first` lacks evidence of being a header. A header is not scored, so the default is data."""
    if has_names(first, ["text"]):
        return False
    data_rows = [record.cells for record in remaining if record.cells != first.cells]
    columns = [
        (name.strip(), [cell for cells in data_rows if index < len(cells) and (cell := cells[index].strip())])
        for index, name in enumerate(first.cells)
        if name.strip()
    ]
    if any(
        looks_like_data(name) or _get_cell_pattern(name) in map(_get_cell_pattern, cells) for name, cells in columns
    ):
        return True
    return not is_expected and not any(_is_likely_header(name, cells) for name, cells in columns)


def _get_cell_pattern(cell: str) -> str:
    """Return `cell` with each number replaced by 0, so that the ids of one series are equal."""
    return _DIGITS.sub("0", cell)


def _is_likely_header(name: str, cells: list[str]) -> bool:
    """Return whether `name` is a common column name, a word above phrases or numbers, or not one of few labels."""
    words = re.sub(r"[\d_]|(?<=[a-z])(?=[A-Z])", " ", name).lower()
    # One such word does not make a phrase a name: "Wrong item" and "No response" are texts.
    if _COLUMN_WORD.search(words) and (
        " " not in name or not re.search(r"\w", _QUALIFIER.sub("", _COLUMN_WORD.sub("", words)))
    ):
        return True
    if _ONE_WORD_MESSAGE.fullmatch(name.lower()):
        return False
    phrase_count = sum(not _NAME.fullmatch(cell) or len(cell) > 2 * len(name) + 4 for cell in cells)
    return (
        (bool(_NAME.fullmatch(name)) and 3 * phrase_count >= 2 * len(cells))
        or (bool(cells) and all(map(_DIGITS.search, cells)) and not _DIGITS.search(name))
        or 0 < 5 * len(set(cells)) <= len(cells)
    )


def _count_filled_cells(record: Record) -> int:
    return sum(bool(cell.strip()) for cell in record.cells)
