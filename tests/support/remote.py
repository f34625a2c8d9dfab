"""Helpers for tests of databases and S3 objects as inputs and outputs."""

import sqlite3
import time
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import psycopg
import pyarrow as pa

from sentmill.storage.remote.connector import Results, WriteRequest
from sentmill.storage.remote.locations import parse_url
from sentmill.storage.tables.writing import TableStream, WrittenFile
from tests.support.services import wait_until

PASSWORD = "s3cret-Xyzzy"


def execute_sql(url, *statements):
    """Commit each statement, and return the rows of the last."""
    is_sqlite = url.startswith("sqlite:")
    path = url.removeprefix("sqlite:///")
    connection = sqlite3.connect(path, isolation_level=None) if is_sqlite else psycopg.connect(url, autocommit=True)
    with closing(connection):
        for statement in statements:
            cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None


def create_password_role(url):
    """Create a role that must give `PASSWORD` and has no privileges. Return its name, and its URL with the password."""
    role = f"role_{time.time_ns()}"
    [(hba_file,)] = execute_sql(url, f"CREATE ROLE {role} LOGIN PASSWORD '{PASSWORD}'", "SHOW hba_file")
    Path(hba_file).write_text(f"host all {role} 127.0.0.1/32 scram-sha-256\n{Path(hba_file).read_text()}")
    execute_sql(url, "SELECT pg_reload_conf()")

    def requires_password():
        with suppress(psycopg.OperationalError):
            return psycopg.connect(url.replace("tester@", f"{role}:wrong@")).close()
        return True

    wait_until(requires_password)
    return role, url.replace("tester@", f"{role}:{PASSWORD}@")


def create_connector(url, **options):
    return replace(parse_url(url), **options).create_connector()


def build_request(table=None, content=b"", column_types=None, before_commit=lambda _: None):
    def write_file(path):
        path.write_bytes(content)
        return WrittenFile("", None)

    table = pa.table({}) if table is None else table
    types = {field.name: {field.type} for field in table.schema}
    stream = TableStream(types, len(table), lambda names: iter([table.select(names)]))
    return WriteRequest(Results(stream, write_file), column_types or {}, lambda _: None, before_commit)
