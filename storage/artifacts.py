"""The artifact store: a directory, an S3 bucket or any fsspec file system that every worker can reach."""

import shutil
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import fsspec
from fsspec.implementations.local import LocalFileSystem

from sentmill.storage.errors import DamagedFileError, InputError, redact_passwords, summarize_error
from sentmill.storage.files import HASH_CONSTRUCTORS, SHA256, XXH3, compute_checksum, write_atomically
from sentmill.storage.payloads import Artifact

_BLOCK_BYTES = 1 << 20


class Store:
    def __init__(self, url: str) -> None:
        try:
            # Other hosts write too, so a cached listing would be stale.
            self._file_system, self._root = fsspec.url_to_fs(url, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            hint = "Install Sentmill with its [s3] extra" if url.startswith("s3:") else "Check SENTMILL_STORAGE_URL"
            raise InputError(
                f"Cannot open the store {redact_passwords(url)}: {summarize_error(error)}. {hint}."
            ) from error
        self._is_local = isinstance(self._file_system, LocalFileSystem)

    def put(self, path: Path, key: str) -> Artifact:
        """Copy `path` to `key`. The copy is durable on return, so the ledger can record the artifact."""
        target = self._locate(key)
        if not self._is_local:
            self._file_system.put_file(str(path), target)
            return Artifact(key, compute_checksum(path))
        Path(target).parent.mkdir(parents=True, exist_ok=True)
        with (
            path.open("rb") as source,
            write_atomically(Path(target)) as temporary_path,
            temporary_path.open("wb") as copy,
        ):
            return Artifact(key, _hash_stream(source, SHA256, copy))

    def move_in(self, path: Path, key: str) -> Artifact:
        """Like `put`, but remove the scratch file `path`, and record an XXH3 digest. A local store renames the file."""
        artifact = Artifact(key, xxh3_128=compute_checksum(path, XXH3))
        target = self._locate(key)
        if self._is_local:
            Path(target).parent.mkdir(parents=True, exist_ok=True)
            with write_atomically(Path(target)) as temporary_path:
                shutil.move(path, temporary_path, shutil.copyfile)
        else:
            self._file_system.put_file(str(path), target)
            path.unlink()
        return artifact

    def get(self, artifact: Artifact, scratch: Path) -> Path:
        """Return a verified local path of `artifact`: the stored file, or a copy in `scratch`."""
        if self._is_local:
            self.verify(artifact)
            return Path(self._locate(artifact.key))
        path = scratch / _get_digest(artifact)[1]
        self.copy_to_path(artifact, path)
        return path

    def copy_to_path(self, artifact: Artifact, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(target) as temporary_path, temporary_path.open("wb") as copy:
            self.verify(artifact, copy)

    def verify(self, artifact: Artifact, copy: BinaryIO | None = None) -> None:
        algorithm, expected = _get_digest(artifact)
        try:
            with self._file_system.open(self._locate(artifact.key), "rb") as source:
                actual = _hash_stream(source, algorithm, copy)
        except FileNotFoundError:
            raise DamagedFileError(f"{artifact.key} is missing from the store") from None
        if actual != expected:
            raise DamagedFileError(f"{artifact.key} in the store no longer matches its checksum")

    def is_intact(self, artifact: Artifact) -> bool:
        with suppress(DamagedFileError):
            self.verify(artifact)
            return True
        return False

    def list_keys(self, prefix: str) -> list[str]:
        """Return the keys directly under `prefix`."""
        with suppress(FileNotFoundError):
            return [f"{prefix}/{Path(path).name}" for path in self._file_system.ls(self._locate(prefix), detail=False)]
        return []

    def remove(self, key: str) -> None:
        """Remove the file `key`, or every file under the prefix `key`."""
        with suppress(FileNotFoundError):
            self._file_system.rm(self._locate(key), recursive=True)

    def _locate(self, key: str) -> str:
        if {"", ".."} & set(key.split("/")):
            raise ValueError(f"{key!r} points outside the store")
        return f"{self._root.rstrip('/')}/{key}"


def _get_digest(artifact: Artifact) -> tuple[str, str]:
    """Return the algorithm and the digest that `artifact` records."""
    return (XXH3, artifact.xxh3_128) if artifact.xxh3_128 else (SHA256, artifact.sha256)


def _hash_stream(source: BinaryIO, algorithm: str, copy: BinaryIO | None) -> str:
    """Return the digest of `source`, and write its bytes to `copy` if given."""
    digest = HASH_CONSTRUCTORS[algorithm]()
    while block := source.read(_BLOCK_BYTES):
        digest.update(block)
        if copy:
            copy.write(block)
    return str(digest.hexdigest())
