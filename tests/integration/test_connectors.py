"""Read and write real SQLite and PostgreSQL databases and a real S3 server, without a job."""

import datetime
import signal
import subprocess
import sys
import tempfile
from decimal import Decimal
from pathlib import Path
from unittest.mock import patch

import psycopg
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sentmill.storage.errors import InputError
from sentmill.storage.remote import postgres
from sentmill.storage.remote.locations import parse_url, secrets_by_url
from tests.support.remote import PASSWORD, build_request, create_connector, create_password_role, execute_sql
from tests.support.services import find_free_port

TEXTS = ["\ufeffbom", "", None, "\\.", "\\N", "NULL", 'a "b", c\r\n\td', "'); DROP TABLE t; --", "%s :x ?", "é😀"]


@pytest.fixture(params=["sqlite", "postgresql"])
def url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/data.db"
    return request.getfixturevalue("new_postgres_database")()


@pytest.fixture
def read(tmp_path):
    def read_snapshot(url, **options):
        snapshot = create_connector(url, **options).create_snapshot(Path(tempfile.mkdtemp(dir=tmp_path)))
        return pq.read_table(snapshot.path), snapshot

    return read_snapshot


def write_rows(url, name, table, **options):
    connector = create_connector(url, table=name)
    connector.check_writable()
    return connector.write(build_request(table, **options)).checksum


@pytest.mark.parametrize(
    "text",
    [
        "postgres://u:p%40ss@h:1/d",
        "postgresql+psycopg2://u:p%40ss@h:1/d",
        "postgresql://u@h:1/d?password=p%40ss",
    ],
)
def test_a_password_is_removed_from_the_url(text):
    location = parse_url(text)
    assert location.url == "postgresql://u@h:1/d"
    assert secrets_by_url.pop(location.url) == {"password": "p@ss"}


@pytest.mark.parametrize(
    "text", ["postgresql://u:a@secret@h/d", "postgresql://u:secret/d", "s3://key:secret@b/k", "mysql://u:secret@h/d"]
)
def test_an_invalid_url_is_not_repeated(text):
    with pytest.raises(InputError) as error:
        parse_url(text)
    assert "secret" not in str(error.value)


def test_names_and_cells_stay_data(url, read):
    name, table = 'x"; DROP TABLE t; -- 100%s', pa.table({'a"); DROP TABLE t; --%s': TEXTS, "select": range(10)})
    execute_sql(url, "CREATE TABLE t (a int)")
    write_rows(url, name, table)
    assert read(url, table=name)[0] == table
    assert execute_sql(url, "SELECT count(*) FROM t") == [(0,)]
    write_rows(url, "one_column", table.select([0]))
    assert read(url, table="ONE_column")[0].column(0).to_pylist() == TEXTS


def test_column_names_that_a_database_cannot_hold_are_numbered(url, read):
    write_rows(url, "t", pa.table({name: [1] for name in ("", "a", "A", "xmin", "é" * 40, "é" * 41)}))
    expected = {
        "s": ["column_1", "a", "A_2", "xmin", "é" * 40, "é" * 41],
        "p": ["column_1", "a", "A", "xmin_2", "é" * 31, "é" * 30 + "_2"],
    }
    assert read(url, table="t")[0].column_names == expected[url[0]]


@pytest.mark.parametrize(
    "query", ["DELETE FROM t RETURNING a", "SELECT 1) a; COMMIT; DELETE FROM t; SELECT * FROM (SELECT 1"]
)
def test_a_query_cannot_write(url, read, query):
    execute_sql(url, "CREATE TABLE t (a int)", "INSERT INTO t VALUES (1)")
    with pytest.raises(InputError, match="one valid SELECT"):
        read(url, query=query)
    assert read(url, query="SELECT a, a, '5%' AS b FROM t -- note\n;")[0].to_pylist() == [{"a": 1, "a_2": 1, "b": "5%"}]


def test_a_missing_table_is_refused_and_an_empty_one_keeps_its_columns(url, read):
    execute_sql(url, "CREATE TABLE tickets (body text)")
    with pytest.raises(InputError, match=r"has no table 'ticket'\. Its tables: tickets"):
        read(url, table="ticket")
    assert read(url, table="tickets")[0] == pa.table({"body": pa.array([], pa.string())})


def test_a_snapshot_identifies_the_tables_behind_a_view(url, read):
    execute_sql(url, "CREATE TABLE t (a int)", "CREATE TABLE other (a int)", "CREATE VIEW v AS SELECT a FROM t")
    identifiers = read(url, query="SELECT * FROM v")[1].identifiers
    assert create_connector(url, table="t").get_output_state().identifier in identifiers
    assert create_connector(url, table="other").get_output_state().identifier not in identifiers


def test_replacing_keeps_views_and_adds_columns(url):
    execute_sql(url, "CREATE TABLE t (a int, old text)", "INSERT INTO t VALUES (1, 'x')")
    execute_sql(url, "CREATE VIEW v AS SELECT a, old FROM t")
    write_rows(url, "t", pa.table({"A": [2, 3], "b": [0.5, None]}))
    assert execute_sql(url, "SELECT * FROM v") == [(2, None), (3, None)]
    assert execute_sql(url, "SELECT b FROM t") == [(0.5,), (None,)]


def test_a_view_or_a_referenced_table_is_not_replaced(url):
    execute_sql(url, "CREATE TABLE t (a int PRIMARY KEY)", "CREATE VIEW v AS SELECT a FROM t")
    execute_sql(url, "CREATE TABLE child (a int REFERENCES t ON DELETE CASCADE)")
    for name, message in ("v", "is a view"), ("t", "A foreign key of child"):
        with pytest.raises(InputError, match=message):
            create_connector(url, table=name).check_writable()


def test_the_version_changes_with_the_rows(url):
    connector = create_connector(url, table="t")
    connector.check_writable()
    versions = [connector.get_output_state().version, write_rows(url, "t", pa.table({"a": [1, 2]}))]
    assert versions == [None, connector.get_output_state().version]
    for statement in ("UPDATE t SET a = 3 WHERE a = 1", "DELETE FROM t WHERE a = 2", "INSERT INTO t VALUES (4)"):
        execute_sql(url, statement)
        versions.append(connector.get_output_state().version)
    assert len(set(versions)) == 5


def test_a_killed_writer_changes_nothing(url, read):
    write_rows(url, "existing", pa.table({"a": ["old"]}))
    script = """import os, sys, pyarrow as pa
from dataclasses import replace
from sentmill.storage.remote.connector import Results, WriteRequest
from sentmill.storage.remote.locations import parse_url
from sentmill.storage.tables.writing import TableStream
table = TableStream({"a": {pa.string()}}, 5000, lambda _: iter([pa.table({"a": ["new" * 300] * 5000})]))
request = WriteRequest(Results(table, None), {}, lambda _: None, lambda _: os.kill(os.getpid(), 9))
replace(parse_url(sys.argv[1]), table="existing").create_connector().write(request)"""
    assert subprocess.run([sys.executable, "-c", script, url]).returncode == -signal.SIGKILL
    assert read(url, table="existing")[0].to_pylist() == [{"a": "old"}]


def test_a_failed_write_creates_no_table(url):
    with pytest.raises(ZeroDivisionError):
        write_rows(url, "t", pa.table({"a": [1]}), before_commit=lambda _: 1 / 0)
    assert create_connector(url, table="t").get_output_state().version is None


def test_sqlite_columns_whose_type_changes_late_lose_nothing(tmp_path, read):
    url = f"sqlite:///{tmp_path}/data.db"
    execute_sql(
        url,
        "CREATE TABLE t (sparse VARCHAR(9), amount NUMERIC, large, mixed, data BLOB)",
        "WITH RECURSIVE n(i) AS (SELECT 1 UNION SELECT i + 1 FROM n LIMIT 600) "
        "INSERT INTO t SELECT NULL, i, 9007199254740993, i, x'ff00' FROM n",
        "INSERT INTO t VALUES ('007', 2.5, 0.5, 'n/a', NULL)",
    )
    table, snapshot = read(url, table="t")
    assert [tuple(table.slice(index, 1).to_pylist()[0].values()) for index in (0, 600)] == [
        (None, 1.0, "9007199254740993", "1", b"\xff\0"),
        ("007", 2.5, "0.5", "n/a", None),
    ]
    write_rows(url, "copy", table, column_types=snapshot.column_types)
    assert read(url, table="copy")[1].column_types == snapshot.column_types


def test_postgres_types_survive_a_round_trip(new_postgres_database, read):
    url = new_postgres_database()
    cells = {
        "smallint": "-3",
        "bigint": "9007199254740993",
        "real": "NaN",
        "double precision": "0.30000000000000004",
        "numeric(10,2)": "12.50",
        "numeric(5,1)": "NaN",
        "numeric": "0.100000000000000000000000000000000000000001",
        "boolean": "true",
        "character(4)": "ab",
        "bytea": "\\x00ff",
        "date": "infinity",
        "timestamp": "2024-02-29 01:02:03.000004",
        "timestamptz": "2024-02-29 01:02:03+05:30",
        "time": "01:02:03",
        "interval": "1 mon -2 days",
        "uuid": "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11",
        "jsonb": '{"body": "a\\nb", "n": 1.10}',
        "json": '"text"',
        "text[]": '{"a\\"b",NULL,"NULL",""}',
        "integer[]": "{{1,2},{3,4}}",
        "real[]": "{0.1,NaN}",
        "boolean[]": "{t,f}",
        "mood": "sad",
    }
    columns = ", ".join(f"'{cell}'::{sql_type} AS \"{sql_type}\"" for sql_type, cell in cells.items())
    execute_sql(url, "CREATE TYPE mood AS ENUM ('sad')", f"CREATE TABLE t AS SELECT {columns}")
    execute_sql(url, "INSERT INTO t DEFAULT VALUES", f"ALTER DATABASE {url.rpartition('/')[2]} SET DateStyle = German")
    table, snapshot = read(url, table="t")
    row = table.to_pylist()[0]
    assert (row["numeric(10,2)"], row["boolean"], row["bytea"]) == (Decimal("12.50"), True, b"\0\xff")
    assert row["timestamptz"] == datetime.datetime(2024, 2, 28, 19, 32, 3, tzinfo=datetime.UTC)
    write_rows(url, "copy", table, column_types=snapshot.column_types)
    assert execute_sql(url, "SELECT copy::text FROM copy") == execute_sql(url, "SELECT t::text FROM t")
    assert read(url, table="copy")[1].column_types == snapshot.column_types
    write_rows(other_url := new_postgres_database(), "copy", table, column_types=snapshot.column_types)
    assert execute_sql(other_url, "SELECT mood, pg_typeof(mood)::text FROM copy")[0] == ("sad", "text")


def test_arrow_types_get_sql_types(url):
    values = {
        "embedding": (pa.array([[0.1, 2.0], None], pa.list_(pa.float32())), [0.1, 2.0], "[0.1,2]"),
        "topics": (pa.array([['a"', "b,"], None]), ['a"', "b,"], '["a\\"","b,"]'),
        "record": (pa.array([{"a": 1}, None]), {"a": 1}, '{"a":1}'),
        "json_number": (pa.array(["7", None], pa.json_()), 7, 7),
        "json_object": (pa.array(['{"a":1}', "null"], pa.json_()), {"a": 1}, '{"a":1}'),
        "unsigned": (pa.array([2**64 - 1, None], pa.uint64()), 2**64 - 1, str(2**64 - 1)),
        "category": (pa.array(["x", None]).dictionary_encode(), "x", "x"),
        "day": (pa.array([datetime.date(2024, 2, 29), None]), datetime.date(2024, 2, 29), "2024-02-29"),
        "score": (pa.array([0.1, None], pa.float32()), 0.1, 0.1),
        "flag": (pa.array([True, None]), True, 1),
    }
    write_rows(url, "t", pa.table({name: array for name, (array, *_) in values.items()}))
    expected = tuple(cells[1 + url.startswith("sqlite")] for cells in values.values())
    assert execute_sql(url, "SELECT * FROM t") == [expected, (None,) * len(values)]


def test_postgres_reads_one_snapshot_in_key_order(new_postgres_database, read):
    url = new_postgres_database()
    execute_sql(url, "CREATE SCHEMA s", "CREATE TABLE s.t (id int PRIMARY KEY, body text)")
    execute_sql(url, "INSERT INTO s.t SELECT i, repeat('x', 1000) FROM generate_series(20000, 1, -1) i")
    parse_rows = postgres.parse_rows

    def delete_and_parse(*arguments):
        execute_sql(url, "DELETE FROM s.t")
        return parse_rows(*arguments)

    with patch.object(postgres, "parse_rows", delete_and_parse):
        assert read(url, table="s.t")[0]["id"].to_pylist() == list(range(1, 20001))


def test_postgres_checks_privileges_and_keeps_grants(new_postgres_database, read):
    owner_url = new_postgres_database()
    role, url = create_password_role(owner_url)
    execute_sql(owner_url, "CREATE TABLE t AS SELECT 1 AS a", "REVOKE CREATE ON SCHEMA public FROM PUBLIC")
    with pytest.raises(InputError, match=r"permission denied for table t.*GRANT"):
        read(url, table="t")
    with pytest.raises(InputError, match=r"permission denied for schema public.*GRANT"):
        create_connector(url, table="new").check_writable()
    for privilege in ("SELECT", "INSERT", "DELETE"):
        with pytest.raises(InputError, match="permission denied for table t"):
            create_connector(url, table="t").check_writable()
        execute_sql(owner_url, f"GRANT {privilege} ON t TO {role}")
    with psycopg.connect(url) as reader:
        reader.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        write_rows(url, "t", pa.table({"a": [2]}))
        assert reader.execute("SELECT a FROM t").fetchall() == [(1,)]
    assert execute_sql(url, "SELECT a FROM t") == [(2,)]
    for bad_url, hint in (
        (url.replace(PASSWORD, "wrong"), "right password"),
        (f"{url}?port={find_free_port()}", "Start"),
    ):
        with pytest.raises(InputError, match=hint) as error:
            read(bad_url, table="t")
        assert PASSWORD not in str(error.value)
