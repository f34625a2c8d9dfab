"""Write a table as an .xlsx sheet. Text is always written as text, so that no cell can become a formula or a link."""

import re
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
from xlsxwriter import Workbook
from xlsxwriter.exceptions import FileCreateError

from sentmill.storage.errors import InputError
from sentmill.storage.tables.cells import JSON, convert_to_json, convert_to_text

SHEET_ROWS = 1_048_576
SHEET_COLUMNS = 16_384
CELL_CHARACTERS = 32_767
_HINT = "Write .csv or .parquet instead."
_CELL_LIMIT = f"An .xlsx cell holds {CELL_CHARACTERS:,} characters"
_NUMBER = re.compile(r"-?\d+(\.\d+)?([eE][-+]?\d{1,2})?")


def check_sheet_size(row_count: int, column_count: int) -> None:
    if row_count >= SHEET_ROWS:
        raise InputError(f"An .xlsx sheet holds {SHEET_ROWS - 1:,} rows below its header, and there are more. {_HINT}")
    if column_count > SHEET_COLUMNS:
        raise InputError(f"An .xlsx sheet holds {SHEET_COLUMNS:,} columns, and there are more. {_HINT}")


def check_header(names: Sequence[str]) -> None:
    if (index := _find_long_text(pa.array(names, pa.string()), 0)) is not None:
        raise InputError(f"{_CELL_LIMIT}, and the name of column {names[index][:40]!r} has more. {_HINT}")


def check_added_cells(cells: pa.Table) -> None:
    """Raise `InputError` if a cell is too long in `cells`, which holds the longest value of each added column."""
    for name in cells.column_names:
        if _find_long_text(convert_to_text(cells[name]), 0) is not None:
            raise InputError(f"{_CELL_LIMIT}, and the added column {name!r} can have more. {_HINT}")


def convert_to_sheet_text(column: pa.ChunkedArray, name: str, row_offset: int, overhead: int = 0) -> pa.Array:
    """Return the cells as text, unless one would be too long for a sheet with `overhead` more characters."""
    texts = convert_to_text(column)
    if (index := _find_long_text(texts, overhead)) is not None:
        subject = "the added cell that quotes the text can have" if overhead else f"{name[:40]!r} has"
        raise InputError(f"{_CELL_LIMIT}, and {subject} more in row {row_offset + index + 1:,}. {_HINT}")
    return texts


def _find_long_text(texts: pa.Array, overhead: int) -> int | None:
    limit = CELL_CHARACTERS - overhead
    candidates = pc.indices_nonzero(pc.greater(pc.binary_length(texts), limit)).to_pylist()
    # Excel counts UTF-16 code units, so an emoji is two characters.
    return next((index for index in candidates if len(texts[index].as_py().encode("utf-16-le")) > 2 * limit), None)


def write_sheet(names: Sequence[str], row_count: int, batches: Iterable[pa.Table], file: IO[bytes]) -> None:
    check_sheet_size(row_count, len(names))
    check_header(names)
    with TemporaryDirectory() as temporary_directory:
        path = Path(temporary_directory, "book.xlsx")
        try:
            with Workbook(
                path, {"constant_memory": True, "tmpdir": temporary_directory, "use_zip64": True}
            ) as workbook:
                workbook.set_properties({"created": datetime(2000, 1, 1)})  # The same table must give the same bytes.
                sheet = _SheetWriter(workbook, names)
                for batch in batches:
                    sheet.append(batch)
        except FileCreateError as error:
            raise error.args[0] from None
        with path.open("rb") as source:
            shutil.copyfileobj(source, file)


class _SheetWriter:
    def __init__(self, workbook: Workbook, names: Sequence[str]) -> None:
        self._names = names
        self._sheet = workbook.add_worksheet()
        self._sheet.freeze_panes(1, 0)
        self._sheet.set_column(0, max(len(names) - 1, 0), 20)
        # The text format keeps a cell text when it is edited, too.
        formats = {str: "@", date: "yyyy-mm-dd", datetime: "yyyy-mm-dd hh:mm:ss"}
        self._formats = {
            data_type: workbook.add_format({"num_format": number_format})
            for data_type, number_format in formats.items()
        }
        self._row_count = 0
        self._write_row(names)

    def append(self, batch: pa.Table) -> None:
        columns = [
            _convert_values(batch[name], name, self._row_count - 1)
            if name in batch.column_names
            else [None] * len(batch)
            for name in self._names
        ]
        for values in zip(*columns, strict=True):
            self._write_row(values)

    def _write_row(self, values: Sequence[Any]) -> None:
        for column, value in enumerate(values):
            if not isinstance(value, str):
                self._sheet.write(self._row_count, column, value, self._formats.get(type(value)))
            elif value:
                # Old versions of Excel show a longer text in the text format as ###.
                self._sheet.write_string(
                    self._row_count, column, value, self._formats[str] if len(value) < 256 else None
                )
        self._row_count += 1


def _convert_values(column: pa.ChunkedArray, name: str, row_offset: int) -> list[Any]:
    """Return cell values, with text for those that a sheet cannot represent exactly, such as a long id."""
    texts, data_type = convert_to_sheet_text(column, name, row_offset).to_pylist(), column.type
    if pa.types.is_boolean(data_type):
        return column.to_pylist()
    if pa.types.is_date(data_type) or pa.types.is_timestamp(data_type):
        return [text and _parse_datetime(text) for text in texts]
    if data_type == JSON:
        sources = convert_to_json(column).to_pylist()
        return [
            text and (_parse_scalar(text) if text == source else text)
            for text, source in zip(texts, sources, strict=True)
        ]
    if pa.types.is_integer(data_type) or pa.types.is_floating(data_type) or pa.types.is_decimal(data_type):
        return [text and _parse_scalar(text) for text in texts]
    return texts


def _parse_scalar(text: str) -> bool | float | str:
    if text in ("true", "false"):
        return text == "true"
    if not _NUMBER.fullmatch(text):
        return text
    # Excel keeps 15 digits. Rounding is acceptable for a float, but not for an id or a decimal.
    is_long_id = text.lstrip("-").isdecimal() and len(text.lstrip("-")) > 15
    return text if is_long_id or Decimal(text) != Decimal(repr(float(text))) else float(text)


def _parse_datetime(text: str) -> date | str:
    with suppress(ValueError):
        timestamp = datetime.fromisoformat(text)
        is_finer_than_milliseconds = text.partition(".")[2][3:].strip("0")
        if timestamp >= datetime(1900, 3, 1, tzinfo=timestamp.tzinfo) and not (
            timestamp.tzinfo or is_finer_than_milliseconds
        ):
            return timestamp if ":" in text else timestamp.date()
    return text
