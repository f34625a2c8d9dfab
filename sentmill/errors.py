"""Exceptions for a job that was created but did not complete."""

from typing import Any

from sentmill.storage.errors import SentmillError


class JobError(SentmillError):
    """The job `job_id` did not produce its result."""

    job_id: str


class JobFailedError(JobError):
    """The job ended in the state `failed`."""


class RejectedRowsError(JobFailedError):
    """Every row was processed, but the fraction of rejected rows exceeds `max_errors`."""

    # For an in-memory call, the table that it would have returned. Otherwise None: the output file has the rows.
    result: Any = None


class JobCancelledError(JobError):
    """The job was cancelled."""


class JobTimeoutError(JobError):
    """`timeout` expired before the job ended. The job continues, or can be resumed."""


class JobInterruptedError(JobError):
    """The process that ran the job, or a job that it depends on, has stopped. `resume_job` continues it."""
