"""Determine whether and why an unfinished job is blocked."""

from collections.abc import Collection, Iterator
from contextlib import suppress

from sentmill.jobs.models.naming import get_awaited_models
from sentmill.storage.ledger.jobs import UnknownJobError
from sentmill.storage.ledger.schema import INTERRUPTED, RUNNABLE, UNFINISHED, Job, JobState
from sentmill.storage.liveness import find_live_runner_ids
from sentmill.storage.workspace import Workspace
from sentmill.workers.execution.heartbeat import list_live_workers


def needs_client(job: Job) -> bool:
    """Return whether `job` progresses only while a client stages or runs it."""
    return job.state == JobState.STAGING or (job.state in UNFINISHED and not job.on_cluster)


def is_interrupted(job: Job, live_runner_ids: Collection[str]) -> bool:
    return needs_client(job) and job.client not in live_runner_ids


def get_job_state(job: Job, live_runner_ids: Collection[str]) -> str:
    return INTERRUPTED if is_interrupted(job, live_runner_ids) else job.state


def needs_resuming(workspace: Workspace, job: Job) -> bool:
    """Return whether `job` or one of its upstream jobs was interrupted."""
    return is_interrupted(job, find_live_runner_ids(workspace)) or any(
        needs_resuming(workspace, upstream_job) for upstream_job in _list_upstream_jobs(workspace, job)
    )


def get_blocking_reason(workspace: Workspace, job: Job) -> str | None:
    if is_interrupted(job, find_live_runner_ids(workspace)):
        return f"Job {job.id} was interrupted. `sentmill jobs resume {job.id}` continues it."
    is_dispatchable = job.state in RUNNABLE and job.on_cluster
    if is_dispatchable and not any(worker.pool in job.pools for worker in list_live_workers(workspace)):
        return (
            f"Job {job.id} is waiting: the {' or '.join(sorted(job.pools))} pool has no worker. "
            f"Start one with `sentmill worker --pool {min(job.pools)}` and the same SENTMILL_DATABASE_URL."
        )
    reasons: list[str | None] = []
    for upstream_job in _list_upstream_jobs(workspace, job):
        action = "end" if upstream_job.id in job.after_job_ids else f"make {upstream_job.model_name}"
        reasons.append(f"Job {job.id} is waiting for job {upstream_job.id} to {action}.")
        reasons.append(get_blocking_reason(workspace, upstream_job))
    return " ".join(filter(None, reasons)) or None


def list_upstream_job_ids(job: Job) -> list[str]:
    """Return the jobs whose models `job` still needs, and while it waits, those of its `--after`."""
    after_job_ids = job.after_job_ids if job.state == JobState.WAITING else []
    return list(dict.fromkeys([*get_awaited_models(job.model), *after_job_ids]))


def _list_upstream_jobs(workspace: Workspace, job: Job) -> Iterator[Job]:
    """Yield the unfinished jobs that `job` waits for."""
    for upstream_job_id in list_upstream_job_ids(job) if job.state == JobState.WAITING else ():
        with suppress(UnknownJobError):
            if (upstream_job := workspace.ledger.jobs.get(upstream_job_id)).state in UNFINISHED:
                yield upstream_job
