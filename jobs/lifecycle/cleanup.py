"""Remove the stored files that a job no longer needs."""

from sentmill.jobs.core.workflow import get_job_prefix, get_staged_prefix
from sentmill.jobs.lifecycle.delivery import clean_up_destination
from sentmill.jobs.models.registry import remove_unregistered_files
from sentmill.storage.ledger.schema import Job
from sentmill.storage.workspace import Workspace


def clean_up_finished_jobs(workspace: Workspace) -> None:
    """Run all pending cleanups. Any process may, since the runner of a job's last step may have died."""
    for job in workspace.ledger.jobs.list_pending_cleanup():
        clean_up_job(workspace, job)


def clean_up_job(workspace: Workspace, job: Job) -> None:
    """Remove the staged and unregistered files of `job`, whose steps must all be done."""
    if job.delivered:
        clean_up_destination(job)
    workspace.store.remove(get_staged_prefix(job.id))
    remove_unregistered_files(workspace, job.id)
    workspace.ledger.jobs.mark_cleaned_up(job)


def remove_stored_files(workspace: Workspace, job_id: str) -> None:
    workspace.store.remove(get_job_prefix(job_id))
    remove_unregistered_files(workspace, job_id)
