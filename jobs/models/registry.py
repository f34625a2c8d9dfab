"""Add, export and remove registered models."""

import secrets
import shutil
from pathlib import Path

from sentmill.jobs.models.config import ModelConfig, read_model_config
from sentmill.jobs.models.cross_encoder_export import convert_to_single_logit
from sentmill.jobs.models.naming import format_model_name, get_awaited_models, get_models_by_role, validate_model_name
from sentmill.jobs.models.references import (
    build_registered_reference,
    compute_model_digest,
    fetch_model_directory,
    find_registered_model,
    get_engine_cache_directory,
    get_model_cache_directory,
    resolve_existing_model,
    store_model_files,
)
from sentmill.jobs.models.row_hashes import attach_row_hashes, load_row_hashes
from sentmill.jobs.models.supported_settings import UnsupportedModelError
from sentmill.storage.errors import InputError
from sentmill.storage.ledger.schema import SUCCEEDED, JobState, ModelRecord
from sentmill.storage.payloads import ModelFiles
from sentmill.storage.records import Json
from sentmill.storage.workspace import Workspace


def add_model(workspace: Workspace, reference: str, name: str) -> ModelRecord:
    validate_model_name(name)
    model, model_config = resolve_existing_model(workspace, reference)
    base = format_model_name(model)
    card = describe_model(model_config) | {"base": base, "parents": [base, *model.parents]}
    files = attach_row_hashes(workspace, store_model(workspace, model_config), load_row_hashes(workspace, [model]))
    return workspace.ledger.models.add(name, files, card)


def store_model(workspace: Workspace, model_config: ModelConfig, job_id: str = "added") -> ModelFiles:
    """Store the model's files and return their record. The prefix is random, so user input never becomes a path."""
    prefix = f"models/{job_id}/{secrets.token_hex(8)}"
    return ModelFiles(prefix, store_model_files(workspace, model_config, prefix))


def remove_unregistered_files(workspace: Workspace, job_id: str) -> None:
    """Remove the model files that attempts of `job_id` stored but did not register.

    The caller must ensure that no attempt can still commit.
    """
    if stored := workspace.store.list_keys(f"models/{job_id}"):
        for prefix in {*stored} - {model.files.prefix for model in workspace.ledger.models.list_versions()}:
            workspace.store.remove(prefix)


def describe_model(model_config: ModelConfig) -> Json:
    metadata = (
        {"labels": model_config.labels} if model_config.is_classifier else {"pooling": list(model_config.pooling)}
    )
    return {
        "kind": model_config.description,
        "architecture": model_config.network.config.get("model_type", "static"),
        **metadata,
        **{name: model_config.metadata[name] for name in ("thresholds", "scale") if name in model_config.metadata},
        "bytes": sum(path.stat().st_size for path in model_config.list_files()),
    }


def export_model(workspace: Workspace, reference: str, target: Path) -> None:
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{target} already exists. Name a new or an empty directory.")
    try:
        _, model_config = resolve_existing_model(workspace, reference)
    except UnsupportedModelError:
        # A model that an earlier release registered can still be exported, and run with its own library.
        if not (registered := find_registered_model(workspace, reference)):
            raise
        model_config = read_model_config(
            fetch_model_directory(workspace, build_registered_reference(registered)), reference, check_settings=False
        )
    target = target.resolve()
    temporary_directory = target.with_name(f".sentmill-{secrets.token_hex(4)}.part")
    try:
        model_config.copy_to(temporary_directory)
        if convert_to_single_logit(model_config, temporary_directory):
            _record_conversion(workspace, model_config.directory, temporary_directory)
        temporary_directory.replace(target)
    finally:
        shutil.rmtree(temporary_directory, ignore_errors=True)


def _record_conversion(workspace: Workspace, original: Path, converted: Path) -> None:
    """Let `converted` find the row hashes of `original`, which are matched by content."""
    digest, converted_digest = (
        resolve_existing_model(workspace, str(path))[0].digest for path in (original, converted)
    )
    for record in workspace.ledger.models.list_versions():
        if compute_model_digest(record.files.artifacts) == digest:
            workspace.ledger.models.record_export(record, converted_digest)


def get_registered_model(workspace: Workspace, reference: str) -> ModelRecord:
    if model := find_registered_model(workspace, reference):
        return model
    raise InputError(f"There is no registered model {reference!r}. `sentmill models list` shows the names.")


def get_exact_version(workspace: Workspace, reference: str, action: str) -> ModelRecord:
    """Return the version that `reference` names. A bare name must have only one. `action` is for the error message."""
    model = get_registered_model(workspace, reference)
    if reference.rstrip(":") == model.name and len(workspace.ledger.models.list_versions(model.name)) > 1:
        raise InputError(f"{model.name} has several versions. Name the one to {action}, such as {model.label}.")
    return model


def remove_model(workspace: Workspace, reference: str) -> ModelRecord:
    model = get_exact_version(workspace, reference, "remove")
    for job in workspace.ledger.jobs.list_newest(states=[state for state in JobState if state not in SUCCEEDED]):
        is_named = model.label in map(format_model_name, get_models_by_role(job.model).values())
        if (
            is_named or model.card.get("job") in get_awaited_models(job.model)
        ) and not workspace.ledger.steps.are_all_done(job.id):
            raise InputError(
                f"Job {job.id} ({job.state}) needs {model.label}. Let it finish, or run `sentmill jobs rm {job.id}`."
            )
    workspace.ledger.models.remove(model)
    workspace.store.remove(model.files.prefix)
    for directory in (get_model_cache_directory(workspace), get_engine_cache_directory(workspace)):
        shutil.rmtree(directory / compute_model_digest(model.files.artifacts), ignore_errors=True)
    return model
