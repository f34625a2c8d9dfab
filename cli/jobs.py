"""`sentmill jobs`. Commands import what they need beyond the ledger lazily, so that listing stays fast."""

import json
import sys
from pathlib import Path
from typing import Any

import click

import sentmill
from sentmill.cli import options
from sentmill.cli.printing import print_json, print_record, print_table
from sentmill.formatting import sanitize_text
from sentmill.job_filters import select_jobs
from sentmill.reports import build_job_summary
from sentmill.storage.ledger.schema import INTERRUPTED, JobState
from sentmill.storage.liveness import find_live_runner_ids
from sentmill.storage.remote.locations import secrets_by_url
from sentmill.storage.workspace import Workspace

job_id = click.argument("job_id", metavar="ID")

# The REASON of a job that has no error, by state.
_HINTS = {
    JobState.UNDELIVERED: "The output was not written: run `sentmill jobs fetch {}`.",
    INTERRUPTED: "Its command exited: run `sentmill jobs resume {}`.",
}


@click.group()
def jobs() -> None:
    """List, follow, fetch, cancel, resume and remove jobs."""


@jobs.command("list")
@click.option("--state", metavar="STATE", multiple=True, help="Only jobs in these states, such as failed,undelivered.")
@click.option("--since", metavar="12h|TIME", help="Only jobs that ended since then, or are unfinished.")
@click.option("--limit", type=click.IntRange(0), help="Number of jobs; 0 for all. Default: 50, or all with a filter.")
@options.as_json
def list_jobs(state: tuple[str, ...], since: str | None, limit: int | None, as_json: bool) -> None:
    """List jobs, newest first."""
    workspace = Workspace()
    live_runner_ids = find_live_runner_ids(workspace)
    records = select_jobs(workspace, live_runner_ids, limit, state, since)
    summaries = [build_job_summary(job, live_runner_ids) for job in records]
    if as_json:
        print_json(summaries)
        return
    rows = (
        (
            job.id,
            job.kind,
            summary["state"],
            f"{job.rows_done:,}/{job.rows_read:,}",
            summary["created_at"],
            summary["target"],
            " ".join((job.error or _HINTS.get(summary["state"], "").format(job.id)).split()),
        )
        for job, summary in zip(records, summaries, strict=True)
    )
    print_table(("ID", "KIND", "STATE", "ROWS", "SUBMITTED", "OUTPUT", "REASON"), rows)


@jobs.command()
@job_id
@click.option("--steps", "with_steps", is_flag=True, help="Also list each step, with its attempts and its engine.")
@options.as_json
def show(job_id: str, with_steps: bool, as_json: bool) -> None:
    """Show a job's state, model, counts and measured agreement."""
    report = sentmill.get_job(job_id).to_dict()
    steps = sentmill.list_job_steps(job_id) if with_steps else []
    if as_json:
        print_json(report | ({"step_list": steps} if with_steps else {}))
        return
    print_record(report, exclude=("per_class", "history", "diagnostics"))
    if steps:
        cells = (["" if value is None else value for value in step.values()] for step in steps)
        print_table([name.upper() for name in steps[0]], cells)


@jobs.command()
@job_id
@options.timeout
@options.as_json
def watch(job_id: str, timeout: float | None, as_json: bool) -> None:
    """Wait for a job. Exit status 0 means that its output is complete at its destination."""
    from sentmill.cli.progress import open_job_client

    with open_job_client(timeout, as_json) as client:
        client.watch(job_id)


@jobs.command()
@job_id
@options.as_json
def logs(job_id: str, as_json: bool) -> None:
    """Show a job's event log."""
    events = sentmill.get_job_logs(job_id)
    if as_json:
        print_json(events)
    else:
        click.echo("\n".join(f"{event['at']}  {sanitize_text(event['message'])}" for event in events))


@jobs.command()
@job_id
@click.option("-o", "--output", type=click.Path(), help="A file, a URL or -. Default: the job's own output.")
@options.LOCATION_OPTIONS["output_table"]
@options.LOCATION_OPTIONS["output_format"]
@options.overwrite
@click.option("--raw-cells", is_flag=True, help="Do not escape cells that a spreadsheet would run, in CSV or TSV.")
@options.as_json
def fetch(job_id: str, output: str | None, as_json: bool, **values: Any) -> None:
    """Write a finished job's results."""
    from sentmill.jobs.data.destinations import describe_escaped_cells

    options.require_free_stdout(output, as_json)
    delivery = sentmill.fetch_results(job_id, output=output, **values)
    if as_json:
        report = sentmill.get_job(job_id).to_dict()
        print_json(report | {"outputs": [delivery.path], "metrics": report["metrics"] | delivery.metrics})
    else:
        hint = describe_escaped_cells(delivery.metrics)
        click.echo(f"Wrote {sanitize_text(delivery.path)}{hint and '.'}{hint}", err=True)


@jobs.command("report")
@job_id
@click.option("-o", "--output", type=click.Path(path_type=Path), help="The page to write. Default: report-ID.html.")
@options.overwrite
@options.as_json
def write_report(job_id: str, output: Path | None, overwrite: bool, as_json: bool) -> None:
    """Write an HTML report on a job, finished or not."""
    path = sentmill.write_job_report(job_id, output=output, overwrite=overwrite)
    if as_json:
        print_json(sentmill.get_job(job_id).to_dict() | {"report": str(path)})
    else:
        click.echo(f"Wrote {sanitize_text(path)}", err=True)


@jobs.command()
@job_id
@options.as_json
def cancel(job_id: str, as_json: bool) -> None:
    """Stop a job. Its finished shards are kept, so it can be resumed."""
    job = sentmill.cancel_job(job_id)
    if as_json:
        print_json(job.to_dict())
    else:
        click.echo(f"Cancelled job {job_id}.", err=True)


@jobs.command()
@job_id
@options.pool
@options.detach
@options.timeout
@options.as_json
@click.option("--from-client", hidden=True, help="The runner id of the live client that transfers the job.")
def resume(
    job_id: str, pool: str | None, detach: bool, timeout: float | None, as_json: bool, from_client: str | None
) -> None:
    """Continue an interrupted, cancelled or failed job from its unfinished steps."""
    from sentmill.cli.progress import open_job_client

    if from_client:
        secrets_by_url.update(json.loads(sys.stdin.read() or "{}"))
    with open_job_client(timeout, as_json, detach) as client:
        client.resume(job_id, [pool] if pool else None, detach, from_client)


@jobs.command("rm")
@click.argument("job_ids", metavar="ID...", nargs=-1, required=True)
def remove(job_ids: tuple[str, ...]) -> None:
    """Remove jobs and their stored results. Files already written with -o stay."""
    sentmill.remove_job(*job_ids)
    for removed_id in dict.fromkeys(job_ids):
        click.echo(f"Removed job {removed_id}.", err=True)
