"""Tables of a SQLite file."""

import marshal
import os
import socket
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import xxhash

from sentmill.storage.errors import InputError, summarize_error
from sentmill.storage.remote.connector import Connector, OutputState, Snapshot, WriteRequest
from sentmill.storage.remote.locations import SQLITE_PREFIX
from sentmill.storage.remote.snapshots import write_snapshot
from sentmill.storage.remote.sql_columns import (
    choose_column_names,
    choose_schema,
    find_sql_type,
    is_binary_type,
    iterate_columns,
    quote_identifier,
)
from sentmill.storage.tables.batch import BATCH_BYTES, deduplicate_names
from sentmill.storage.tables.cells import convert_to_text
from sentmill.storage.tables.writing import WrittenFile

_LOCK_TIMEOUT_SECONDS = 60
_FIRST_BATCH_ROWS, _MAX_BATCH_ROWS = 256, 8192
_SQL_TYPES = {
    pa.types.is_boolean: "BOOLEAN",
    pa.types.is_uint64: "",  # No affinity: an integer, or text above 2**63 - 1.
    pa.types.is_integer: "INTEGER",
    pa.types.is_floating: "REAL",
    is_binary_type: "BLOB",
    pa.types.is_date: "DATE",
    pa.types.is_timestamp: "TIMESTAMP",
}


class SqliteConnector(Connector):
    @property
    def _path(self) -> Path:
        return Path(self.location.url.removeprefix(SQLITE_PREFIX))

    @property
    def _table(self) -> str:
        return quote_identifier(self.location.table or "")

    def create_snapshot(self, directory: Path) -> Snapshot:
        if not self._path.is_file():
            raise InputError(f"There is no file {self._path}. An absolute path takes four slashes: sqlite:////path.db.")
        table_names: set[str] = set()

        def record_access(action: int, table_name: str | None, *_: str | None) -> int:
            if action == sqlite3.SQLITE_READ and table_name:
                table_names.add(table_name)
            return sqlite3.SQLITE_OK

        with self._connect("read") as connection:
            connection.execute("PRAGMA query_only = ON")
            if not self.location.query and not self._find_table_kind(connection):
                names = connection.execute("SELECT name FROM sqlite_master WHERE type IN ('table', 'view') LIMIT 20")
                listed = ", ".join(name for (name,) in names) or "none"
                raise InputError(f"{self.location.url} has no table {self.location.table!r}. Its tables: {listed}.")
            column_types = self._get_column_types(connection)
            connection.set_authorizer(record_access)
            # One statement reads one snapshot. A covering index would change the order of the rows.
            cursor = connection.execute(self.location.query or f"SELECT * FROM {self._table} NOT INDEXED")
            if not cursor.description:
                raise InputError("--query returns no columns. Pass one SELECT statement.")
            path = write_snapshot(_read_batches(cursor), directory / self.location.file_name)
        return Snapshot(path, [str(self._path), *map(self._build_identifier, table_names)], {"sqlite": column_types})

    def get_output_state(self) -> OutputState:
        version = None
        if self._path.exists():
            with self._connect("write") as connection:
                version = self._compute_version(connection)
        return OutputState(socket.gethostname(), self._build_identifier(self.location.table or ""), version)

    def check_writable(self) -> None:
        if not os.access(self._path.parent, os.W_OK | os.X_OK):
            raise InputError(f"The directory {self._path.parent} is missing or not writable. Create it, or change -o.")
        with self._connect("write", in_memory=not self._path.exists()) as connection:
            connection.execute("BEGIN IMMEDIATE")
            if self._find_table_kind(connection):
                self._require_replaceable_table(connection)
                connection.execute(f"DELETE FROM {self._table} WHERE 0")
            else:
                connection.execute(f"CREATE TABLE {self._table} (probe)")

    def write(self, request: WriteRequest) -> WrittenFile:
        table, declared_types = request.results.table, request.column_types.get("sqlite", {})
        schema = choose_schema(table)
        names = choose_column_names(schema.names, _normalize_name)
        sql_types = (declared_types.get(field.name, find_sql_type(field.type, _SQL_TYPES, "TEXT")) for field in schema)
        definitions = {
            name: f"{quote_identifier(name)} {sql_type and quote_identifier(sql_type)}"
            for name, sql_type in zip(names, sql_types, strict=True)
        }
        with self._connect("write") as connection:
            connection.execute("BEGIN IMMEDIATE")
            request.check_replaced(self._compute_version(connection))
            self._prepare_table(connection, definitions)
            columns, placeholders = ", ".join(map(quote_identifier, names)), ", ".join("?" * len(names))
            # OR ABORT overrides a constraint's ON CONFLICT clause, which could drop rows.
            statement = f"INSERT OR ABORT INTO {self._table} ({columns}) VALUES ({placeholders})"
            for batch in iterate_columns(table, schema):
                connection.executemany(statement, zip(*map(_convert_to_values, batch), strict=True))
            request.before_commit(version := self._compute_version(connection) or "")
            connection.execute("COMMIT")
        return WrittenFile(version, None)

    def _prepare_table(self, connection: sqlite3.Connection, definitions: dict[str, str]) -> None:
        """Create the table, or empty it and add the missing columns, so that its views and indexes remain."""
        if not self._find_table_kind(connection):
            connection.execute(f"CREATE TABLE {self._table} ({', '.join(definitions.values())})")
            return
        self._require_replaceable_table(connection)
        connection.execute(f"DELETE FROM {self._table}")
        existing_names = set(map(_normalize_name, self._get_column_types(connection)))
        for name, definition in definitions.items():
            if _normalize_name(name) not in existing_names:
                connection.execute(f"ALTER TABLE {self._table} ADD COLUMN {definition}")

    def _require_replaceable_table(self, connection: sqlite3.Connection) -> None:
        if self._find_table_kind(connection) != "table":
            raise InputError(f"{self.location.label} is a view. Choose another name for --output-table.")
        statement = (
            "SELECT m.name FROM sqlite_master m, pragma_foreign_key_list(m.name) k "
            'WHERE k."table" = :table COLLATE NOCASE AND m.name <> :table COLLATE NOCASE'
        )
        if row := connection.execute(statement, {"table": self.location.table}).fetchone():
            raise InputError(
                f"A foreign key of {row[0]} refers to the rows of {self.location.label}. "
                "Choose another name for --output-table."
            )

    def _find_table_kind(self, connection: sqlite3.Connection) -> str | None:
        statement = "SELECT type FROM sqlite_master WHERE name = ? COLLATE NOCASE AND type IN ('table', 'view')"
        return next((kind for (kind,) in connection.execute(statement, [self.location.table]).fetchall()), None)

    def _get_column_types(self, connection: sqlite3.Connection) -> dict[str, str]:
        return dict(connection.execute("SELECT name, type FROM pragma_table_xinfo(?)", [self.location.table]))

    def _compute_version(self, connection: sqlite3.Connection) -> str | None:
        """Return a hash of the table's columns and rows: SQLite keeps no change counter for a table."""
        if not self._find_table_kind(connection):
            return None
        digest = xxhash.xxh3_128(repr(self._get_column_types(connection)).encode())
        connection.text_factory = bytes
        cursor = connection.execute(f"SELECT * FROM {self._table} NOT INDEXED")
        while rows := cursor.fetchmany(_FIRST_BATCH_ROWS):
            digest.update(marshal.dumps(rows, 2))  # Later versions of the format depend on reference counts.
        connection.text_factory = str
        return digest.hexdigest()

    def _build_identifier(self, table_name: str) -> str:
        inode = self._path.stat().st_ino if self._path.exists() else None
        return f"sqlite:{inode}:{_normalize_name(table_name)}"

    @contextmanager
    def _connect(self, verb: str, in_memory: bool = False) -> Iterator[sqlite3.Connection]:
        """Yield a connection. Closing it rolls back an open transaction."""
        try:
            path = ":memory:" if in_memory else self._path
            with closing(sqlite3.connect(path, _LOCK_TIMEOUT_SECONDS, isolation_level=None)) as connection:
                yield connection
        except sqlite3.Error as error:
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
                hint = "End the transaction that holds its lock"
            elif isinstance(error, sqlite3.IntegrityError):
                hint = "Change the table's constraints, or choose another --output-table"
            elif self.location.query:
                hint = "Check the file, and that --query is one valid SELECT statement"
            else:
                hint = "Check that the file is a SQLite database, and its permissions"
            cause = summarize_error(error).rstrip(".")
            raise InputError(f"Cannot {verb} {self.location.label}: {cause}. {hint}.") from error


def _normalize_name(name: str) -> str:
    """SQLite ignores the case of ASCII letters only."""
    return name.encode().lower().decode()


def _read_batches(cursor: sqlite3.Cursor) -> Iterator[pa.Table]:
    names = deduplicate_names(column[0] for column in cursor.description)
    rows = cursor.fetchmany(_FIRST_BATCH_ROWS)
    if not rows:
        yield pa.table({name: pa.array([], pa.string()) for name in names})
    while rows:
        batch = pa.table([_convert_to_array(values) for values in zip(*rows, strict=True)], names=names)
        yield batch
        rows = cursor.fetchmany(max(1, min(_MAX_BATCH_ROWS, BATCH_BYTES * len(rows) // max(batch.nbytes, 1))))


def _convert_to_array(values: Sequence[Any]) -> pa.Array:
    """Any SQLite column can hold values of any type. If no Arrow type holds all of `values`, they become text."""
    with suppress(pa.ArrowException):
        return pa.array(values)
    return pa.concat_arrays([convert_to_text(pa.chunked_array([[value]])) for value in values])


def _convert_to_values(column: pa.ChunkedArray) -> list[Any]:
    if column.type == pa.uint64():
        return [str(value) if value and value >> 63 else value for value in column.to_pylist()]
    if column.type == pa.float32():
        return column.cast(pa.string()).cast(pa.float64()).to_pylist()  # 0.1 stays 0.1, as in the other formats.
    is_native = find_sql_type(column.type, _SQL_TYPES, "TEXT") in ("BOOLEAN", "INTEGER", "REAL", "BLOB")
    values = column if is_native else convert_to_text(column)
    return values.to_pylist() if values.null_count else values.to_numpy(zero_copy_only=False).tolist()
