"""Wait for a job from the command line: progress on stderr, the result on stdout."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

import click

from sentmill.cli.printing import print_json
from sentmill.client import open_client
from sentmill.formatting import sanitize_text
from sentmill.jobs.registry import get_workflow
from sentmill.progress import ProgressDisplay
from sentmill.reports import build_job_report
from sentmill.storage.errors import SentmillError
from sentmill.storage.ledger.schema import JobState
from sentmill.workers.client.job_client import JobClient
from sentmill.workspaces import get_workspace


@contextmanager
def open_job_client(timeout: float | None, as_json: bool, detach: bool = False) -> Iterator[JobClient]:
    """Yield a client, and print the outcome of its job when the block ends."""
    workspace = get_workspace()
    client = None
    try:
        with (
            closing(ProgressDisplay()) as display,
            open_client(workspace, display, timeout, keep_warm=False) as client,
        ):
            yield client
    except KeyboardInterrupt as interrupt:
        outcome = getattr(interrupt, "__notes__", ["No job was created."])[-1]
        raise SentmillError(f"Interrupted. {outcome}") from None
    finally:
        if client and client.job_id and as_json:
            print_json(build_job_report(workspace, workspace.ledger.jobs.get(client.job_id)))
    job_record = workspace.ledger.jobs.get(client.job_id or "")
    if detach and not as_json:
        click.echo(job_record.id)
    elif job_record.state == JobState.DONE and not detach:
        workflow = get_workflow(job_record.kind)
        if not as_json and (result := workflow.format_result(job_record)):
            click.echo(sanitize_text(result))
        seconds = (job_record.finished_at or job_record.created_at) - job_record.created_at
        display.on_note(workflow.format_summary(job_record, f"{seconds:,.1f} s"))
