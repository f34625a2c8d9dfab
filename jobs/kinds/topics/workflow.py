"""A topics job: a scoring job whose last step also checks the results for drift."""

from pathlib import Path
from tempfile import TemporaryDirectory

from sentmill.jobs.data import shards
from sentmill.jobs.kinds.topics.drift_check import COLUMNS, DriftCheck, describe_abstention, describe_drift
from sentmill.jobs.kinds.topics.spec import TopicsSpec
from sentmill.jobs.models.config import read_model_config
from sentmill.jobs.models.naming import get_existing_models
from sentmill.jobs.models.references import fetch_model_directory
from sentmill.jobs.models.validation_profile import ValidationProfile
from sentmill.jobs.scoring.isolation import ScoringContext
from sentmill.jobs.scoring.staging import list_shard_steps
from sentmill.jobs.scoring.workflow import ScoringWorkflow
from sentmill.storage.ledger.schema import Job
from sentmill.storage.ledger.steps import StepOutcome
from sentmill.storage.records import Json


class TopicsWorkflow(ScoringWorkflow):
    def run_step(self, context: ScoringContext) -> StepOutcome:
        outcome = super().run_step(context)
        if context.step.name == "merge":
            outcome.metrics = outcome.metrics | _measure_results(context)
        return outcome

    def format_summary(self, job: Job, duration: str) -> str:
        return "\n".join([*_describe_results(job.metrics), super().format_summary(job, duration)])


def _describe_results(metrics: Json) -> list[str]:
    lines = [describe_abstention(metrics["abstention"])] if "abstention" in metrics else []
    return [*lines, describe_drift(metrics["drift"])] if "drift" in metrics else lines


def _measure_results(context: ScoringContext) -> Json:
    workspace, spec = context.workspace, context.spec
    assert isinstance(spec, TopicsSpec)
    if spec.topics is not None:
        return {}
    model = get_existing_models(context.job.model)["model"]
    directory = fetch_model_directory(workspace, model, context.plan.models.get("model"))
    if not (profile := ValidationProfile.load(directory)):
        return {}
    check = DriftCheck(spec, read_model_config(directory, model.name), profile)
    for step in list_shard_steps(workspace, context.job):
        context.executor.check_alive()
        assert step.output.result
        with TemporaryDirectory() as scratch:  # A remote store's copies must not accumulate.
            check.add(shards.read_shard(workspace.store.get(step.output.result, Path(scratch)), COLUMNS))
    return check.build_metrics()
