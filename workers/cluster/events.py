"""The Celery events by which Flower shows what failed. Redis and Flower are not private, so they quote no user data."""

import re

from celery import Celery

from sentmill.storage.ledger.schema import Job, JobState
from sentmill.storage.workspace import Workspace
from sentmill.workers.execution.runner import AttemptStatus

EVENT_TYPES = {
    AttemptStatus.FAILED: "task-failed",
    AttemptStatus.RETRY: "task-retried",
    AttemptStatus.ABANDONED: "task-revoked",
}
_QUOTED_VALUE = re.compile(r"""(?<!\w)(?:'(?:\\.|[^'\\])*'?|"(?:\\.|[^"\\])*"?)""")
_CLAUSE_END = re.compile(r"[:.](?:\s|$)|\n")


def format_public_reason(message: str) -> str:
    """Return the first clause of `message` without quoted values. Rows appear only in quotes, or after that clause."""
    return _CLAUSE_END.split(_QUOTED_VALUE.sub("'...'", message))[0]


def announce_ended_jobs(workspace: Workspace, app: Celery, hostname: str) -> None:
    """Show each failed or cancelled job as a task. It may have ended while none of its steps was running."""
    for job in workspace.ledger.jobs.list_unannounced():
        # All workers derive the same id, so Flower merges concurrent announcements.
        task_id = f"{job.id}-{job.finished_at:.0f}"
        status = AttemptStatus.FAILED if job.state == JobState.FAILED else AttemptStatus.ABANDONED
        with app.events.default_dispatcher(hostname) as dispatcher:
            dispatcher.send("task-received", uuid=task_id, name=f"{job.kind}: job", args=f"job {job.id}", kwargs="{}")
            dispatcher.send(EVENT_TYPES[status], uuid=task_id, exception=_describe_end(job))
        workspace.ledger.jobs.update(job.id, needs_announcement=False)


def _describe_end(job: Job) -> str:
    return f"{format_public_reason(job.error or 'The job was cancelled')}. See `sentmill jobs show {job.id}`."
