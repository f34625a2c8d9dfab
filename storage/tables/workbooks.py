"""Read the cell values of an .xlsx file."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime, time, timedelta
from functools import cached_property
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

from openpyxl import Workbook
from openpyxl.reader.excel import ExcelReader
from openpyxl.styles.numbers import is_datetime
from openpyxl.xml.constants import SHARED_STRINGS
from openpyxl.xml.functions import iterparse

from sentmill.storage.errors import InputError, summarize_error
from sentmill.storage.tables.limits import MAX_CHARACTERS, MAX_DOCUMENT_BYTES, create_too_long_error
from sentmill.storage.tables.text_files import open_bytes

_ESCAPES = re.compile(r"(?:_x[0-9A-Fa-f]{4}_)+")
_ZERO_PADDED = re.compile(r"00+")


class WorkbookReader:
    def __init__(self, path: Path, stack: ExitStack) -> None:
        self._path, self._stack = path, stack
        self._formulas = self._load(data_only=False)
        self.is_visible = {sheet.title: sheet.sheet_state == "visible" for sheet in self._formulas.worksheets}

    def iterate_rows(self, sheet: str) -> Iterator[list[Any]]:
        """Yield every row of `sheet`, without its trailing empty cells."""
        results, result_row_count = None, 0
        for number, cells in enumerate(_iterate_cells(self._formulas, sheet), start=1):
            if any(cell.data_type == "f" for cell in cells):
                results = results or _iterate_cells(self._results, sheet)
                while result_row_count < number:
                    calculated, result_row_count = next(results), result_row_count + 1
                # A program that writes a text such as "=)" makes it a formula, and leaves that without a result.
                cells = [
                    cell if result.value is None and result.data_type == "n" else result
                    for cell, result in zip(cells, calculated, strict=True)
                ]
            values = [_get_cell_value(cell) for cell in cells]
            if any(isinstance(value, str) and len(value) > MAX_CHARACTERS for value in values):
                raise create_too_long_error(f"A cell in row {number:,}", self._path)
            while values and values[-1] is None:
                values.pop()
            yield values

    @cached_property
    def _results(self) -> Workbook:
        """Return the workbook with formula results. openpyxl loads either formulas or results, not both."""
        return self._load(data_only=True)

    def _load(self, data_only: bool) -> Workbook:
        file = self._stack.enter_context(open_bytes(self._path))
        reader = _Reader(file, read_only=True, data_only=data_only, keep_links=False)
        if (
            sum(member.file_size for member in reader.archive.infolist() if ".xml" in member.filename)
            > MAX_DOCUMENT_BYTES
        ):
            raise InputError(f"{self._path} unzips to more than {MAX_DOCUMENT_BYTES >> 30} GiB. Save it as CSV.")
        reader.read()
        if not reader.wb.sheetnames:  # openpyxl finds no sheets in the XML namespaces of the strict variant.
            raise InputError(
                f"{self._path} has no readable sheet, and is probably a Strict Open XML workbook. "
                "Save it as an Excel Workbook (.xlsx) or as CSV."
            )
        return reader.wb


@contextmanager
def open_workbook(path: Path) -> Iterator[WorkbookReader]:
    try:
        with ExitStack() as stack:
            yield WorkbookReader(path, stack)
    except (BadZipFile, LookupError, SyntaxError, TypeError, ValueError) as error:
        raise InputError(
            f"Cannot read {path} as a workbook: {summarize_error(error).rstrip('.')}. "
            "Save it again as .xlsx, without a password, or give it the extension of its actual format."
        ) from error


class _Reader(ExcelReader):
    def read_strings(self) -> None:
        """Read shared strings verbatim. openpyxl unescapes them partly, which makes `_x000D_` ambiguous."""
        if (member := self.package.find(SHARED_STRINGS)) is None:
            return
        strings: list[Any] = self.shared_strings
        with self.archive.open(member.PartName[1:]) as source:
            for _, node in iterparse(source):
                if node.tag.endswith("}si"):
                    strings.append("".join(run.text or "" for run in node.findall("{*}t") + node.findall("{*}r/{*}t")))
                    node.clear()


def _iterate_cells(workbook: Workbook, name: str) -> Iterator[Any]:
    sheet: Any = workbook[name]
    sheet.reset_dimensions()  # Some programs record a wrong size, and the rows beyond it would be dropped.
    return iter(sheet.iter_rows())


def _get_cell_value(cell: Any) -> Any:
    match cell.value:
        case str(text):
            return (_ESCAPES.sub(_unescape, text) if "_x" in text else text) or None
        case bool() | None:
            return cell.value
        case int(number) if _ZERO_PADDED.fullmatch(cell.number_format):
            return str(number).zfill(len(cell.number_format))
        case float(number):
            return int(number) if number.is_integer() and abs(number) < 1e16 else number
        case datetime() as timestamp if (
            timestamp.time() == time() and is_datetime(cell.number_format.lower()) == "date"
        ):
            return timestamp.date()
        case time() | timedelta():
            return str(cell.value)
    return getattr(cell.value, "text", None) if cell.data_type == "f" else cell.value


def _unescape(match: re.Match[str]) -> str:
    return bytes.fromhex(match[0].replace("_x", "").replace("_", "")).decode("utf-16-be", errors="replace")
