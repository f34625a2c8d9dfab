"""Atomic writes and checksums of local files."""

import hashlib
import io
import os
import secrets
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash

# SHA-256 identifies models and data sets. XXH3 only detects damage or change, and is many times faster.
SHA256, XXH3 = "sha256", "xxh3_128"
HASH_CONSTRUCTORS: dict[str, Any] = {SHA256: hashlib.sha256, XXH3: xxhash.xxh3_128}
_SYNC_INTERVAL_BYTES = 32 << 20


def compute_checksum(path: Path, algorithm: str = SHA256) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, HASH_CONSTRUCTORS[algorithm]).hexdigest()


def matches_checksum(path: Path, expected: str) -> bool:
    """Return whether `path` is a file with the checksum `expected`: `ALGORITHM:DIGEST`, or a bare SHA-256 digest."""
    algorithm, _, digest = expected.rpartition(":")
    return path.is_file() and compute_checksum(path, algorithm or SHA256) == digest


class ChecksumWriter(io.BufferedWriter):
    """A new file that is hashed, and flushed to the disk by a background thread, while it is written."""

    def __init__(self, path: Path) -> None:
        super().__init__(io.FileIO(path, "wb"))
        self._hash = xxhash.xxh3_128()
        self._unsynced_bytes = 0
        self._executor = ThreadPoolExecutor(1)
        self._sync: Future[None] | None = None

    def write(self, data: Any) -> int:
        self._hash.update(data)
        size = super().write(data)
        self._unsynced_bytes += size
        if self._unsynced_bytes >= _SYNC_INTERVAL_BYTES and (self._sync is None or self._sync.done()):
            self._wait_for_sync()
            self._sync, self._unsynced_bytes = self._executor.submit(os.fsync, self.fileno()), 0
        return size

    def close(self) -> None:
        try:
            self._executor.shutdown()
            self._wait_for_sync()
        finally:
            super().close()

    def get_checksum(self) -> str:
        """Return the checksum of the bytes written, in the form that `matches_checksum` takes."""
        return f"{XXH3}:{self._hash.hexdigest()}"

    def _wait_for_sync(self) -> None:
        """Raise the error of the last background sync: the kernel reports a write error only once."""
        pending, self._sync = self._sync, None
        if pending:
            pending.result()


def sync_path(path: Path) -> None:
    """Flush the file or directory `path` to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def write_atomically(path: Path, label: str = "sentmill") -> Iterator[Path]:
    """Yield a hidden sibling of `path`, which atomically replaces `path` unless the block raises."""
    temporary_path = path.with_name(f".{label}-{secrets.token_hex(4)}.part")
    try:
        yield temporary_path
        sync_path(temporary_path)
        temporary_path.replace(path)
        sync_path(path.parent)
    finally:
        temporary_path.unlink(missing_ok=True)
