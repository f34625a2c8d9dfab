"""Run or wait for one job, and raise an exception whose type tells how it ended."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import get_args

from sentmill.errors import (
    JobCancelledError,
    JobError,
    JobFailedError,
    JobInterruptedError,
    JobTimeoutError,
    RejectedRowsError,
)
from sentmill.options import Pool
from sentmill.storage.errors import InputError, SentmillError
from sentmill.storage.ledger.jobs import UnknownJobError
from sentmill.storage.ledger.schema import UNFINISHED, JobState
from sentmill.storage.workspace import Workspace
from sentmill.workers.client.job_client import JobClient
from sentmill.workers.client.status import needs_resuming
from sentmill.workers.client.warm_runner import WarmJobClient
from sentmill.workers.client.watcher import JobObserver


@contextmanager
def open_client(
    workspace: Workspace, observer: JobObserver, timeout: float | None, keep_warm: bool
) -> Iterator[JobClient]:
    """Yield a client. With `keep_warm`, its child processes are reused by the next job of this process."""
    if timeout is not None and not (isinstance(timeout, int | float) and timeout >= 0):
        raise InputError(f"`timeout` cannot be {timeout!r}. Pass a number of seconds, 0 or more.")
    started_at = time.monotonic()
    client = (WarmJobClient if keep_warm else JobClient)(workspace, observer, timeout)
    try:
        with client:
            yield client
    except KeyboardInterrupt as interrupt:
        if client.job_id:
            interrupt.add_note(f"Job {client.job_id} was left. {client.format_resume_hint()}")
        raise
    except SentmillError as error:
        if client.job_id is None or type(error) is not SentmillError:
            raise
        has_timed_out = timeout is not None and time.monotonic() - started_at > timeout
        job_error = _get_error_type(workspace, client.job_id, has_timed_out)(str(error))
        job_error.job_id = client.job_id
        raise job_error from error.__cause__


def validate_pool(pool: str | None) -> None:
    if pool is not None and pool not in get_args(Pool):
        raise InputError(f"`pool` cannot be {pool!r}. Pass 'gpu' or 'cpu'.")


def _get_error_type(workspace: Workspace, job_id: str, has_timed_out: bool) -> type[JobError]:
    with suppress(UnknownJobError):
        job = workspace.ledger.jobs.get(job_id)
        if job.state == JobState.FAILED:
            # Except for a gate, only `max_errors` fails a job whose steps are all done.
            is_gate = job.spec.get("require") or job.promoted_alias
            is_complete = job.delivered and workspace.ledger.steps.are_all_done(job_id)
            return RejectedRowsError if is_complete and not is_gate else JobFailedError
        if job.state == JobState.CANCELLED:
            return JobCancelledError
        if has_timed_out and (job.state in UNFINISHED or not job.delivered):
            return JobTimeoutError
        if needs_resuming(workspace, job):
            return JobInterruptedError
    return JobError
