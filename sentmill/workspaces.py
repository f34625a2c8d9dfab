"""Share one `Workspace` among calls, so that they reuse its connections and compiled SQL statements."""

import os
import threading

from sentmill.storage.settings import Settings
from sentmill.storage.workspace import Workspace


class _WorkspaceCache:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._workspace: Workspace | None = None
        self._inode: int | None = None

    def get_workspace(self, settings: Settings | None = None) -> Workspace:
        """Return the workspace for `settings`, by default the current ones, with its ledger open."""
        settings = settings or Settings.load()
        with self._lock:  # Also serializes migrations, because Alembic is not thread-safe.
            cached = self._workspace
            if cached and cached.settings == settings and self._inode == _get_inode(settings):
                return cached
            workspace = Workspace(settings)
            _ = workspace.ledger
            self._workspace, self._inode = workspace, _get_inode(settings)
            if cached:
                cached.ledger.database.engine.dispose()
            return workspace

    def reset_after_fork(self) -> None:
        """Discard the inherited workspace, whose connections belong to the parent process."""
        self._lock = threading.Lock()
        if self._workspace:
            self._workspace.ledger.database.engine.dispose(close=False)
        self._workspace = None


def _get_inode(settings: Settings) -> int | None:
    """Return the inode of the SQLite file, or else of the home directory, to detect its deletion."""
    path = settings.database_path or settings.home
    return path.stat().st_ino if path.exists() else None


_cache = _WorkspaceCache()
get_workspace = _cache.get_workspace
os.register_at_fork(after_in_child=_cache.reset_after_fork)
