"""The functions behind `sentmill jobs`. Imports beyond the ledger are deferred, so that listing stays fast."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sentmill.formatting import format_timestamp
from sentmill.job import Job
from sentmill.job_filters import select_jobs
from sentmill.jobs.registry import JOB_KINDS
from sentmill.options import Pool, StrPath
from sentmill.paths import convert_location, convert_path
from sentmill.reports import build_job_report, build_job_summary
from sentmill.storage.errors import InputError
from sentmill.storage.ledger.schema import UNFINISHED, StepState
from sentmill.storage.liveness import find_live_runner_ids
from sentmill.workers.client.status import is_interrupted
from sentmill.workspaces import get_workspace

if TYPE_CHECKING:
    from sentmill.jobs.core.workflow import Delivery


def list_jobs(
    *, limit: int | None = None, state: str | Sequence[str] = (), since: str | timedelta | datetime | None = None
) -> list[Job]:
    """Return the jobs in `state` that are unfinished or ended after `since`, such as "12h", newest first.

    `limit` 0 returns all. Its default is 50 without a filter, and all with one.
    """
    workspace = get_workspace()
    runner_ids = find_live_runner_ids(workspace)
    records = select_jobs(workspace, runner_ids, limit, [state] if isinstance(state, str) else state, since)
    return [Job(record.id, workspace.settings, build_job_summary(record, runner_ids)) for record in records]


def get_job(job: Job | str) -> Job:
    """Return the job with this id, or raise `UnknownJobError`."""
    workspace = get_workspace()
    record = workspace.ledger.jobs.get(_get_id(job))
    return Job(record.id, workspace.settings, build_job_summary(record, find_live_runner_ids(workspace)))


def list_job_steps(job: Job | str) -> list[dict[str, Any]]:
    """Return each step with its state, attempts and engine, as `jobs show --steps` does."""
    ledger = get_workspace().ledger
    return [
        {
            "step": step.label,
            "state": step.state,
            "rows": step.rows,
            "attempts": step.attempts,
            "engine": step.output.engine,
            "ran_on": step.worker_label,
            "seconds": round(step.finished_at - step.started_at, 3)
            if step.state == StepState.DONE and step.finished_at and step.started_at
            else None,
        }
        for step in ledger.steps.list_for_job(ledger.jobs.get(_get_id(job)).id)
    ]


def get_job_logs(job: Job | str) -> list[dict[str, Any]]:
    """Return the job's events, oldest first, each with `at` and `message`."""
    records = get_workspace().ledger.jobs
    events = records.list_events(records.get(_get_id(job)).id)
    return [{"at": format_timestamp(event.created_at), "message": event.message} for event in events]


def watch_job(job: Job | str, *, timeout: float | None = None, progress: bool = True) -> Job:
    """Block until the job is done and its output is complete. Raise a `JobError` otherwise."""
    return get_job(job).wait(timeout, progress=progress)


def resume_job(
    job: Job | str,
    *,
    pool: Pool | None = None,
    detach: bool = False,
    timeout: float | None = None,
    progress: bool = True,
) -> Job:
    """Continue an interrupted, cancelled or failed job from its unfinished steps."""
    from sentmill.client import open_client, validate_pool
    from sentmill.progress import open_progress

    validate_pool(pool)
    with (
        open_progress(progress) as observer,
        open_client(get_workspace(), observer, timeout, keep_warm=True) as client,
    ):
        client.resume(_get_id(job), [pool] if pool else None, detach)
    return get_job(job)


def cancel_job(job: Job | str) -> Job:
    """Stop a job. Its finished shards are kept, so that it can be resumed."""
    from sentmill.jobs.lifecycle import transitions

    transitions.cancel_job(get_workspace(), _get_id(job))
    return get_job(job)


def fetch_results(
    job: Job | str,
    *,
    output: StrPath | None = None,
    output_table: str | None = None,
    output_format: str | None = None,
    overwrite: bool = False,
    raw_cells: bool = False,
) -> "Delivery":
    """Write a finished job's results to `output`, by default the job's own output path.

    The result has the file's `path` and `checksum`, and `metrics` such as the count of escaped cells.
    """
    from sentmill.jobs.lifecycle import delivery
    from sentmill.remote import parse_output

    workspace = get_workspace()
    record = workspace.ledger.jobs.get(_get_id(job))
    target = parse_output(None if output is None else convert_location(output), output_table, output_format)
    return delivery.fetch_results(workspace, record, target, overwrite, raw_cells)


def write_job_report(job: Job | str, *, output: StrPath | None = None, overwrite: bool = False) -> Path:
    """Write an HTML page about a job to `output`, by default report-ID.html, and return the path."""
    from sentmill.jobs.lifecycle.delivery import write_report
    from sentmill.jobs.report.page import render_page

    workspace = get_workspace()
    record = workspace.ledger.jobs.get(_get_id(job))
    output_path = convert_path(output or f"report-{record.id}.html")
    render = partial(render_page, workspace, record, JOB_KINDS[record.kind], build_job_report(workspace, record))
    return write_report(workspace, record, output_path, overwrite, render)


def remove_job(*jobs: Job | str) -> None:
    """Remove jobs and their stored results, or none if one is running or is needed. Output files are kept."""
    from sentmill.jobs.lifecycle import transitions
    from sentmill.table_files import remove_job_directories

    workspace = get_workspace()
    runner_ids = find_live_runner_ids(workspace)
    records = [workspace.ledger.jobs.get(job_id) for job_id in dict.fromkeys(map(_get_id, jobs))]
    for record in records:
        if record.state in UNFINISHED and not is_interrupted(record, runner_ids):
            raise InputError(
                f"Job {record.id} is {record.state}. Stop it first with `sentmill jobs cancel {record.id}`."
            )
    transitions.require_no_dependents(workspace, [record.id for record in records])
    for record in records:
        transitions.remove_job(workspace, record)
        remove_job_directories(workspace, record)


def _get_id(job: Job | str) -> str:
    return job.id if isinstance(job, Job) else job
