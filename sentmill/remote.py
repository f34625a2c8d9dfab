"""Resolve the URLs and `-` among a command's inputs and output.

A remote input is copied to a private directory at submission, and the job reads that snapshot like any file.
"""

import hashlib
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

from sentmill.jobs.core.spec import JobSpec
from sentmill.storage.errors import InputError, SentmillError
from sentmill.storage.files import XXH3, compute_checksum
from sentmill.storage.ledger.schema import JobState
from sentmill.storage.remote.connector import Snapshot
from sentmill.storage.remote.locations import Location, is_remote, parse_url
from sentmill.storage.tables.formats import get_input_format
from sentmill.storage.tables.options import ReadOptions
from sentmill.storage.workspace import Workspace
from sentmill.table_files import create_root_directory, get_job_directories

INPUT_OPTIONS = ("table", "query", "format")
OUTPUT_OPTIONS = ("output_table", "output_format")


def list_location_options(spec_type: type[JobSpec]) -> tuple[str, ...]:
    """Return the names of the options that qualify a URL or `-`, which are not fields of the spec."""
    input_options = INPUT_OPTIONS if issubclass(spec_type, ReadOptions) else ()
    return input_options + (OUTPUT_OPTIONS if spec_type.writes_output else ())


def parse_output(output: str | Path | None, table: str | None, format: str | None) -> Path | Location | None:
    location = parse_url(output) if is_remote(output) else None
    if (table is not None) != bool(location and location.is_database) or table == "":
        raise InputError("A database URL as -o and --output-table NAME go together. Pass both, or neither.")
    if format is not None and not (location and location.is_stream):
        raise InputError("--output-format goes with -o -. The format of a file or an object is that of its extension.")
    if location:
        return replace(location, table=table, format=_parse_format("--output-format", format))
    return None if output is None else Path(output)


class RemoteInputs:
    """The `inputs` of a command, and its option `values`, of which those that name a file may be remote too."""

    def __init__(self, spec_type: type[JobSpec], inputs: Sequence[str | Path], values: Mapping[str, Any]) -> None:
        table, query, format = (values.get(name) for name in INPUT_OPTIONS)
        reads_tables = issubclass(spec_type, ReadOptions)
        format = _parse_format("--format", format) if reads_tables else "txt"

        def parse_input(text: str) -> Location:
            location = parse_url(text)
            if location.is_database and not reads_tables:
                raise InputError("This command reads files, not database tables. Export the text to a file.")
            if location.is_database and bool(table) == bool(query):
                raise InputError(f"Pass either --table NAME or --query SQL with {location.url}.")
            return (
                replace(location, table=table, query=query)
                if location.is_database
                else replace(location, format=format)
            )

        self._values = {name: value for name, value in values.items() if name not in INPUT_OPTIONS + OUTPUT_OPTIONS}
        self._inputs = [parse_input(name) if is_remote(name) else Path(name) for name in inputs]
        self._options = {
            name: parse_input(value)
            for name, value in self._values.items()
            if is_remote(value) and takes_file(spec_type, name)
        }
        input_locations = [location for location in dict.fromkeys(self._inputs) if isinstance(location, Location)]
        self._locations = list(dict.fromkeys([*input_locations, *self._options.values()]))
        parameters = [input_locations, *([location] for location in self._options.values())]
        database_count = sum(any(location.is_database for location in group) for group in parameters)
        stream_count = sum(any(location.is_stream for location in group) for group in parameters)
        if database_count > 1 or stream_count > 1:
            raise InputError("Only the input or one option can read a database, or -. Give the other as a file.")
        if not database_count and (table is not None or query is not None):
            raise InputError("--table and --query go with a database URL, such as sqlite:///data.db. Leave them out.")
        if not stream_count and values.get("format") is not None:
            raise InputError(
                "--format goes with the input -. The format of a file or an object is that of its extension."
            )
        # Until `open_snapshots` sets them, they hold no remote input, and placeholders for the remote options.
        self.paths = [path for path in self._inputs if isinstance(path, Path)]
        self.values = self._values | {name: str(location.placeholder_path) for name, location in self._options.items()}
        self.snapshots: dict[str, Snapshot] = {}

    @property
    def is_empty(self) -> bool:
        return not self._locations

    @contextmanager
    def open_snapshots(self, workspace: Workspace, key: str | None) -> Iterator[None]:
        """Copy the remote inputs. The copies outlive the block only for a job that has yet to stage them."""
        if self.is_empty:
            yield
            return
        directory = create_root_directory(workspace) / secrets.token_hex(10)
        try:
            snapshots = {}
            for index, location in enumerate(self._locations):
                (input_directory := directory / f"{index:06}").mkdir(parents=True)
                snapshots[location] = location.create_connector().create_snapshot(input_directory)
            if key:
                temporary_directory, directory = directory, self._rename_by_content(directory, key)
                for location, snapshot in snapshots.items():
                    snapshots[location] = replace(
                        snapshot, path=directory / snapshot.path.relative_to(temporary_directory)
                    )
            self.paths = [name if isinstance(name, Path) else snapshots[name].path for name in self._inputs]
            self.values = self._values | {name: str(snapshots[url].path) for name, url in self._options.items()}
            self.snapshots = {_format_input_name(location): snapshot for location, snapshot in snapshots.items()}
            yield
        except SentmillError as error:
            for name, snapshot in self.snapshots.items():
                error.args = (str(error).replace(str(snapshot.path), name),)
            raise
        finally:
            staging_jobs = workspace.ledger.jobs.list_newest(states=[JobState.STAGING])
            if not any(directory in get_job_directories(workspace, job) for job in staging_jobs):
                shutil.rmtree(directory, ignore_errors=True)

    def _rename_by_content(self, directory: Path, key: str) -> Path:
        """Give equal data the same paths and mtimes, so that a repeated command joins the job that has `key`."""
        digest = hashlib.sha256(ascii((key, self._locations)).encode())
        for path in sorted(filter(Path.is_file, directory.rglob("*"))):
            digest.update(ascii((str(path.relative_to(directory)), compute_checksum(path, XXH3))).encode())
            os.utime(path, ns=(0, 0))
        target = directory.with_name(digest.hexdigest()[:20])
        with suppress(OSError):  # Another command with this key may have the same data there.
            directory.rename(target)
        shutil.rmtree(directory, ignore_errors=True)
        return target


def takes_file(spec_type: type[JobSpec], name: str) -> bool:
    annotation = spec_type.model_fields[name].annotation
    return name == "topics" or Path in (annotation, *get_args(annotation))


def _format_input_name(location: Location) -> str:
    return "standard input" if location.is_stream else location.label.rstrip("/")


def _parse_format(option: str, format: str | None) -> str | None:
    if format is None:
        return None
    extension = format.lower().lstrip(".")
    if not extension.replace(".", "").isalnum() or not (
        extension == "toml" or get_input_format(Path(f"_.{extension}"))
    ):
        raise InputError(f"{option} cannot be {format!r}. Give a file extension, such as csv, jsonl.gz or parquet.")
    return extension
