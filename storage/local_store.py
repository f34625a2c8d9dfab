"""An artifact store in a local directory, whose permissions do not depend on the umask."""

from collections.abc import Callable
from pathlib import Path

from sentmill.storage.artifacts import Store
from sentmill.storage.payloads import Artifact
from sentmill.storage.permissions import create_directory, restrict_path


class LocalStore(Store):
    def __init__(self, directory: Path, group_id: int | None) -> None:
        super().__init__(str(directory))
        self._directory, self._group_id = directory, group_id

    def put(self, path: Path, key: str) -> Artifact:
        return self._write_restricted(super().put, path, key)

    def move_in(self, path: Path, key: str) -> Artifact:
        return self._write_restricted(super().move_in, path, key)

    def _write_restricted(self, write: Callable[[Path, str], Artifact], path: Path, key: str) -> Artifact:
        target = Path(self._locate(key))
        self._directory.parent.mkdir(parents=True, exist_ok=True)
        create_directory(target.parent, self._group_id)
        artifact = write(path, key)
        restrict_path(target, self._group_id)
        return artifact
