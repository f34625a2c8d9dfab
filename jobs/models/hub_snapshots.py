"""Record which snapshot a Hub repository resolved to, so that later commands need no Hub client and no request."""

import hashlib
import json
import os
import time
from contextlib import suppress
from pathlib import Path

from msgspec import ValidationError

from sentmill.jobs.models import hub
from sentmill.storage.files import write_atomically
from sentmill.storage.permissions import create_directory, restrict_path
from sentmill.storage.records import Record, from_json, to_json

# The publishers of the default models. Any other repository may be the user's own, and was perhaps just updated.
_RECORDED_OWNERS = ("sentence-transformers/", "cross-encoder/")
_RECORD_TTL_SECONDS = 3600
# These select the Hub and the location of its cache.
_LOCATION_VARIABLES = ("HF_ENDPOINT", "HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "XDG_CACHE_HOME", "HOME")


class _SnapshotRecord(Record):
    directory: str
    file_names: list[str]
    resolved_at: float


def resolve_latest_snapshot(cache_directory: Path, repository: str) -> Path:
    """Return the latest snapshot of `repository`, or the one recorded within `_RECORD_TTL_SECONDS`."""
    if snapshot := _find_recorded_snapshot(cache_directory, repository):
        return snapshot
    snapshot = hub.download_model(repository)
    if repository.startswith(_RECORDED_OWNERS):
        file_names = [str(path.relative_to(snapshot)) for path in snapshot.rglob("*")]
        record = _SnapshotRecord(str(snapshot.absolute()), file_names, time.time())
        path = _get_record_path(cache_directory, repository)
        with suppress(OSError):  # Without the record, the next command queries the Hub.
            create_directory(path.parent)
            with write_atomically(path) as temporary_path:
                temporary_path.write_text(json.dumps(to_json(record)))
                restrict_path(temporary_path)
    return snapshot


def resolve_pinned_snapshot(cache_directory: Path, repository: str, revision: str) -> Path:
    """Return the snapshot of `repository` at the commit `revision`."""
    snapshot = _find_recorded_snapshot(cache_directory, repository)
    return snapshot if snapshot and snapshot.name == revision else hub.download_pinned(repository, revision)


def _find_recorded_snapshot(cache_directory: Path, repository: str) -> Path | None:
    """Return the recorded snapshot, unless its record has expired or one of its files is missing."""
    with suppress(OSError, ValueError, ValidationError):
        record = from_json(json.loads(_get_record_path(cache_directory, repository).read_bytes()), _SnapshotRecord)
        snapshot = Path(record.directory)
        is_current = 0 <= time.time() - record.resolved_at < _RECORD_TTL_SECONDS
        if is_current and record.file_names and all((snapshot / name).exists() for name in record.file_names):
            return snapshot
    return None


def _get_record_path(cache_directory: Path, repository: str) -> Path:
    key = repr([repository, *map(os.environ.get, _LOCATION_VARIABLES)])
    return cache_directory / "snapshots" / hashlib.sha256(key.encode()).hexdigest()
