"""Submit, stage, reopen, cancel and remove jobs."""

import secrets
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

from sentmill.jobs.core.spec import JobSpec
from sentmill.jobs.core.workflow import StagedJob, StagingContext, get_staged_prefix
from sentmill.jobs.data.destinations import check_destination, find_same_file, list_snapshot_origins
from sentmill.jobs.data.sources import record_snapshots, require_unchanged
from sentmill.jobs.lifecycle.cleanup import remove_stored_files
from sentmill.jobs.lifecycle.delivery import (
    add_marker_path,
    can_reach_destination,
    clean_up_destination,
    write_marker_file,
)
from sentmill.jobs.lifecycle.dependencies import check_dependencies, has_dependencies, resolve_dependencies
from sentmill.jobs.lifecycle.remote_delivery import check_remote_destination, require_not_input
from sentmill.jobs.models import references
from sentmill.jobs.models.naming import get_awaited_models
from sentmill.jobs.registry import get_workflow
from sentmill.storage.errors import InputError
from sentmill.storage.ledger.schema import UNFINISHED, Job, JobState, Priority, StepState
from sentmill.storage.liveness import find_live_runner_ids
from sentmill.storage.payloads import Destination, Sources, StagedModel
from sentmill.storage.remote.connector import Snapshot
from sentmill.storage.remote.locations import Location, get_output_path
from sentmill.storage.workspace import Workspace


def create_job(
    workspace: Workspace,
    kind: str,
    spec: JobSpec,
    inputs: Sequence[Path],
    output: Path | Location | None,
    overwrite: bool,
    pools: list[str],
    key: str | None,
    client: str,
    snapshots: Mapping[str, Snapshot] | None = None,
    priority: str = Priority.NORMAL,
    after_job_ids: Sequence[str] = (),
) -> Job:
    """Validate the submission, then record and return the job."""
    if key and workspace.ledger.jobs.find_by_key(key):
        raise InputError(f"Another job has the key {key!r}. Submit this one again.")
    destination = check_output(workspace, output, overwrite) if output else None
    model, sources = get_workflow(kind).check(workspace, spec, inputs, get_output_path(output))
    record_snapshots(sources, snapshots or {})
    check_dependencies(workspace, after_job_ids, model, sources)
    if isinstance(output, Path) and destination and destination.replaces:
        get_workflow(kind).check_overwrite(workspace, spec, inputs, output, sources)
    if destination:
        require_not_input(destination, sources)
    if destination and not overwrite and not (isinstance(output, Location) and output.is_stream):
        _require_unclaimed_destination(workspace, destination)
    if destination and (companion_path := spec.get_companion_path()):
        destination.companion = _check_companion(companion_path, overwrite, destination, sources)
        if not overwrite:
            _require_unclaimed_destination(workspace, destination.companion)
    on_cluster = workspace.settings.broker_url is not None
    # The stored spec does not distinguish a default from the same value given by the user.
    sources.default_options = sorted(type(spec).model_fields.keys() - spec.model_fields_set)
    job = Job(
        id=secrets.token_hex(5),
        kind=kind,
        key=key,
        spec=spec.model_dump(mode="json"),
        model=model,
        sources=sources,
        destination=add_marker_path(destination) if destination and on_cluster else destination,
        on_cluster=on_cluster,
        pools=pools,
        priority=priority,
        after_job_ids=list(after_job_ids),
        client=client,
    )
    job = workspace.ledger.jobs.add(job)
    write_marker_file(job.destination)
    return job


def check_output(workspace: Workspace, output: Path | Location, overwrite: bool) -> Destination:
    if isinstance(output, Location):
        return check_remote_destination(workspace, output, overwrite)
    return check_destination(output, overwrite)


def _check_companion(path: Path, overwrite: bool, output: Destination, sources: Sources) -> Destination:
    others = [Path(output.path), *map(Path, sources.fingerprints), *list_snapshot_origins(sources)]
    if str(path.resolve()) == output.path or find_same_file(path, others):
        raise InputError(f"{path} is the job's output, or one of its inputs or model files. Choose another name.")
    return check_destination(path, overwrite)


def stage_job(workspace: Workspace, job: Job, scratch: Path, progress: Callable[[int], None]) -> Job:
    """Read the user's files into the store, and plan the job's steps."""
    staged = _stage_inputs(workspace, job, f"{get_staged_prefix(job.id)}/{job.client}", scratch, progress)
    workspace.ledger.jobs.enqueue(
        job.id, staged.steps, staged.plan, staged.row_count, staged.notes, has_dependencies(job)
    )
    return workspace.ledger.jobs.get(job.id)


def reopen_job(workspace: Workspace, job: Job, pools: list[str], scratch: Path, progress: Callable[[int], None]) -> Job:
    """Make an interrupted, cancelled or failed job runnable again, and return it."""
    jobs, on_cluster = workspace.ledger.jobs, workspace.settings.broker_url is not None
    if job.state == JobState.FAILED:
        repair_staged_files(workspace, job, scratch, progress)
    lacks_marker = can_reach_destination(job, as_client=True) and not can_reach_destination(job, as_client=False)
    if on_cluster and job.destination and lacks_marker:
        jobs.update(job.id, destination=(destination := add_marker_path(job.destination)))
        write_marker_file(destination)
    jobs.update(job.id, pools=pools)
    return jobs.reopen(job.id, on_cluster, is_waiting=has_dependencies(job))


def repair_staged_files(workspace: Workspace, job: Job, scratch: Path, progress: Callable[[int], None]) -> None:
    """Restage `job` under the same prefix if a staged file is damaged. Restart it if that does not restore them all."""
    if (prefix := job.plan.staged_prefix) and _has_damaged_input(workspace, job):
        staged = _stage_inputs(workspace, job, prefix, scratch, progress)
        # A step produced the file, or another release staged other bytes, which checkpoints may not match.
        if _has_damaged_input(workspace, workspace.ledger.jobs.get(job.id)):
            note = "Starting again from the beginning, as a damaged file could not be restored exactly."
            workspace.ledger.jobs.restart(job.id, staged.steps, staged.plan, staged.row_count, note)


def _has_damaged_input(workspace: Workspace, job: Job) -> bool:
    """Return whether a pending step of `job` needs a file that is missing or does not match its checksum."""
    pending = workspace.ledger.steps.list_for_job(job.id, StepState.PENDING)
    groups = [job.plan.files, *(step.input for step in pending)]
    groups += [model.files for model in job.plan.models.values()]
    return bool(pending) and not all(
        workspace.store.is_intact(artifact) for files in groups for artifact in files.values()
    )


def _stage_inputs(
    workspace: Workspace, job: Job, prefix: str, scratch: Path, progress: Callable[[int], None]
) -> StagedJob:
    require_unchanged(job.sources.fingerprints)
    workflow = get_workflow(job.kind)
    staged = workflow.stage(StagingContext(workspace, job, workflow.parse_spec(job), prefix, scratch, progress))
    staged.plan.staged_prefix = prefix
    staged.plan.models = {
        role: StagedModel(references.store_model_files(workspace, model_config, f"{prefix}/{role}"))
        for role, model_config in references.find_local_models(job.model).items()
    }
    require_unchanged(job.sources.fingerprints)
    return staged


def cancel_job(workspace: Workspace, job_id: str) -> None:
    if not workspace.ledger.jobs.end(job_id, JobState.CANCELLED):
        raise InputError(f"Job {job_id} has already ended ({workspace.ledger.jobs.get(job_id).state}).")
    clean_up_destination(workspace.ledger.jobs.get(job_id))
    resolve_dependencies(workspace)


def require_no_dependents(workspace: Workspace, job_ids: Collection[str]) -> None:
    """Raise `InputError` if another unfinished job depends on one of `job_ids`."""
    resolve_dependencies(workspace)
    for job in workspace.ledger.jobs.list_newest(states=UNFINISHED):
        upstream_ids = get_awaited_models(job.model).keys() & job_ids
        if job.id not in job_ids and upstream_ids:
            raise InputError(
                f"Job {job.id} is waiting for job {min(upstream_ids)}. "
                f"Stop it first with `sentmill jobs cancel {job.id}`."
            )


def remove_job(workspace: Workspace, job: Job) -> None:
    """Remove the record and all that the job stored. Its delivered output stays."""
    clean_up_destination(job)
    workspace.ledger.jobs.end(job.id, JobState.CANCELLED)  # So that no attempt can commit what is being removed.
    remove_stored_files(workspace, job.id)
    workspace.ledger.jobs.remove(job.id)


def _require_unclaimed_destination(workspace: Workspace, destination: Destination) -> None:
    """Raise `InputError` if an unfinished job writes to `destination.path`."""
    live_runner_ids = find_live_runner_ids(workspace)
    for job in workspace.ledger.jobs.list_newest(states=UNFINISHED):
        will_finish = job.client in live_runner_ids or (job.on_cluster and job.state != JobState.STAGING)
        others = filter(None, (job.destination, job.destination and job.destination.companion))
        if will_finish and (destination.host, destination.path) in [(other.host, other.path) for other in others]:
            raise InputError(
                f"Job {job.id} is going to write {destination.path}. "
                f"Choose another name, or stop that job with `sentmill jobs cancel {job.id}`."
            )
