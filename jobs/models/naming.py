"""The roles and display names of the models in a job's record."""

import re

from sentmill.storage.errors import InputError
from sentmill.storage.payloads import AwaitedModel, ExistingModel, ModelReference, RegisteredModel

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}")


def validate_model_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise InputError(f"{name!r} cannot name a model. Use up to 100 letters, digits, dots, dashes and underscores.")


def validate_alias(alias: str) -> None:
    if not (_NAME.fullmatch(alias) and alias[0].isalpha()):
        raise InputError(
            f"{alias!r} cannot be an alias. Use a letter, then up to 99 letters, digits, dots, dashes and underscores."
        )


def check_promotion(model: ModelReference, alias: str) -> None:
    """Raise `InputError` unless a job can point `alias` at `model`."""
    validate_alias(alias)
    if not isinstance(model, RegisteredModel | AwaitedModel):
        raise InputError(
            f"--promote needs a registered model. Register {model.name} first: "
            f"`sentmill models add {model.name} --name NAME`."
        )


def format_model_name(model: ModelReference | None) -> str:
    """Return the display name of `model`; empty for a job without a base model."""
    if not model:
        return ""
    if isinstance(model, AwaitedModel):
        return f"{model.name}{f'@{model.alias}' if model.alias else ''} (from job {model.upstream.job_id})"
    if isinstance(model, RegisteredModel):
        return f"{model.name}:{model.version}"
    return f"{model.name}@{model.version[:12]}"


def get_models_by_role(model: ModelReference | None) -> dict[str, ModelReference]:
    """Return the job's main model and its `others`, keyed by role."""
    return {"model": model, **model.others} if model else {}


def get_awaited_models(model: ModelReference | None) -> dict[str, str]:
    """Return the names of the models that the job waits for, keyed by upstream job id."""
    return {
        record.upstream.job_id: record.name
        for record in get_models_by_role(model).values()
        if isinstance(record, AwaitedModel)
    }


def get_existing_models(model: ModelReference | None) -> dict[str, ExistingModel]:
    """Return the job's models that exist, by role. For a runnable job, those are all."""
    return {role: record for role, record in get_models_by_role(model).items() if not isinstance(record, AwaitedModel)}
