"""The interface that each kind of remote location implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa

from sentmill.storage.remote.locations import Location
from sentmill.storage.tables.writing import TableStream, WrittenFile


@dataclass(frozen=True)
class Snapshot:
    """A local copy of an input."""

    # A file or a directory.
    path: Path
    # What was read: the absolute path of each local file, and the `OutputState.identifier` of each table or object.
    identifiers: list[str]
    # URL scheme to column name to SQL type, as the database declares it.
    column_types: dict[str, dict[str, str]] = field(default_factory=dict)


@dataclass(frozen=True)
class OutputState:
    # Tells servers apart that have the same URL on different hosts.
    server: str
    # Equal for all URLs and names of one table or object.
    identifier: str
    # Changes whenever the data does. None if the table or object does not exist.
    version: str | None


@dataclass(frozen=True)
class Results:
    """A job's output, as rows and as a file in the destination's format."""

    table: TableStream
    write_file: Callable[[Path], WrittenFile]


@dataclass(frozen=True)
class WriteRequest:
    results: Results
    # As in `Snapshot`.
    column_types: Mapping[str, Mapping[str, str]]
    # Called with the version that is about to be replaced. Raises to keep it.
    check_replaced: Callable[[str | None], None]
    # Called with the new version, just before it becomes visible. Raises to discard it.
    before_commit: Callable[[str], None]


class Connector(ABC):
    """Every method raises `InputError`, with the cause and the fix, if the server refuses or is unreachable."""

    def __init__(self, location: Location) -> None:
        self.location = location

    @abstractmethod
    def create_snapshot(self, directory: Path) -> Snapshot:
        """Copy the input into the empty `directory`."""

    @abstractmethod
    def get_output_state(self) -> OutputState: ...

    @abstractmethod
    def check_writable(self) -> None:
        """Test the permissions that `write` needs, and change nothing."""

    def check_columns(self, names: Sequence[str]) -> None:  # noqa: B027
        """Refuse an output with the columns `names` if `write` could not create them."""

    def check_cells(self, cells: pa.Table) -> None:  # noqa: B027
        """Refuse the `cells` that `write` could not store."""

    @abstractmethod
    def write(self, request: WriteRequest) -> WrittenFile:
        """Write the output atomically. The result's `checksum` is the new version."""
