"""The ledger, store and local directories of a command or worker, opened once from the settings."""

import os
import re
import socket
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from sentmill.storage.errors import InputError
from sentmill.storage.ledger import Ledger
from sentmill.storage.permissions import (
    DirectoryLayout,
    create_directory,
    get_shared_group,
    restrict_entries,
    restrict_path,
)
from sentmill.storage.settings import Settings

if TYPE_CHECKING:
    from sentmill.storage.artifacts import Store

_STORE_LAYOUT: DirectoryLayout = {"jobs|models": {"[0-9a-f]{10}|added": None}}
_CACHE_LAYOUT: DirectoryLayout = {"models|prepared": {r"[0-9a-f]{40,64}(\.part)?|\.lock": None}}
SHARING_HINT = "To share it with a group, its owner sets its directory to mode 2770 and runs `sentmill doctor`."


def _create_database_file(path: Path) -> None:
    """Create `path` with mode 600, where SQLite would use 644. Its journal takes the same mode."""
    try:
        path.touch(mode=0o600, exist_ok=False)
    except FileExistsError:
        if not os.access(path, os.R_OK, effective_ids=True):
            raise InputError(f"The database {path} is private to another user. {SHARING_HINT}") from None
    except OSError as error:
        raise InputError(
            f"Cannot open the database {path}: {error.strerror}. Correct SENTMILL_HOME or SENTMILL_DATABASE_URL."
        ) from error


class Workspace:
    def __init__(self, settings: Settings | None = None) -> None:
        self.settings = settings or Settings.load()
        home = self.settings.home
        try:
            home.parent.mkdir(parents=True, exist_ok=True)
            create_directory(home)
        except OSError as error:
            raise InputError(
                f"Cannot create {home}: {error.strerror}. Set SENTMILL_HOME to a directory you can write."
            ) from error
        # Model runtimes and lock files choose their own modes, so a group shares only the ledger and the store.
        self._user_suffix = "" if get_shared_group(home) is None else f"-{os.geteuid()}"
        self._restrict_existing_files()

    @cached_property
    def ledger(self) -> Ledger:
        path = self.settings.database_path
        if path is None:
            return Ledger(self.settings)
        _create_database_file(path := path.resolve())
        ledger = Ledger(self.settings)
        restrict_path(path, get_shared_group(path.parent))
        return ledger

    @cached_property
    def store(self) -> "Store":
        # Deferred, so that listing jobs does not import fsspec.
        from sentmill.storage.artifacts import Store
        from sentmill.storage.local_store import LocalStore

        if directory := self.settings.store_directory:
            return LocalStore(directory, self._get_store_group(directory))
        return Store(self.settings.storage_url)

    @property
    def cache(self) -> Path:
        """This host's copies and calibrations of models. Safe to delete between jobs."""
        return create_directory(self.settings.home / f"cache{self._user_suffix}")

    @property
    def run_directory(self) -> Path:
        """The directory of locks, scratch files and logs. Per host: a network file system may lack locks."""
        return self.settings.home / f"run{self._user_suffix}" / socket.gethostname()

    def _get_store_group(self, directory: Path) -> int | None:
        home = self.settings.home
        return get_shared_group(home if directory == home / "store" and not directory.is_symlink() else directory)

    def _restrict_existing_files(self) -> None:
        """Apply the current policy to files that were written under a umask, or before the home was shared."""
        home, store_directory = self.settings.home, self.settings.store_directory
        run_layout = {re.escape(socket.gethostname()): None}
        restrict_entries(home, {"cache": _CACHE_LAYOUT, "run": run_layout, r"redis\.log": None})
        if store_directory == home / "store":
            restrict_entries(home, {"store": _STORE_LAYOUT}, self._get_store_group(store_directory))
        elif store_directory:
            restrict_entries(store_directory, _STORE_LAYOUT, self._get_store_group(store_directory))
