"""Map file extensions to formats."""

from enum import StrEnum
from pathlib import Path


class Format(StrEnum):
    CSV = "csv"
    TSV = "tsv"
    TEXT = "txt"
    JSON_LINES = "jsonl"
    JSON = "json"
    PARQUET = "parquet"
    XLSX = "xlsx"
    NUMPY = "npy"


_BY_SUFFIX = {file_format.value: file_format for file_format in Format} | {
    "tab": Format.TSV,
    "ndjson": Format.JSON_LINES,
    "pq": Format.PARQUET,
}
_COMPRESSION_SUFFIXES = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd", ".lz4", ".zip")


def is_gzip(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def get_format(path: Path) -> Format | None:
    """Return the format in which `path` can be written, or None."""
    suffix = Path(path.stem).suffix if is_gzip(path) else path.suffix
    return _BY_SUFFIX.get(suffix[1:].lower())


def get_input_format(path: Path) -> Format | None:
    """Return the format in which `path` is read, or None. More extensions can be read than written."""
    path = Path(path.stem) if path.suffix.lower() in _COMPRESSION_SUFFIXES else path
    return Format.XLSX if path.suffix.lower() == ".xlsm" else get_format(path)
