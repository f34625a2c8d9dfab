"""The functions behind `sentmill models`. A model is described by the dict that the command's `--json` prints."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sentmill.formatting import format_timestamp
from sentmill.jobs.models import references, registry
from sentmill.jobs.models.naming import format_model_name, validate_alias
from sentmill.options import StrPath
from sentmill.paths import convert_model_reference, convert_path
from sentmill.storage.errors import InputError
from sentmill.storage.ledger.schema import Alias, ModelRecord, Promotion
from sentmill.workspaces import get_workspace

DEFAULT_ALIAS = "prod"
# In order of preference. A model with neither shows its first metric.
_HEADLINE_METRICS = ("pearson", "accuracy")


def add_model(model: StrPath, *, name: str) -> dict[str, Any]:
    """Copy a directory or a Hugging Face model into the store as `name`. An existing name gets a new version."""
    return _describe_record(registry.add_model(get_workspace(), convert_model_reference(model), name), [])


def list_models() -> list[dict[str, Any]]:
    """Describe every version of every registered model, newest first."""
    ledger = get_workspace().ledger
    aliases = ledger.aliases.list_aliases()
    return [_describe_record(record, aliases) for record in ledger.models.list_versions()]


def get_model(model: StrPath) -> dict[str, Any]:
    """Describe a registered model, a directory or a Hugging Face model."""
    workspace, reference = get_workspace(), convert_model_reference(model)
    if record := references.find_registered_model(workspace, reference):
        return _describe_record(record, workspace.ledger.aliases.list_aliases(record.name))
    resolved, model_config = references.resolve_existing_model(workspace, reference)
    identity = {"model": format_model_name(resolved), "name": resolved.name, "version": resolved.version}
    return identity | registry.describe_model(model_config)


def export_model(model: StrPath, output: StrPath) -> Path:
    """Write a model to the new directory `output`, for transformers or sentence-transformers, and return its path."""
    output_directory = convert_path(output)
    registry.export_model(get_workspace(), convert_model_reference(model), output_directory)
    return output_directory


def remove_model(model: str) -> str:
    """Remove one version of a registered model, and return its NAME:VERSION."""
    return registry.remove_model(get_workspace(), model).label


def promote_model(model: str, *, alias: str = DEFAULT_ALIAS) -> dict[str, Any]:
    """Point NAME@`alias` at `model`, a NAME:VERSION or another alias, and return the entry of its history."""
    workspace = get_workspace()
    validate_alias(alias)
    record = registry.get_exact_version(workspace, model, "promote")
    return _describe_promotion(workspace.ledger.aliases.promote(record.name, alias, record.version))


def rollback_model(model: str, *, alias: str | None = None) -> dict[str, Any]:
    """Undo the last promotion of NAME@ALIAS that is not yet undone, and return the entry of its history."""
    name, alias = _split_alias(model, alias)
    workspace = get_workspace()
    registry.get_registered_model(workspace, name)
    return _describe_promotion(workspace.ledger.aliases.roll_back(name, alias))


def unalias_model(model: str, *, alias: str | None = None) -> dict[str, Any]:
    """Remove the alias NAME@ALIAS, and return the entry of its history. Its version stays."""
    name, alias = _split_alias(model, alias)
    workspace = get_workspace()
    registry.get_registered_model(workspace, f"{name}@{alias}")
    return _describe_promotion(workspace.ledger.aliases.remove(name, alias))


def list_promotions(model: str) -> list[dict[str, Any]]:
    """Return the history of all aliases of NAME, or of NAME@ALIAS, newest first."""
    workspace, (name, _, alias) = get_workspace(), model.partition("@")
    name = name.partition(":")[0]
    changes = workspace.ledger.aliases.list_history(name)
    if not changes:
        registry.get_registered_model(workspace, name)
    return [_describe_promotion(change) for change in changes if alias in ("", change.alias)]


def _split_alias(model: str, alias: str | None) -> tuple[str, str]:
    name, _, suffix = model.partition("@")
    if ":" in name or (suffix and alias and suffix != alias):
        raise InputError(f"Pass NAME or NAME@ALIAS, with one alias and no version, instead of {model!r}.")
    return name, suffix or alias or DEFAULT_ALIAS


def _describe_promotion(change: Promotion) -> dict[str, Any]:
    return {
        "name": change.name,
        "alias": change.alias,
        "action": change.action,
        "model": change.version and f"{change.name}:{change.version}",
        "previous_model": change.previous_version and f"{change.name}:{change.previous_version}",
        "job": change.job_id,
        "created_at": format_timestamp(change.created_at),
    }


def _describe_record(record: ModelRecord, aliases: Sequence[Alias]) -> dict[str, Any]:
    metrics = record.card.get("metrics", {})
    headline_names = [name for name in (*_HEADLINE_METRICS, *metrics) if isinstance(metrics.get(name), float)]
    identity = {
        "model": record.label,
        "name": record.name,
        "version": record.version,
        "aliases": [alias.alias for alias in aliases if (alias.name, alias.version) == (record.name, record.version)],
        "headline_metric": {name: metrics[name] for name in headline_names[:1]},
    }
    return identity | record.card | {"created_at": format_timestamp(record.created_at)}
