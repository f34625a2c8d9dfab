"""Tables of a PostgreSQL database, read and written with COPY."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psycopg
import pyarrow as pa
from psycopg import errors
from sqlalchemy import make_url
from sqlalchemy.dialects.postgresql.psycopg import PGDialect_psycopg

from sentmill.storage.errors import InputError, summarize_error
from sentmill.storage.remote.connector import Connector, OutputState, Snapshot, WriteRequest
from sentmill.storage.remote.locations import secrets_by_url
from sentmill.storage.remote.postgres_types import (
    choose_arrow_type,
    choose_sql_type,
    format_rows,
    parse_rows,
    require_no_nul,
)
from sentmill.storage.remote.snapshots import write_snapshot
from sentmill.storage.remote.sql_columns import choose_column_names, choose_schema, iterate_columns, quote_identifier
from sentmill.storage.tables.batch import BATCH_BYTES, deduplicate_names
from sentmill.storage.tables.cells import BINARY, JSON, convert_to_text, is_text_type
from sentmill.storage.tables.writing import WrittenFile

Connection = psycopg.Connection[tuple[Any, ...]]

_MAX_NAME_BYTES = 63
_SYSTEM_COLUMNS = ("tableoid", "xmin", "cmin", "xmax", "cmax", "ctid")
# The text forms that `postgres_types` expects, and a repeatable order of rows. All end with the transaction.
_SETTINGS = """SET LOCAL DateStyle = ISO; SET LOCAL IntervalStyle = postgres; SET LOCAL extra_float_digits = 3;
    SET LOCAL bytea_output = hex; SET LOCAL synchronize_seqscans = off; SET LOCAL lock_timeout = '60s'"""
# A transaction holds a lock on each table that it has read, also through a view or a function.
_READ_TABLES = """WITH RECURSIVE tables(oid) AS (
        SELECT relation FROM pg_locks WHERE pid = pg_backend_pid() AND locktype = 'relation'
        UNION SELECT inhparent FROM pg_inherits JOIN tables ON inhrelid = tables.oid)
    SELECT current_database(), oid, relname FROM tables JOIN pg_class USING (oid)
    WHERE relkind IN ('r', 'p') AND relnamespace <> 'pg_catalog'::regnamespace ORDER BY oid"""
_PRIMARY_KEY = """SELECT attname FROM pg_index, unnest(indkey) WITH ORDINALITY AS key(number, position), pg_attribute
    WHERE indrelid = %s AND indisprimary AND attrelid = indrelid AND attnum = number AND position <= indnkeyatts
    ORDER BY position"""
_COLUMN_TYPES = """SELECT attname, format_type(atttypid, atttypmod) FROM pg_attribute
    WHERE attrelid = %s AND attnum > 0 AND NOT attisdropped"""


@dataclass(frozen=True)
class _Table:
    # Quoted, for use in a statement.
    sql_name: str
    name: str
    # Both are None if the table does not exist.
    oid: int | None = None
    kind: str | None = None


class PostgresConnector(Connector):
    def create_snapshot(self, directory: Path) -> Snapshot:
        with self._connect("read") as connection:
            connection.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")
            query = (self.location.query or self._build_table_query(connection)).strip().rstrip("; \t\r\n")
            schema, column_types, statement = _describe_query(connection, query)
            path = write_snapshot(_read_batches(connection, statement, schema), directory / self.location.file_name)
            identifiers = [_build_identifier(*row) for row in connection.execute(_READ_TABLES)]
        return Snapshot(path, identifiers, {"postgresql": column_types})

    def get_output_state(self) -> OutputState:
        with self._connect("write") as connection:
            table = self._find_table(connection)
            statement = "SELECT datname, oid, system_identifier FROM pg_database, pg_control_system() WHERE datname = "
            database, database_oid, system_identifier = _fetch_row(connection, f"{statement} current_database()")
            identifier = _build_identifier(database, table.oid, table.name)
            return OutputState(f"{system_identifier}:{database_oid}", identifier, _compute_version(connection, table))

    def check_writable(self) -> None:
        with self._connect("write") as connection:
            table = self._find_table(connection)
            if any(len(part.encode()) > _MAX_NAME_BYTES for part in (table.name, *str(self.location.table).split("."))):
                raise InputError(f"--output-table is longer than PostgreSQL's {_MAX_NAME_BYTES} bytes. Shorten it.")
            if table.oid is None:
                connection.execute(f"CREATE TABLE {table.sql_name} ()")
                return
            self._require_replaceable_table(connection, table)
            connection.execute(f"EXPLAIN INSERT INTO {table.sql_name} DEFAULT VALUES")
            connection.execute(f"DELETE FROM {table.sql_name} WHERE false")

    def check_columns(self, names: Sequence[str]) -> None:
        with self._connect("write") as connection:
            table = self._find_table(connection)
            statement = "SELECT count(*) FROM pg_class WHERE oid = %(oid)s AND NOT pg_has_role(relowner, 'USAGE')"
            if not _fetch_row(connection, statement, {"oid": table.oid})[0]:
                return
            existing_types = _get_column_types(connection, table)
        names = _match_names(choose_column_names(names, str, _MAX_NAME_BYTES, _SYSTEM_COLUMNS), existing_types)
        if missing_names := [name for name in names if name not in existing_types]:
            raise InputError(
                f"{self.location.label} lacks the columns {', '.join(missing_names)}, and only its owner can add them. "
                "Have the owner do so, or choose another name for --output-table."
            )

    def check_cells(self, cells: pa.Table) -> None:
        for name, column in zip(cells.column_names, cells.columns, strict=True):
            if column.type not in BINARY and is_text_type(column.type):
                require_no_nul(convert_to_text(column), name)

    def write(self, request: WriteRequest) -> WrittenFile:
        declared_types = request.column_types.get("postgresql", {})
        schema = choose_schema(request.results.table, json_names=declared_types)
        names = choose_column_names(schema.names, str, _MAX_NAME_BYTES, _SYSTEM_COLUMNS)
        with self._connect("write") as connection:
            sql_types = {
                name: _keep_if_defined(connection, declared_types.get(field.name)) or choose_sql_type(field.type)
                for name, field in zip(names, schema, strict=True)
            }
            table = self._find_table(connection)
            if table.oid is None:
                request.check_replaced(None)
                connection.execute(f"CREATE TABLE {table.sql_name} ({', '.join(_define_columns(sql_types))})")
            else:
                self._require_replaceable_table(connection, table)
                connection.execute(f"LOCK TABLE {table.sql_name} IN EXCLUSIVE MODE")  # Readers are not blocked.
                request.check_replaced(_compute_version(connection, self._find_table(connection)))
                sql_types = _empty_table(connection, table, sql_types)
            statement = f"COPY {table.sql_name} ({', '.join(map(quote_identifier, sql_types))}) FROM STDIN (FORMAT csv)"
            with connection.cursor().copy(statement) as copy:
                for columns in iterate_columns(request.results.table, schema):
                    copy.write(memoryview(format_rows(columns, schema.names, list(sql_types.values()))))
            request.before_commit(version := _compute_version(connection, self._find_table(connection)) or "")
            connection.commit()
        return WrittenFile(version, None)

    def _build_table_query(self, connection: Connection) -> str:
        table = self._find_table(connection)
        if table.oid is None:  # SQL folds an unquoted name to lower case.
            table = self._find_table(connection, (self.location.table or "").lower())
        if table.oid is None:
            statement = """SELECT relname FROM pg_class WHERE relkind IN ('r', 'p', 'v', 'm', 'f')
                AND relnamespace <> 'pg_catalog'::regnamespace AND pg_table_is_visible(oid) ORDER BY 1 LIMIT 20"""
            listed = ", ".join(name for (name,) in connection.execute(statement)) or "none"
            raise InputError(f"{self.location.url} has no table {self.location.table!r}. Its tables: {listed}.")
        key = ", ".join(quote_identifier(name) for (name,) in connection.execute(_PRIMARY_KEY, [table.oid]))
        return f"SELECT * FROM {table.sql_name}{key and f' ORDER BY {key}'}"

    def _find_table(self, connection: Connection, name: str | None = None) -> _Table:
        """Resolve `name`, by default the location's table, as NAME and then as SCHEMA.NAME. Letter case matters."""
        name = name or self.location.table or ""
        schema_name, _, table_name = name.partition(".")
        is_qualified = schema_name.replace("-", "_").isidentifier() and table_name
        statement = "SELECT oid::regclass::text, relname, oid, relkind FROM pg_class WHERE oid = to_regclass(%s)"
        for parts in [[name], [schema_name, table_name]] if is_qualified else [[name]]:
            sql_name = ".".join(map(quote_identifier, parts))
            if row := connection.execute(statement, [sql_name]).fetchone():
                return _Table(*row)
        return _Table(sql_name, parts[-1])

    def _require_replaceable_table(self, connection: Connection, table: _Table) -> None:
        statement = """SELECT row_security_active(%(oid)s::oid), min(conrelid::regclass::text) FROM pg_constraint
            WHERE confrelid = %(oid)s AND conrelid <> confrelid"""
        has_row_security, referencing_table = _fetch_row(connection, statement, {"oid": table.oid})
        if table.kind not in ("r", "p"):
            problem = f"{self.location.label} is a view or another relation that is not a table"
        elif referencing_table:  # ON DELETE CASCADE would remove that table's rows.
            problem = f"A foreign key of {referencing_table} refers to the rows of {self.location.label}"
        elif has_row_security:
            problem = f"{self.location.label} has row-level security, which COPY does not support"
        else:
            return
        raise InputError(f"{problem}. Choose another name for --output-table.")

    @contextmanager
    def _connect(self, verb: str) -> Iterator[Connection]:
        """Yield a connection in a transaction, which is rolled back unless the block commits it."""
        _, parameters = PGDialect_psycopg().create_connect_args(make_url(self.location.url))
        parameters = {"connect_timeout": 10} | parameters | secrets_by_url.get(self.location.url, {})
        connection = None
        try:
            with closing(psycopg.connect(**parameters | {"client_encoding": "utf8"})) as connection:
                connection.execute(_SETTINGS)
                yield connection
        except psycopg.Error as error:
            if connection is None and "password" in str(error):
                secrets_by_url.pop(self.location.url, None)  # So that a later call can use the password file.
            cause = summarize_error(error).rstrip(".")
            hint = self._get_hint(error, is_connected=connection is not None)
            # The cause's attributes hold the password.
            raise InputError(f"Cannot {verb} {self.location.label}: {cause}. {hint}.") from None

    def _get_hint(self, error: psycopg.Error, is_connected: bool) -> str:
        if not is_connected and "password" in str(error):
            return "Give the right password in the URL, in PGPASSWORD or in ~/.pgpass"
        if not is_connected:
            return "Start the server, or correct the URL's host, port, user and database"
        if isinstance(error, errors.InsufficientPrivilege):
            return "Have its owner GRANT the privilege, or connect as another user"
        if isinstance(error, errors.LockNotAvailable):
            return "End the transaction that holds its lock"
        if self.location.query:
            return "Check that --query is one valid SELECT statement"
        if isinstance(error, errors.DataError | errors.IntegrityError):
            return "Change the table's column types or constraints, or choose another --output-table"
        return "Check the server, and the names of the schema and the table"


def _fetch_row(connection: Connection, statement: str, parameters: Mapping[str, Any] | None = None) -> tuple[Any, ...]:
    return connection.execute(statement, parameters).fetchall()[0]


def _build_identifier(database: str, oid: int | None, name: str) -> str:
    """Without the server's address, so that it is equal through a proxy and on a replica."""
    return f"postgresql:{database}:{oid}:{name}"


def _describe_query(connection: Connection, query: str) -> tuple[pa.Schema, dict[str, str], str]:
    """Return the Arrow schema of `query`, the SQL type of each column, and the COPY statement that reads it."""
    # A binary result needs the extended protocol, which refuses several statements.
    cursor = connection.execute(f"SELECT * FROM (\n{query}\n) AS source LIMIT 0", binary=True)
    if not cursor.description or not cursor.pgresult:
        raise InputError("The input has no columns. Select at least one.")
    names = deduplicate_names(column.name for column in cursor.description)
    fields, sql_types, expressions = {}, {}, []
    for index, (name, column) in enumerate(zip(names, cursor.description, strict=True)):
        parameters = {"oid": column.type_code, "modifier": cursor.pgresult.fmod(index)}
        statement = "SELECT format_type(%(oid)s, NULL), format_type(%(oid)s, %(modifier)s)"
        base_type, sql_types[name] = _fetch_row(connection, statement, parameters)
        fields[name] = choose_arrow_type(base_type, column.precision, column.scale)
        expressions.append(f"to_json(c{index})" if fields[name] == JSON else f"c{index}")
    aliases = ", ".join(f"c{index}" for index in range(len(names)))
    statement = f"COPY (SELECT {', '.join(expressions)} FROM (\n{query}\n) AS source({aliases})) TO STDOUT (FORMAT csv)"
    return pa.schema(fields), sql_types, statement


def _read_batches(connection: Connection, statement: str, schema: pa.Schema) -> Iterator[pa.Table]:
    data = bytearray()
    with connection.cursor().copy(statement) as copy:
        for row in copy:
            if len(data) >= BATCH_BYTES:
                yield parse_rows(data, schema)
                data = bytearray()
            data += row
    yield parse_rows(data, schema)


def _keep_if_defined(connection: Connection, sql_type: str | None) -> str | None:
    """Return `sql_type` if a column of this database can have it. An enum may exist only in the input's database."""
    statement = "SELECT count(*) FROM pg_type WHERE oid = to_regtype(%(name)s) AND typtype <> 'p'"
    return sql_type if sql_type and _fetch_row(connection, statement, {"name": sql_type})[0] else None


def _define_columns(sql_types: Mapping[str, str]) -> list[str]:
    return [f"{quote_identifier(name)} {sql_type}" for name, sql_type in sql_types.items()]


def _get_column_types(connection: Connection, table: _Table) -> dict[str, str]:
    return dict(connection.execute(_COLUMN_TYPES, [table.oid]).fetchall())


def _match_names(names: Sequence[str], existing_names: Collection[str]) -> list[str]:
    """Return `names`, in lower case where the table has that spelling, as it does if it was defined without quotes."""
    unused_names = set(existing_names) - set(names)
    matched_names = []
    for name in names:
        matched_names.append(name.lower() if name not in existing_names and name.lower() in unused_names else name)
        unused_names.discard(matched_names[-1])
    return matched_names


def _empty_table(connection: Connection, table: _Table, sql_types: Mapping[str, str]) -> dict[str, str]:
    """Delete the rows and add the missing columns. Return the table's name and type for each of `sql_types`.

    DROP would lose the views, grants and indexes, and after TRUNCATE an open snapshot would see no rows.
    """
    existing_types = _get_column_types(connection, table)
    sql_types = dict(zip(_match_names(list(sql_types), existing_types), sql_types.values(), strict=True))
    for definition in _define_columns({name: sql_types[name] for name in sql_types if name not in existing_types}):
        connection.execute(f"ALTER TABLE {table.sql_name} ADD COLUMN {definition}")
    connection.execute(f"DELETE FROM {table.sql_name}")
    return {name: existing_types.get(name, sql_type) for name, sql_type in sql_types.items()}


def _compute_version(connection: Connection, table: _Table) -> str | None:
    """`xmin` is the transaction that wrote a row, so every INSERT, UPDATE and DELETE changes the result."""
    if table.kind not in ("r", "p"):
        return table.kind
    row_count, total = _fetch_row(connection, f"SELECT count(*), sum(xmin::text::int8) FROM {table.sql_name}")
    return f"{table.oid}:{row_count}:{total}"
