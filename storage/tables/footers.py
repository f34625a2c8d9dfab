"""Footers: the notes that reporting tools such as Salesforce append below the last row."""

import re
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import takewhile

from sentmill.storage.tables.batch import Batch
from sentmill.storage.tables.text_files import TextFile

_MAX_FOOTER_LINES = 20


def count_footer_lines(file: TextFile, delimiter: str) -> int:
    """Return the row count of a footer: lines after the last blank line that have text in the first cell only."""
    lines = file.read_tail().rstrip(delimiter + "\r\n ").splitlines()[::-1]
    footer = list(takewhile(str.strip, (line.rstrip(delimiter) for line in lines)))
    gap = list(takewhile(lambda line: not line.rstrip(delimiter).strip(), lines[len(footer) :]))
    # In a double-spaced file, a blank line precedes every row.
    preceding = list(filter(None, lines[len(footer) + len(gap) :][:2]))
    single_cell = re.compile(rf'"([^"]|"")*"|[^"{re.escape(delimiter)}]+')
    if len(footer) > _MAX_FOOTER_LINES or len(preceding) < 2 or not all(map(single_cell.fullmatch, footer)):
        return 0
    return len(footer) + sum(delimiter in line for line in gap)  # A line of delimiters is a row.


def remove_footer(batches: Iterable[Batch], row_count: int, error: str | None = None) -> Iterator[Batch]:
    """Yield `batches` without their last `row_count` rows, or with `error` as the error of those rows."""
    pending: deque[Batch] = deque()
    # The number of rows in `pending` that precede the footer.
    data_row_count = -row_count
    for batch in batches:
        pending.append(batch)
        data_row_count += len(batch.errors)
        while pending and len(pending[0].errors) <= data_row_count:
            data_row_count -= len(pending[0].errors)
            yield pending.popleft()
    for batch in pending:
        errors = batch.errors[: max(data_row_count, 0)]
        data_row_count = 0
        if error:
            yield Batch(batch.cells, errors + [error] * (len(batch.errors) - len(errors)))
        else:
            yield Batch(batch.cells.slice(0, len(errors)), errors)
