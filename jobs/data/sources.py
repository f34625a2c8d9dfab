"""Fingerprints of a job's input files, to detect changes before staging ends."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from sentmill.jobs.models import references
from sentmill.storage.errors import InputError
from sentmill.storage.payloads import ModelReference, Sources
from sentmill.storage.remote.connector import Snapshot


def describe_sources(tables: Sequence[Path], others: Sequence[Path], model: ModelReference | None) -> Sources:
    """Return the record of `tables`, the `others` that the job reads, and the files of its local models."""
    model_files = [
        path for model_config in references.find_local_models(model).values() for path in model_config.list_files()
    ]
    return Sources(
        # File names need not be valid UTF-8.
        {str(path.absolute()): os.fsencode(path).decode(errors="replace") for path in tables},
        {str(path.absolute()): _compute_fingerprint(path) for path in (*tables, *others, *model_files)},
    )


def record_snapshots(sources: Sources, snapshots: Mapping[str, Snapshot]) -> None:
    """Add `snapshots`, which is keyed by URL, to `sources`, and name each copied table by its URL."""
    for url, snapshot in snapshots.items():
        copies = [name for name in sources.tables if Path(name).is_relative_to(snapshot.path)]
        sources.urls |= {name: url + name.removeprefix(str(snapshot.path)) for name in copies}
        sources.identifiers += snapshot.identifiers
        if copies == list(sources.tables):  # Another input may have other types under the same names.
            sources.column_types = snapshot.column_types
    sources.tables |= sources.urls


def require_unchanged(recorded: Mapping[str, list[int]]) -> None:
    for name in recorded:
        if is_modified(Path(name), recorded):
            raise InputError(f"{name} changed or went away before the job had read it. Submit the job again.")


def is_modified(path: Path, recorded: Mapping[str, list[int]]) -> bool:
    return _compute_fingerprint(path) != recorded[str(path)]


def _compute_fingerprint(path: Path) -> list[int]:
    return [path.stat().st_size, path.stat().st_mtime_ns] if path.exists() else []
