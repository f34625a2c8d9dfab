"""Idempotent submission: an existing key refers to its job, provided that the submissions match."""

from collections.abc import Sequence
from pathlib import Path

from sentmill.jobs.core.spec import JobSpec
from sentmill.jobs.registry import get_workflow
from sentmill.storage.errors import InputError
from sentmill.storage.ledger.schema import Job
from sentmill.storage.remote.locations import Location, get_output_path
from sentmill.storage.workspace import Workspace


def require_same_submission(
    workspace: Workspace, job: Job, kind: str, spec: JobSpec, inputs: Sequence[Path], output: Path | Location | None
) -> None:
    """Raise `InputError` if `kind`, `spec`, `inputs` or `output` differ from those of `job`."""
    output_name = output.label if isinstance(output, Location) else output and str(output.resolve())
    output_path = get_output_path(output)
    if kind != job.kind or spec != spec.parse(job.spec):
        difference = "other options"
    elif output_name != (job.destination and job.destination.path):
        difference = "another output"
    elif get_workflow(kind).check(workspace, spec, inputs, output_path)[1].fingerprints != job.sources.fingerprints:
        difference = "other files, or files that have changed since"
    else:
        return
    raise InputError(
        f"The key {job.key!r} belongs to job {job.id}, which was submitted with {difference}. "
        f"Use a new key for new work, such as one with the date, or free this one with `sentmill jobs rm {job.id}`."
    )
