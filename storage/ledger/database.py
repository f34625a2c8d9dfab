"""Connections and transactions, on SQLite or PostgreSQL."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, Engine, create_engine, event, inspect, make_url, text
from sqlalchemy.exc import ArgumentError, DBAPIError, OperationalError
from sqlalchemy.orm import Session

from sentmill.storage.errors import InputError, redact_passwords, summarize_error
from sentmill.storage.ledger.interrupts import defer_interrupts

# The newest migration. An up-to-date database is recognized without importing Alembic.
SCHEMA_REVISION = "0003"
MIGRATIONS = Path(__file__).with_name("migrations")
_MIGRATION_LOCK = 0x53454E54
# Long enough for a server to restart.
_RECONNECT_SECONDS = 30
_IDLE_TRANSACTION_MILLISECONDS = 20_000


class Database:
    def __init__(self, url: str) -> None:
        self._reconnect_timeout = 0
        try:
            self.engine = _create_engine(url)
            self._upgrade()
        except (ArgumentError, DBAPIError, ImportError, ValueError) as error:
            raise InputError(
                f"Cannot open the database {redact_passwords(url)}: {summarize_error(getattr(error, 'orig', error))}. "
                "Start it, or correct SENTMILL_DATABASE_URL."
            ) from error
        self._reconnect_timeout = _RECONNECT_SECONDS

    @contextmanager
    def begin_read(self) -> Iterator[Session]:
        with self._defer_interrupts(), self._connect() as connection, Session(connection) as session:
            yield session

    @contextmanager
    def begin_write(self) -> Iterator[Session]:
        with (
            self._defer_interrupts(),
            self._connect() as connection,
            Session(connection.execution_options(writing=True), expire_on_commit=False) as session,
            session.begin(),
        ):
            yield session

    def _defer_interrupts(self) -> AbstractContextManager[None]:
        return defer_interrupts() if self.engine.name == "sqlite" else nullcontext()

    def _connect(self) -> Connection:
        deadline = time.monotonic() + self._reconnect_timeout
        while True:
            try:
                return self.engine.connect()
            except OperationalError:
                if time.monotonic() >= deadline:
                    raise
                time.sleep(0.25)

    def _upgrade(self) -> None:
        with self.begin_read() as session:
            if _get_revision(session.connection()) == SCHEMA_REVISION:
                return
        from alembic import command
        from alembic.config import Config
        from alembic.util import CommandError

        with self.begin_write() as session:
            if self.engine.name == "postgresql":
                session.execute(text(f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})"))
            config = Config(attributes={"connection": session.connection()})
            config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
            try:
                command.upgrade(config, "head")
            except CommandError as error:
                raise InputError(
                    "The database was written by a newer Sentmill, or by another program. "
                    "Upgrade Sentmill, or point SENTMILL_DATABASE_URL at a database of its own."
                ) from error


def _get_revision(connection: Connection) -> str | None:
    if not inspect(connection).has_table("alembic_version"):
        return None
    return connection.scalar(text("SELECT version_num FROM alembic_version"))


def _create_engine(database_url: str) -> Engine:
    if database_url.startswith("sqlite:///"):
        # SQLite's default rollback journal is kept: WAL fails on network directories, and was unsafe before 3.51.3.
        url = make_url("sqlite://").set(database=database_url.removeprefix("sqlite:///"))
        engine = create_engine(url, connect_args={"timeout": 120, "isolation_level": None}, max_overflow=-1)
        event.listen(engine, "connect", _enforce_foreign_keys)
        event.listen(engine, "begin", _begin_sqlite)
        return engine
    url = make_url(database_url)
    if url.get_backend_name() not in ("postgres", "postgresql"):
        raise ValueError("the URL must begin with sqlite:/// or postgresql://")
    url = url.set(drivername="postgresql+psycopg", query={"connect_timeout": "10", **url.query})
    engine = create_engine(url, pool_pre_ping=True)
    event.listen(engine, "connect", _limit_idle_transactions)
    return engine


def _limit_idle_transactions(connection: Any, _: Any) -> None:
    """Have the server end the transaction of a frozen client, whose row locks would otherwise stall the others.

    Passing this as libpq's `options` would replace those of the URL, PGOPTIONS or a service file. A value there wins.
    """
    connection.execute(
        f"SELECT set_config(name, '{_IDLE_TRANSACTION_MILLISECONDS}', false) FROM pg_settings "
        "WHERE name = 'idle_in_transaction_session_timeout' AND source <> 'client'"
    )
    connection.commit()


def _enforce_foreign_keys(connection: Any, _: Any) -> None:
    connection.execute("PRAGMA foreign_keys = ON")


def _begin_sqlite(connection: Connection) -> None:
    # Upgrading a read lock fails immediately if another process writes, so writers lock at BEGIN.
    connection.exec_driver_sql("BEGIN IMMEDIATE" if connection.get_execution_options().get("writing") else "BEGIN")
