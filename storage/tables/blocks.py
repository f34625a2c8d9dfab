"""Read a text file in blocks of whole lines, so that a well-formed block can be parsed without a loop over its rows."""

import codecs
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from io import TextIOWrapper
from typing import IO, cast

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sentmill.storage.tables.batch import BATCH_BYTES, BATCH_ROWS, Batch, Row
from sentmill.storage.tables.limits import MAX_CHARACTERS, create_too_long_error
from sentmill.storage.tables.text_files import MARK_ERRORS, TextFile

# Blocks double in size, so that a submission check reads little more than the first batch.
_FIRST_BLOCK_SIZE = 1 << 15
_MAX_BLOCK_SIZE = 1 << 20
_MAX_CELL_REMAINDER_CHARACTERS = 1 << 16


@dataclass(frozen=True)
class Block:
    # The number of the first line.
    line_number: int
    # UTF-8, with invalid bytes where the file is undecodable.
    data: bytes
    # False if `data` has invalid bytes, or a carriage return that does not end a line.
    is_regular: bool

    def decode(self) -> str:
        return self.data.decode(errors=MARK_ERRORS)


class BlockReader:
    """`read_line` and `read_blocks` advance the same offset, so calls to them may alternate."""

    def __init__(self, file: TextFile, stream: TextIOWrapper) -> None:
        self._file, self._stream = file, stream
        # Decoding and encoding again would take a quarter of the time. A byte stream's lines end only at line feeds.
        self._reads_bytes = codecs.lookup(file.encoding).name.startswith("utf-8") and not file.has_return_line_ends
        # The number of the next unread line.
        self.line_number = 1
        while self.line_number < file.first_line_number and self.read_line():
            pass

    def read_line(self) -> str:
        """Return "" at the end of the file."""
        line = self._read_through_line_end(0).decode(errors=MARK_ERRORS)
        self._check_length(line, self.line_number)
        self.line_number += 1
        return line.lstrip("\ufeff") if self.line_number == 2 else line

    def read_blocks(self, is_quoted: bool = False) -> Iterator[Block]:
        """Yield the remaining lines. With `is_quoted`, extend a block that ends in a quoted cell to the cell's end."""
        size = _FIRST_BLOCK_SIZE
        if self.line_number == 1 and (line := self.read_line()):  # It may start with a byte order mark.
            yield Block(1, _encode(line), False)
        while data := self._read_through_line_end(size):
            line_number = self.line_number
            if len(data) >= MAX_CHARACTERS:
                lines = self._file.split_lines(data.decode(errors=MARK_ERRORS))
                for number, line in enumerate(lines, start=line_number):
                    self._check_length(line, number)
            # NumPy counts several times faster than `bytes.count`.
            codes = np.frombuffer(data, np.uint8)
            return_count = _count_lone_returns(codes) if b"\r" in data else 0
            self.line_number += (
                int(np.count_nonzero(codes == ord("\n"))) + return_count * self._file.has_return_line_ends
            )
            if is_quoted and np.count_nonzero(codes == ord('"')) % 2:
                remainder = self._read_cell_remainder()
                return_count += remainder.count("\r") - remainder.count("\r\n")
                data += _encode(remainder)
            yield Block(line_number, data, (self._file.has_return_line_ends or not return_count) and _is_utf8(data))
            size = min(2 * size, _MAX_BLOCK_SIZE)

    def _read_through_line_end(self, size: int) -> bytes:
        """Return `size` bytes or characters and the rest of the line, as `Block.data`."""
        if self._reads_bytes:
            buffer = cast(IO[bytes], self._stream.buffer)
            return buffer.read(size) + buffer.readline(4 * MAX_CHARACTERS)
        return _encode(self._stream.read(size) + self._stream.readline(MAX_CHARACTERS))

    def _read_cell_remainder(self) -> str:
        remainder, quote_count = "", 1
        while quote_count % 2 and len(remainder) < _MAX_CELL_REMAINDER_CHARACTERS and (line := self.read_line()):
            remainder += line
            quote_count += line.count('"')
        return remainder

    def _check_length(self, line: str, line_number: int) -> None:
        if len(line) >= MAX_CHARACTERS:
            raise create_too_long_error(f"Line {line_number:,}", self._file.path)


def collect_batches(
    items: Iterable[Row | pa.Table], get_size: Callable[[Row], int], build_batch: Callable[[list[Row]], Batch]
) -> Iterator[Batch]:
    """Group rows as `split_into_batches` does. Each table among `items` becomes a separate batch."""
    rows: list[Row] = []
    size = 0
    for item in items:
        is_table = isinstance(item, pa.Table)
        if not is_table:
            rows.append(item)
            size += get_size(item)
        if rows and (is_table or len(rows) == BATCH_ROWS or size > BATCH_BYTES):
            yield build_batch(rows)
            rows, size = [], 0
        if isinstance(item, pa.Table):
            yield Batch(item, [None] * item.num_rows)
    yield build_batch(rows)


def _encode(text: str) -> bytes:
    return text.encode(errors="surrogateescape")  # `UNDECODABLE` becomes the invalid byte 0xFF.


def _is_utf8(data: bytes) -> bool:
    offsets = pa.py_buffer(np.array([0, len(data)], np.int32))
    try:
        pa.StringArray.from_buffers(1, offsets, pa.py_buffer(data)).validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True


def _count_lone_returns(codes: NDArray[np.uint8]) -> int:
    is_return = codes == ord("\r")
    return int(np.count_nonzero(is_return) - np.count_nonzero(is_return[:-1] & (codes[1:] == ord("\n"))))
