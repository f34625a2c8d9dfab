"""Settings, from the environment first and the config file second."""

import os
import re
import tomllib
from dataclasses import dataclass, fields
from pathlib import Path
from urllib.parse import quote, unquote_plus

import platformdirs

from sentmill.storage.errors import InputError, summarize_error

_TLS_PATH_PARAMETER = re.compile(r"([?&]ssl_(?:ca_certs|ca_path|certfile|keyfile)=)([^&]+)")
_LOCAL_STORE_URL = re.compile(r"(?:(?:file|local)://)?((?!.*://).*)")


@dataclass(frozen=True)
class Settings:
    home: Path
    database_url: str
    storage_url: str
    broker_url: str | None
    lease_seconds: float
    flower_auth: str | None
    hang_seconds: float = 300

    @classmethod
    def load(cls) -> "Settings":
        names = [field.name for field in fields(cls)]
        values = _read_config_file(names)
        values |= {name: os.environ[key] for name in names if (key := f"SENTMILL_{name.upper()}") in os.environ}
        for name in ("database_url", "broker_url", "storage_url"):
            _require_escaped_password(name, values.get(name, ""))
        home = Path(values.get("home") or platformdirs.user_data_dir("sentmill")).expanduser().absolute()
        store = values.get("storage_url") or str(home / "store")
        return cls(
            home=home,
            database_url=_make_sqlite_url_absolute(values.get("database_url") or f"sqlite:///{home / 'ledger.db'}"),
            storage_url=store if "://" in store else str(Path(store).expanduser().absolute()),
            broker_url=_make_tls_paths_absolute(values.get("broker_url", "")) or None,
            lease_seconds=_parse_seconds("lease_seconds", values.get("lease_seconds") or "30"),
            flower_auth=values.get("flower_auth") or None,
            hang_seconds=_parse_seconds("hang_seconds", values.get("hang_seconds") or str(cls.hang_seconds)),
        )

    @property
    def database_path(self) -> Path | None:
        """The SQLite file, or None for a database server."""
        path = self.database_url.removeprefix("sqlite:///")
        return None if path == self.database_url else Path(path)

    @property
    def store_directory(self) -> Path | None:
        """The store's local directory, or None for a remote store."""
        match = _LOCAL_STORE_URL.fullmatch(self.storage_url)
        return Path(match[1]).expanduser().absolute() if match else None

    def build_environment(self) -> dict[str, str]:
        """Return an environment that passes these settings to a subprocess in any working directory."""
        variables = {f"SENTMILL_{field.name.upper()}": str(getattr(self, field.name) or "") for field in fields(self)}
        return {**os.environ, **variables, "SENTMILL_CONFIG": os.devnull, "PYTHONSAFEPATH": "1"}


def _read_config_file(setting_names: list[str]) -> dict[str, str]:
    configured_path = os.environ.get("SENTMILL_CONFIG")
    path = (
        Path(configured_path).expanduser()
        if configured_path
        else platformdirs.user_config_path("sentmill") / "config.toml"
    )
    if not configured_path and not path.exists():
        return {}
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot read the config file {path}: {summarize_error(error)}. Correct or remove it."
        ) from error
    if unknown := sorted(values.keys() - setting_names):
        raise InputError(f"{path} has the unknown setting {unknown[0]!r}. The settings are {', '.join(setting_names)}.")
    return {name: str(value) for name, value in values.items()}


def _require_escaped_password(name: str, url: str) -> None:
    """Raise `InputError` for an unescaped password, which a URL parser could leak as a host or port."""
    credentials = url.partition("://")[2].rpartition("@")[0]
    if credentials and url.startswith("s3:"):
        raise InputError(
            f"SENTMILL_{name.upper()} cannot hold a login. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY instead."
        )
    if not url.startswith(("sqlite:", "file:")) and set(credentials.partition(":")[2]) & set("/@?#[] "):
        raise InputError(
            f"The password in SENTMILL_{name.upper()} holds a character such as / or @. Write them as %2F and %40."
        )


def _make_sqlite_url_absolute(database_url: str) -> str:
    """Make a relative SQLite path absolute, because workers change their working directory."""
    path = database_url.removeprefix("sqlite:///")
    return database_url if path == database_url else f"sqlite:///{Path(path).expanduser().absolute()}"


def _make_tls_paths_absolute(broker_url: str) -> str:
    """Make certificate paths absolute, because workers and Flower change their working directory."""
    return _TLS_PATH_PARAMETER.sub(
        lambda match: match[1] + quote(str(Path(unquote_plus(match[2])).expanduser().absolute())), broker_url
    )


def _parse_seconds(name: str, value: str) -> float:
    if not value.replace(".", "", 1).isdecimal() or float(value) < 1:
        raise InputError(f"SENTMILL_{name.upper()} is {value!r}. Set it to a number of seconds, 1 or more.")
    return float(value)
