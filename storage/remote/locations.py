"""Parse the URL of an input or output. Its passwords are kept apart, in this process's memory only."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, TypeGuard

from sqlalchemy import make_url
from sqlalchemy.exc import ArgumentError

from sentmill.storage.errors import InputError

if TYPE_CHECKING:
    from sentmill.storage.remote.connector import Connector

STANDARD_STREAM = "-"
SQLITE_PREFIX = "sqlite:///"

_SCHEME = re.compile(r"([a-zA-Z][a-zA-Z0-9]+)(?:\+\w+)?://")
_SECRET_PARAMETERS = ("password", "sslpassword", "oauth_client_secret", "scram_client_key", "scram_server_key")
_CONNECTORS = {
    STANDARD_STREAM: "streams:StreamConnector",
    "s3": "objects:ObjectConnector",
    "sqlite": "sqlite:SqliteConnector",
    "postgresql": "postgres:PostgresConnector",
}

# `Location.url` to the libpq parameters that were removed from it. Never written to a file or to the environment.
secrets_by_url: dict[str, dict[str, str]] = {}


@dataclass(frozen=True)
class Location:
    # Without passwords, so it can be stored and printed.
    url: str
    table: str | None = None
    query: str | None = None
    # The file extension that stands for the format of a standard stream, such as "jsonl.gz".
    format: str | None = None

    @property
    def scheme(self) -> str:
        return self.url.partition("://")[0]

    @property
    def is_database(self) -> bool:
        return self.scheme in ("sqlite", "postgresql")

    @property
    def is_stream(self) -> bool:
        return self.url == STANDARD_STREAM

    @property
    def label(self) -> str:
        """The name in messages and reports. It omits `query`, which may hold secrets."""
        return f"{self.url}#{self.table}" if self.table else self.url

    @property
    def file_name(self) -> str:
        """A name whose extension gives the format of the data."""
        if self.is_database:
            return "table.parquet"
        return f"stream.{self.format or 'csv'}" if self.is_stream else self.url.rpartition("/")[2]

    @property
    def placeholder_path(self) -> Path:
        """A path that has the data's format, and that no file can have."""
        return Path(os.devnull, self.file_name)

    def create_connector(self) -> "Connector":
        return resolve_name(f"sentmill.storage.remote.{_CONNECTORS[self.scheme]}")(self)


def get_output_path(output: Path | Location | None) -> Path | None:
    return output.placeholder_path if isinstance(output, Location) else output


def is_remote(name: object) -> TypeGuard[str]:
    """Return whether `name` is a URL or `-`. A path object is always a local path."""
    return isinstance(name, str) and (name == STANDARD_STREAM or bool(_SCHEME.match(name)))


def parse_url(text: str) -> Location:
    """Return the location of `text`, and move its passwords to `secrets_by_url`. No error repeats `text`."""
    if not (match := _SCHEME.match(text)):
        return Location(STANDARD_STREAM)
    scheme, remainder = match[1].lower(), text[match.end() :]
    if scheme == "s3":
        if not re.fullmatch(r"[\w.-]+", remainder.partition("/")[0]):
            raise InputError(
                "An S3 URL has the form s3://BUCKET/KEY. Put credentials in AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY, and the server's address in AWS_ENDPOINT_URL."
            )
        return Location(f"s3://{remainder}")
    if scheme == "sqlite":
        if not remainder.startswith("/") or remainder in ("/", "/:memory:"):
            raise InputError("A SQLite URL names a file: sqlite:///relative.db or sqlite:////absolute/path.db.")
        return Location(f"{SQLITE_PREFIX}{Path(remainder[1:]).expanduser().resolve()}")
    if scheme in ("postgres", "postgresql"):
        return _parse_postgres_url(remainder)
    raise InputError(f"{scheme}:// URLs are not supported. Use a path, postgresql://, sqlite:///, s3:// or -.")


def _parse_postgres_url(remainder: str) -> Location:
    try:
        # The parser would take a part of such a password for the host, which is printed.
        if set(remainder.rpartition("@")[0].partition(":")[2]) & set("@?"):
            raise ValueError
        url = make_url(f"postgresql://{remainder}")
    except (ArgumentError, ValueError):
        raise InputError(
            "A PostgreSQL URL has the form postgresql://USER:PASSWORD@HOST:PORT/DATABASE. "
            "In a password, write @ as %40 and ? as %3F."
        ) from None
    secrets = {name: values[-1] for name, values in url.normalized_query.items() if name.lower() in _SECRET_PARAMETERS}
    public_url = url._replace(password=None).difference_update_query(secrets).render_as_string()
    if secrets := ({"password": url.password} if url.password else {}) | secrets:
        secrets_by_url[public_url] = secrets
    return Location(public_url)
