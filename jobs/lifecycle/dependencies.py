"""Job dependencies: a job waits for the jobs that produce its models, and for those that `--after` names.

It fails if a model is not produced. `--after` only orders jobs, so any end of those jobs releases it.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from msgspec.structs import replace

from sentmill.jobs.models.config import ModelConfig
from sentmill.jobs.models.naming import format_model_name, get_awaited_models, get_models_by_role
from sentmill.jobs.models.references import build_registered_reference, load_model_config
from sentmill.jobs.registry import get_workflow
from sentmill.storage.errors import InputError, SentmillError
from sentmill.storage.ledger.jobs import UnknownJobError
from sentmill.storage.ledger.schema import SUCCEEDED, UNFINISHED, UNSUCCESSFUL, Job, JobState
from sentmill.storage.payloads import AwaitedModel, ModelReference, Sources
from sentmill.storage.workspace import Workspace


def check_dependencies(
    workspace: Workspace, after_job_ids: Sequence[str], model: ModelReference | None, sources: Sources
) -> None:
    """Raise `InputError` unless a job with `model` and `sources` can run after the jobs `after_job_ids`."""
    input_names = {*sources.fingerprints, *sources.urls.values()}
    for upstream_job in map(workspace.ledger.jobs.get, after_job_ids):
        path = upstream_job.destination and upstream_job.destination.path
        if path in input_names and not upstream_job.delivered and upstream_job.state not in UNSUCCESSFUL:
            raise InputError(
                f"Job {upstream_job.id} has yet to write {path}, and input is read at submission. "
                f"Submit this job after `sentmill jobs watch {upstream_job.id}`."
            )
    for record in get_models_by_role(model).values():
        if isinstance(record, AwaitedModel) and record.alias and record.upstream.job_id not in after_job_ids:
            raise InputError(
                f"There is no {record.name}@{record.alias} yet. "
                f"To wait for the job that may promote it, pass --after {record.upstream.job_id}."
            )


def has_dependencies(job: Job) -> bool:
    """Return whether `job` must pass through the state `waiting`. Once a step has started, its models are fixed."""
    return bool(get_awaited_models(job.model) or (job.after_job_ids and job.started_at is None))


def resolve_dependencies(workspace: Workspace) -> None:
    """Release waiting jobs whose upstream jobs have ended, and fail those that lack a model. Safe in any process."""
    jobs = workspace.ledger.jobs
    # Oldest first, so that a failure propagates through a dependency chain in one pass.
    for job in reversed(jobs.list_newest(states=[JobState.WAITING])):
        with suppress(UnknownJobError):
            try:
                _release_job(workspace, job)
            except SentmillError as error:
                jobs.end(job.id, JobState.FAILED, str(error))


def _release_job(workspace: Workspace, job: Job) -> None:
    # Read before the aliases: a gate's promotion is committed together with its end.
    predecessors = list(_list_predecessors(workspace, job))
    models = {role: _pin_produced_model(workspace, job, model) for role, model in get_models_by_role(job.model).items()}
    if any(predecessor.state in UNFINISHED for predecessor in predecessors) or any(
        isinstance(model, AwaitedModel) and not model.alias for model in models.values()
    ):
        return
    models = {role: _pin_alias(workspace, job, role, model) for role, model in models.items()}
    model = replace(models.pop("model"), others=models) if models else None
    notes = [
        f"Job {predecessor.id} {'failed' if predecessor.state == JobState.FAILED else 'was cancelled'}."
        for predecessor in predecessors
        if predecessor.state not in SUCCEEDED
    ] or ["Upstream jobs are done."]
    notes.append(f"Continuing with {format_model_name(model)}." if model else "Continuing.")
    workspace.ledger.jobs.release(job.id, model, " ".join(notes))


def _list_predecessors(workspace: Workspace, job: Job) -> Iterator[Job]:
    for job_id in job.after_job_ids:
        with suppress(UnknownJobError):
            yield workspace.ledger.jobs.get(job_id)


def _pin_alias(workspace: Workspace, job: Job, role: str, model: ModelReference) -> ModelReference:
    """Return the version that the alias of `model` points at now, provided that `job` can use it."""
    if not model.alias:
        return model
    target = f"{model.name}@{model.alias}"
    record = workspace.ledger.aliases.find_model(model.name, model.alias)
    if record is None:
        raise SentmillError(f"There is no {target}. Promote a version, then run `sentmill jobs resume {job.id}`.")
    pinned = build_registered_reference(record, model.alias)
    if format_model_name(pinned) != format_model_name(model):
        model_config, staged_config = load_model_config(workspace, pinned), load_model_config(workspace, model)
        if _get_interface(model_config) != _get_interface(staged_config):
            raise SentmillError(
                f"{target} is now {record.label}, which is {model_config.description}, and not the kind of model "
                f"that this job was staged for. Submit the job again."
            )
        if role == "model":
            get_workflow(job.kind).parse_spec(job).check_model(model_config)
            _require_same_text(job, record.label, model_config, staged_config)
    return pinned


def _require_same_text(job: Job, label: str, model_config: ModelConfig, staged_config: ModelConfig) -> None:
    """Raise `SentmillError` if `job` has no --text, and `model_config` would have selected other columns for it."""
    uses_trained_columns = job.spec.get("text") == [] and not job.model_name
    if uses_trained_columns and model_config.compound_text_columns != staged_config.compound_text_columns:
        options = " ".join(f"--text {column}" for column in model_config.metadata.get("text_columns", []))
        raise SentmillError(
            f"The alias has moved to {label}, which was trained on {options or 'other columns'}, but this job's "
            "texts were read for the previous version. Submit the job again."
        )


def _get_interface(model_config: ModelConfig) -> tuple[str | None, bool, bool]:
    return model_config.task, model_config.is_classifier, model_config.is_multi_label


def _pin_produced_model(workspace: Workspace, job: Job, model: ModelReference) -> ModelReference:
    """Return the version that the upstream job of `model` produced, or `model` while that job is unfinished."""
    if not isinstance(model, AwaitedModel) or model.alias:
        return model
    name, upstream_job_id = model.name, model.upstream.job_id
    try:
        upstream_job = workspace.ledger.jobs.get(upstream_job_id)
    except UnknownJobError:
        raise SentmillError(
            f"Job {upstream_job_id}, which was to make {name}, was removed. Submit this job again."
        ) from None
    if upstream_job.state in UNFINISHED:
        return model
    if upstream_job.state not in SUCCEEDED:
        outcome = f"failed: {upstream_job.error}" if upstream_job.error else "was cancelled."
        raise SentmillError(
            f"Job {upstream_job.id}, which was to make {name}, {outcome} "
            f"If you resume that job, `sentmill jobs resume {job.id}` waits for it again."
        )
    for version in workspace.ledger.models.list_versions(name):
        if version.label == upstream_job.plan.registered_model:
            return build_registered_reference(version)
    raise SentmillError(
        f"Job {upstream_job.id} made {upstream_job.plan.registered_model}, but it was removed. Submit this job again."
    )
