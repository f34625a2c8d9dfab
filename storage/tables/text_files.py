"""Decode a file into lines of text."""

import codecs
import gzip
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from io import StringIO, TextIOWrapper
from itertools import filterfalse
from pathlib import Path
from typing import IO, NamedTuple, cast

from sentmill.storage.errors import InputError, summarize_error
from sentmill.storage.tables.compression import DECOMPRESSION_ERRORS, open_decompressed
from sentmill.storage.tables.formats import is_gzip
from sentmill.storage.tables.limits import MAX_CHARACTERS, create_too_long_error

_SCAN_BLOCK_BYTES = 1 << 18
_SAMPLE_CHUNK_BYTES = 256
_SAMPLE_CHUNK_COUNT = 400
_TAIL_BYTES = 1 << 13
# In a file of carriage returns. The last cell of a sample may be truncated.
_QUOTED_CELL = re.compile(r'(?<![^,;|\t\r])"(?:[^"]|"")*+(?:"|\Z)')
# Replaces undecodable bytes. Decoded text has no lone surrogates, so this identifies the affected rows.
UNDECODABLE = "\udcff"
MARK_ERRORS = "sentmill.mark"
codecs.register_error(MARK_ERRORS, lambda error: (UNDECODABLE, cast(UnicodeDecodeError, error).end))


def open_bytes(path: Path) -> IO[bytes]:
    if is_gzip(path):  # Other content under this name is a failed download, and raises `OSError`.
        return cast(IO[bytes], gzip.open(path))
    return open_decompressed(path, unzip=path.suffix.lower() == ".zip")


@contextmanager
def translate_read_errors(path: Path, *errors: type[Exception]) -> Iterator[None]:
    """Raise `InputError` for I/O errors, and for the `errors` of the format's library."""
    errors += (OSError, UnicodeError, *DECOMPRESSION_ERRORS)
    try:
        yield
    except errors as error:
        raise InputError(
            f"Cannot read {path}: {summarize_error(error).rstrip('.')}. "
            "Check that it is readable, complete, and of the format that its name gives."
        ) from error


class _Scan(NamedTuple):
    # The start of the file, and chunks around its first bytes that are not ASCII.
    encoding_sample: bytes
    has_quote: bool
    has_backslash: bool
    tail: bytes


class TextFile:
    """Iterates over a file's lines, including line ends. Each iteration reopens the file."""

    def __init__(self, path: Path, encoding: str | None, skip_lines: int) -> None:
        self.path = path
        self.first_line_number = skip_lines + 1
        with translate_read_errors(path):
            status = path.stat()
            # Timestamps are too coarse to show that a small file was rewritten.
            scan_file = _scan_file if status.st_size > _SCAN_BLOCK_BYTES else _scan_file.__wrapped__
            self._scan = scan_file(path, (status.st_ino, status.st_size, status.st_ctime_ns))
            self.has_quote, self.has_backslash = self._scan.has_quote, self._scan.has_backslash
            self.encoding = encoding or _detect_encoding(path, self._scan.encoding_sample)
            self.has_return_line_ends = True
            with self.open() as stream:
                self.has_return_line_ends = _has_return_line_ends(stream.read(1 << 16))

    def __iter__(self) -> Iterator[str]:
        with translate_read_errors(self.path), self.open() as file:
            for number, line in enumerate(iter(partial(file.readline, MAX_CHARACTERS), ""), start=1):
                if len(line) == MAX_CHARACTERS:
                    raise create_too_long_error(f"Line {number:,}", self.path)
                if number >= self.first_line_number:
                    yield line if number > 1 else line.removeprefix("\ufeff")

    def open(self) -> TextIOWrapper:
        return TextIOWrapper(open_bytes(self.path), self.encoding, errors=MARK_ERRORS, newline=self._get_newline())

    def split_lines(self, text: str) -> Iterator[str]:
        return StringIO(text, newline=self._get_newline())

    def read_tail(self) -> str:
        """Return the last few thousand characters, of which the first may be corrupt."""
        return self._scan.tail.decode(self.encoding, errors="replace")

    def format_decode_error(self, line_number: int) -> str:
        return f"line {line_number} is not valid {self.encoding}: correct it, or name the file's --encoding"

    def _get_newline(self) -> str:
        return "" if self.has_return_line_ends else "\n"


def _has_return_line_ends(head: str) -> bool:
    """Return whether a carriage return alone ends a line. In a file with line feeds between rows, it is text."""
    if "\r" not in head.replace("\r\n", ""):
        return False
    return "\n" not in _QUOTED_CELL.sub("", head).rstrip("\r\n")


@lru_cache(maxsize=16)
def _scan_file(path: Path, _version: tuple[int, ...]) -> _Scan:
    """Read `path` once for all the detectors that need the whole file. `_version` invalidates the cache."""
    with open_bytes(path) as file:
        chunks = [tail := file.read(_SAMPLE_CHUNK_BYTES)]
        has_quote, has_backslash = b'"' in tail, b"\\" in tail
        for block in iter(partial(file.read, _SCAN_BLOCK_BYTES), b""):
            has_quote, has_backslash = has_quote or b'"' in block, has_backslash or b"\\" in block
            tail = (tail + block[-_TAIL_BYTES:])[-_TAIL_BYTES:]
            # The first accent may be a million rows down.
            if len(chunks) <= _SAMPLE_CHUNK_COUNT and not block.isascii():
                offsets = range(0, len(block), _SAMPLE_CHUNK_BYTES)
                chunks += filterfalse(bytes.isascii, (block[start : start + _SAMPLE_CHUNK_BYTES] for start in offsets))
    return _Scan(b"".join(chunks[: _SAMPLE_CHUNK_COUNT + 1]), has_quote, has_backslash, tail)


def _detect_encoding(path: Path, sample: bytes) -> str:
    as_utf8 = sample.decode(errors="replace")
    invalid_count = as_utf8.count("\ufffd")
    valid_count = len(as_utf8) - len(as_utf8.encode("ascii", errors="ignore")) - invalid_count
    # The sample's chunks split some characters, so even valid UTF-8 has invalid bytes.
    if valid_count >= 10 * invalid_count and not re.search(rb"[\0-\x08\x0e-\x1f]|\A%PDF|\A\{\\rtf", sample):
        return "utf-8-sig" if sample.startswith(codecs.BOM_UTF8) else "utf-8"
    import chardet  # Slow to load and to run.

    detected = chardet.detect(
        sample,
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        exclude_encodings=["utf-7", "hz"],
        prefer_superset=True,
        compat_names=False,
    )
    if detected["encoding"] is None and detected["mime_type"] != "application/octet-stream":
        raise InputError(f"{path} holds {detected['mime_type']}, not text. Save it as .csv, .xlsx or .parquet.")
    # A handful of accents fits many code pages about equally badly, and Windows-1252 is the likeliest of them.
    encoding = "cp1252" if 0 < detected["confidence"] < 0.1 else detected["encoding"] or "utf-8"
    # One invalid byte makes the detector exclude UTF-8, which would corrupt the accents of all other rows.
    return "utf-8" if valid_count >= invalid_count and not encoding.startswith(("utf", "iso2022")) else encoding
