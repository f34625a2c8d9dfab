"""Resolve a model reference to a pinned version, and a pinned version to a local directory."""

import hashlib
import json
import os
import re
import shutil
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from filelock import FileLock

from sentmill.jobs.models import hub_snapshots
from sentmill.jobs.models.config import ModelConfig, read_model_config
from sentmill.jobs.models.naming import get_models_by_role
from sentmill.storage.errors import InputError
from sentmill.storage.files import compute_checksum
from sentmill.storage.ledger.jobs import UnknownJobError
from sentmill.storage.ledger.schema import UNFINISHED, Job, JobState, ModelRecord
from sentmill.storage.payloads import (
    Artifact,
    AwaitedModel,
    DirectoryModel,
    ExistingModel,
    HubModel,
    ModelReference,
    RegisteredModel,
    StagedModel,
    Upstream,
)
from sentmill.storage.permissions import create_directory, restrict_path
from sentmill.storage.workspace import Workspace

_UNUSED_COPY_SECONDS = 14 * 24 * 3600
# The coarsest timestamp resolution among common file systems.
_TIMESTAMP_RESOLUTION_SECONDS = 2
_COPY_NAME = re.compile(r"[0-9a-f]{64}(\.part)?")


class StillStagingError(InputError):
    """The upstream job is still staging, so its model's signature is not yet known."""

    def __init__(self, upstream_job: Job) -> None:
        super().__init__(
            f"Job {upstream_job.id}, which will make {upstream_job.model_name}, is still reading its input."
        )
        self.upstream_job_id = upstream_job.id


def resolve_model(workspace: Workspace, reference: str) -> tuple[ModelReference, ModelConfig]:
    """Return the record and config of `reference` for a job.

    A name that an unfinished job will produce resolves to that job's model, described by its signature.
    So does an alias that does not exist yet, if an unfinished job may create it.
    """
    name, _, alias = reference.partition("@")
    if alias and (gate_job := _find_gate_job(workspace, name, alias)):
        model_config = load_model_config(workspace, gate_job.model)
        upstream = Upstream(gate_job.id, model_config.build_signature())
        return AwaitedModel(name=name, alias=alias, upstream=upstream), ModelConfig.from_signature(upstream.signature)
    upstream_job = _find_upstream_job(workspace, reference)
    if upstream_job and upstream_job.state == JobState.STAGING:
        raise StillStagingError(upstream_job)
    if upstream_job is None or not (signature := upstream_job.plan.signature):
        return resolve_existing_model(workspace, reference)
    return AwaitedModel(name=reference, upstream=Upstream(upstream_job.id, signature)), ModelConfig.from_signature(
        signature
    )


def resolve_existing_model(workspace: Workspace, reference: str) -> tuple[ExistingModel, ModelConfig]:
    """Return an existing model and its config. Precedence: registered name, directory, Hugging Face id."""
    if upstream_job := _find_upstream_job(workspace, reference):
        # Otherwise the name would silently resolve to the previous version.
        raise InputError(
            f"Job {upstream_job.id} has yet to make {reference}. "
            f"Wait for it with `sentmill jobs watch {upstream_job.id}`, "
            f"cancel it, or name an earlier version as {reference}:VERSION."
        )
    if registered := find_registered_model(workspace, reference):
        model = build_registered_reference(registered, reference.partition("@")[2] or None)
        return model, read_model_config(fetch_model_directory(workspace, model), registered.label)
    directory = Path(reference).expanduser()
    if directory.is_dir():
        model_config = read_model_config(directory.resolve(), reference)
        digest = _compute_digest({name: _hash_file(path) for name, path in get_files_by_name(model_config).items()})
        return DirectoryModel(name=str(model_config.directory), version=digest[:12], digest=digest), model_config
    if directory.is_file():
        raise InputError(f"{reference} is a file. Name the model's directory, which holds config.json.")
    if reference.startswith((".", "/", "~")):
        raise InputError(f"There is no model directory {reference}. Check the path.")
    snapshot = hub_snapshots.resolve_latest_snapshot(workspace.cache, reference)
    return HubModel(name=reference, version=snapshot.name, digest=snapshot.name), read_model_config(snapshot, reference)


def build_registered_reference(record: ModelRecord, alias: str | None = None) -> RegisteredModel:
    files, parents = record.files.artifacts, record.card.get("parents", [])
    digest = compute_model_digest(files)
    return RegisteredModel(
        name=record.name, alias=alias, version=record.version, digest=digest, files=files, parents=parents
    )


def find_local_models(model: ModelReference | None) -> dict[str, ModelConfig]:
    """Return the configs, by role, of the models in the submitter's directories, which must be staged."""
    local = {
        role: record.name for role, record in get_models_by_role(model).items() if isinstance(record, DirectoryModel)
    }
    return {role: read_model_config(Path(directory), directory) for role, directory in local.items()}


def load_model_config(workspace: Workspace, model: ModelReference | None) -> ModelConfig:
    """Return the config of `model`. Call this only on the submitter's host."""
    assert model
    if isinstance(model, AwaitedModel):
        return ModelConfig.from_signature(model.upstream.signature)
    directory = Path(model.name) if isinstance(model, DirectoryModel) else fetch_model_directory(workspace, model)
    return read_model_config(directory, model.name)


def find_registered_model(workspace: Workspace, reference: str) -> ModelRecord | None:
    """Return the version that NAME, NAME:VERSION or NAME@ALIAS means. Return None if NAME is not registered."""
    if "@" in reference:
        return _find_aliased_model(workspace, reference)
    name, _, version = reference.partition(":")
    if not name or not version:
        return workspace.ledger.models.find_default_version(name)
    versions = workspace.ledger.models.list_versions(name)
    if model := next((model for model in versions if str(model.version) == version), None):
        return model
    if job := _find_upstream_job(workspace, name):
        raise InputError(f"There is no version {reference} yet. For the one that job {job.id} will make, say {name}.")
    if versions:
        raise InputError(
            f"There is no version {reference}. Choose from {', '.join(record.label for record in versions)}."
        )
    return None


def store_model_files(workspace: Workspace, model_config: ModelConfig, prefix: str) -> dict[str, Artifact]:
    return {
        name: workspace.store.put(path, f"{prefix}/{name}") for name, path in get_files_by_name(model_config).items()
    }


def fetch_model_directory(workspace: Workspace, model: ExistingModel, staged: StagedModel | None = None) -> Path:
    """Return the local directory of `model`. A `DirectoryModel` is fetched from its `staged` copy."""
    if isinstance(model, HubModel):
        return hub_snapshots.resolve_pinned_snapshot(workspace.cache, model.name, model.version)
    directory = get_model_cache_directory(workspace) / model.digest
    if not directory.exists():
        with FileLock(directory.parent / ".lock"):
            if not directory.exists():
                _remove_unused_copies(directory.parent)
                temporary_directory = create_directory(directory.with_suffix(".part"))
                stored = model if isinstance(model, RegisteredModel) else staged
                assert stored
                for name, artifact in stored.files.items():
                    workspace.store.copy_to_path(artifact, temporary_directory / name)
                temporary_directory.rename(directory)
    os.utime(directory)
    return directory


def move_into_cache(workspace: Workspace, directory: Path, files: Mapping[str, Artifact]) -> None:
    """Move a model that was just stored into this host's cache, so that its first use need not fetch it back."""
    restrict_path(directory)
    with suppress(OSError):  # It is there already, or the cache is on another disk.
        directory.rename(get_model_cache_directory(workspace) / compute_model_digest(files))


def get_model_cache_directory(workspace: Workspace) -> Path:
    return create_directory(workspace.cache / "models")


def get_engine_cache_directory(workspace: Workspace) -> Path:
    """Return the directory in which engines cache per-model artifacts."""
    return create_directory(workspace.cache / "prepared")


def get_files_by_name(model_config: ModelConfig) -> dict[str, Path]:
    return {path.relative_to(model_config.directory).as_posix(): path for path in model_config.list_files()}


def compute_model_digest(files: Mapping[str, Artifact]) -> str:
    return _compute_digest({name: artifact.sha256 for name, artifact in files.items()})


def _find_aliased_model(workspace: Workspace, reference: str) -> ModelRecord | None:
    name, _, alias = reference.partition("@")
    if model := workspace.ledger.aliases.find_model(name, alias):
        return model
    if Path(reference).is_dir():
        return None
    if ":" in name:
        raise InputError(f"{reference} has both a version and an alias. Pass NAME:VERSION or NAME@ALIAS.")
    if workspace.ledger.models.find_default_version(name) or (name and _find_upstream_job(workspace, name)):
        aliases = ", ".join(record.alias for record in workspace.ledger.aliases.list_aliases(name)) or "none"
        raise InputError(
            f"There is no {reference}. The aliases of {name}: {aliases}. "
            f"Create one with `sentmill models promote {name}:VERSION --alias ALIAS`."
        )
    if "/" not in name:
        raise InputError(f"There is no registered model {name!r}. `sentmill models list` shows the names.")
    return None


def _find_gate_job(workspace: Workspace, name: str, alias: str) -> Job | None:
    """Return the newest unfinished job that may create `name`@`alias`, unless that alias exists."""
    # Listed first: a job that ends in between has committed its promotion.
    candidates = workspace.ledger.jobs.list_newest(states=UNFINISHED)
    if workspace.ledger.aliases.find_model(name, alias):
        return None
    return next(
        (job for job in candidates if job.promoted_alias == alias and job.model and job.model.name == name), None
    )


def _find_upstream_job(workspace: Workspace, name: str) -> Job | None:
    """Return the unfinished job that `name` means: the last one submitted, unless a version is newer."""
    jobs = workspace.ledger.jobs
    candidates = jobs.list_newest(states=UNFINISHED)
    job = next((job for job in candidates if job.model_name == name and not job.plan.registered_model), None)
    if job is None or (model := workspace.ledger.models.find_default_version(name)) is None:
        return job
    submitted_at = model.submitted_at
    with suppress(UnknownJobError):  # Cards from earlier releases have no `submitted_at`.
        submitted_at = jobs.get(model.card.get("job", "")).created_at
    return job if job.created_at >= submitted_at else None


def _hash_file(path: Path) -> str:
    """Return the checksum of `path`, memoized once any further write is certain to change its timestamps."""
    status = path.stat()
    if time.time() - status.st_ctime < _TIMESTAMP_RESOLUTION_SECONDS:
        return compute_checksum(path)
    return _hash_file_version(path, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


@lru_cache(256)
def _hash_file_version(path: Path, _version: tuple[int, ...]) -> str:
    return compute_checksum(path)


def _compute_digest(checksums: Mapping[str, str]) -> str:
    return hashlib.sha256(json.dumps(checksums, sort_keys=True).encode()).hexdigest()


def _remove_unused_copies(directory: Path) -> None:
    """Remove expired copies that are named by a digest.

    If the home is `~`, `directory` may also hold the user's own models.
    """
    for copy in directory.iterdir():
        if _COPY_NAME.fullmatch(copy.name) and time.time() - copy.stat().st_mtime > _UNUSED_COPY_SECONDS:
            shutil.rmtree(copy)
