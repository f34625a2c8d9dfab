"""Open a compressed file by its content, since staged copies and downloads often lose their extension."""

import bz2
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from sentmill.storage.errors import InputError

DECOMPRESSION_ERRORS = (EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)


def open_decompressed(path: Path, unzip: bool = True) -> IO[bytes]:
    """Return a stream that may not be seekable. Without `unzip`, a zip archive such as a workbook is opened as is."""
    opener = _find_opener(path, unzip)
    return io.BufferedReader(opener(path)) if opener else path.open("rb")


def is_compressed(path: Path) -> bool:
    return _find_opener(path, unzip=True) is not None


def _find_opener(path: Path, unzip: bool) -> Callable[[Path], Any] | None:
    openers: dict[bytes, Callable[[Path], Any] | None] = {
        b"\x1f\x8b": gzip.open,
        b"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
        b"\xfd7zXZ\0": lzma.open,
        rb"\(\xb5/\xfd": partial(pa.input_stream, compression="zstd"),
        b'\x04"M\x18': partial(pa.input_stream, compression="lz4"),
        b"PK\3\4": _open_zip_member if unzip else None,
    }
    with path.open("rb") as file:
        prefix = file.read(10)
    return next((opener for signature, opener in openers.items() if re.match(signature, prefix)), None)


def _open_zip_member(path: Path) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:  # An open member keeps the file open.
        names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX/")]
        if len(names) != 1:
            raise InputError(f"{path} is an archive of {len(names)} files. Unpack it, and pass the file to read.")
        try:
            return archive.open(names[0])
        except RuntimeError as error:  # The member is encrypted, or its compression method is unsupported.
            raise InputError(f"Cannot open the archive {path}: {error}. Unpack it first.") from error
