"""Find input tables, and dispatch each to the reader of its format."""

import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa

from sentmill.storage.errors import InputError
from sentmill.storage.tables.batch import Batch
from sentmill.storage.tables.delimited import read_delimited
from sentmill.storage.tables.footers import remove_footer
from sentmill.storage.tables.formats import Format, get_input_format
from sentmill.storage.tables.json_rows import read_json
from sentmill.storage.tables.options import ReadOptions
from sentmill.storage.tables.parquet import read_parquet
from sentmill.storage.tables.text_files import translate_read_errors

# Hidden files, Excel's lock files, and the markers that Spark and Hadoop write. None of them holds rows.
_METADATA_PREFIXES = (".", "~$", "_SUCCESS", "_started_", "_committed_", "_metadata", "_common_metadata", "__MACOSX")
_TRANSACTION_LOGS = {"_delta_log": "Delta Lake", ".hoodie": "Hudi"}


class SkippedFilesWarning(UserWarning):
    """An input directory has entries that are not read."""


def find_tables(paths: Sequence[Path], exclude: Path | None = None) -> list[Path]:
    """Return the files in `paths` and the tables below its directories, deduplicated and sorted."""
    tables: list[Path] = []
    for path in paths:
        if path.is_dir():
            tables += _list_tables(path, exclude)
        elif path.is_file():
            tables.append(path)
        elif path.exists():
            raise InputError(f"{path} is a pipe or a device, which cannot be read twice. Save it to a file first.")
        else:
            raise InputError(f"There is no file {path}. Check its name and directory.")
    return sorted({path.resolve(): path for path in tables}.values())


def read_table(path: Path, options: ReadOptions, expected_columns: Sequence[str] = ()) -> Iterator[Batch]:
    """Yield at least one batch, possibly empty. Later batches may add columns, and JSON batches may lack some."""
    with translate_read_errors(path, pa.ArrowException):
        match get_input_format(path):
            case Format.PARQUET:
                batches = read_parquet(path)
            case Format.JSON | Format.JSON_LINES:
                batches = read_json(path, options, expected_columns)
            case Format.XLSX:
                from sentmill.storage.tables.sheets import read_sheet  # openpyxl is slow to import.

                batches = read_sheet(path, options, expected_columns)
            case Format.NUMPY:
                raise InputError(f"{path} is a matrix, not a table of texts. Give CSV, JSON Lines, Parquet or text.")
            case _:
                batches = read_delimited(path, options, expected_columns)
        yield from remove_footer(batches, options.skip_footer) if options.skip_footer else batches


def _list_tables(directory: Path, exclude: Path | None) -> list[Path]:
    def raise_walk_error(error: OSError) -> None:
        raise InputError(f"Cannot read the directory {error.filename}: {error.strerror}. Check its permissions.")

    tables: list[Path] = []
    skipped: list[Path] = []
    for parent, directories, names in os.walk(directory, onerror=raise_walk_error, followlinks=True):
        for log_name in _TRANSACTION_LOGS.keys() & directories:
            raise InputError(
                f"{parent} is a {_TRANSACTION_LOGS[log_name]} table, whose files include deleted and replaced rows. "
                "Export its current version to Parquet."
            )
        paths = [Path(parent, name) for name in (*directories, *names) if not name.startswith(_METADATA_PREFIXES)]
        directories.clear()
        # An earlier run's output may be among the inputs.
        for path in (path for path in paths if not exclude or path.resolve() != exclude.resolve()):
            if path.name.startswith("_") and "=" not in path.name:
                skipped.append(path)
            elif path.is_dir():
                directories.append(path.name)
            else:
                (skipped if get_input_format(path) in (None, Format.NUMPY) else tables).append(path)
    if not tables:
        raise InputError(
            f"{directory} holds no .csv, .tsv, .txt, .jsonl, .json, .xlsx or .parquet file. Name the files."
        )
    if skipped:
        warnings.warn(
            f"Skipped in {directory}: {', '.join(str(path.relative_to(directory)) for path in sorted(skipped))}. "
            "A name that starts with _ or lacks a table's extension is read only if it is passed as an input.",
            SkippedFilesWarning,
            stacklevel=1,
        )
    return tables
