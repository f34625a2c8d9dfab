"""Fetch a step's files and models, for its child process."""

from collections.abc import Iterator
from contextlib import contextmanager

from sentmill.jobs.core.calls import LocalModel, StepRequest
from sentmill.jobs.core.workflow import PlanT, SpecT, StepContext
from sentmill.jobs.models import references
from sentmill.jobs.models.naming import get_existing_models
from sentmill.storage.errors import DamagedFileError, SentmillError
from sentmill.storage.ledger.schema import Job


def build_request(context: StepContext[SpecT, PlanT]) -> StepRequest[SpecT, PlanT]:
    workspace, job, plan, scratch = context.workspace, context.job, context.plan, context.scratch
    with explain_damaged_files(job):
        artifacts = plan.files | context.step.input
        files = {name: workspace.store.get(artifact, scratch) for name, artifact in artifacts.items()}
        models = {
            role: LocalModel(
                model.name,
                references.fetch_model_directory(workspace, model, plan.models.get(role)),
                references.get_engine_cache_directory(workspace) / model.digest,
            )
            for role, model in get_existing_models(job.model).items()
        }
    return StepRequest(job_id=job.id, spec=context.spec, plan=plan, models=models, files=files, scratch=scratch)


@contextmanager
def explain_damaged_files(job: Job) -> Iterator[None]:
    """Turn a `DamagedFileError` for a staged file into an error that fails `job` and names the fix."""
    try:
        yield
    except DamagedFileError as error:
        raise SentmillError(
            f"{error}. Workers and submitters need the same SENTMILL_STORAGE_URL. If they have it, "
            f"`sentmill jobs resume {job.id}` stages the job's input again; if that fails, submit the job again."
        ) from error
