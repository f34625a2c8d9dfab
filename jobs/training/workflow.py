"""The workflow of every job that produces a model: an optional step that prepares data, and one that builds it."""

import secrets
from pathlib import Path
from typing import Any, TypeVar, get_args

from sentmill.jobs.core.calls import ChildFunction, StepRequest
from sentmill.jobs.core.progress import (
    BatchTooLargeError,
    CheckpointSaved,
    ChildCrashError,
    Event,
    GraphCaptureError,
    Note,
)
from sentmill.jobs.core.workflow import StepContext, Workflow
from sentmill.jobs.data.examples import Examples
from sentmill.jobs.data.splitting import hash_row
from sentmill.jobs.metrics.baseline import describe_baseline_failure
from sentmill.jobs.metrics.notes import format_metrics, select_scalar_metrics
from sentmill.jobs.models import registry
from sentmill.jobs.models.config import ModelConfig, read_model_config
from sentmill.jobs.models.naming import format_model_name, get_existing_models
from sentmill.jobs.models.requests import build_request
from sentmill.jobs.models.row_hashes import RowHashes, attach_row_hashes, load_row_hashes
from sentmill.jobs.training.model_card import render_model_card
from sentmill.jobs.training.payloads import BuiltModel, ModelPlan, PreparedData
from sentmill.jobs.training.spec import LoopSpec, ModelSpec
from sentmill.storage.errors import DamagedFileError
from sentmill.storage.ledger.schema import Job
from sentmill.storage.ledger.steps import NewModel, StepOutcome
from sentmill.storage.payloads import RowCounts, StepOutput
from sentmill.storage.records import Json

SpecT = TypeVar("SpecT", bound=ModelSpec)
PlanT = TypeVar("PlanT", bound=ModelPlan)


class ModelWorkflow(Workflow[SpecT, PlanT]):
    # Runs as stage 0, if it is set.
    prepare_function: ChildFunction[Any, PreparedData] | None = None
    # Runs in every rank, with checkpoints, if the spec is a `LoopSpec`.
    build_function: ChildFunction[StepRequest[SpecT, PlanT], BuiltModel]
    prints_metrics = False

    def run_step(self, context: StepContext[SpecT, PlanT]) -> StepOutcome:
        request, plan = self.build_request(context), context.plan
        if self.prepare_function and context.step.stage == 0:
            prepared = context.executor.call_child(self.prepare_function, request)
            plan.files |= {name: context.store_file(path, name) for name, path in prepared.files.items()}
            plan.data |= prepared.data
            output = StepOutput(prepared.counts)
            return StepOutcome(prepared.summary, output, plan, {"data": prepared.data}, notable=True)
        built = self.build_model(context, request)
        for note in built.notes:
            context.record(note)
        counts = RowCounts(scored=built.row_count or context.job.rows_read - context.job.counts.rejected)
        failure = _check_baseline(context.job, built.metrics)
        return StepOutcome(
            built.summary or "finished.",
            StepOutput(counts),
            metrics=built.metrics,
            model=None if failure else self.store_model(context, request.output_path, built),
            notable=bool(built.summary),
            failure=failure,
        )

    def build_request(self, context: StepContext[SpecT, PlanT]) -> StepRequest[SpecT, PlanT]:
        return build_request(context)

    def build_model(self, context: StepContext[SpecT, PlanT], request: StepRequest[SpecT, PlanT]) -> BuiltModel:
        """Retry with half the micro-batch size if a GPU runs out of memory, and eagerly if graph capture fails."""
        if not isinstance(spec := context.spec, LoopSpec):
            return context.executor.call_child(self.build_function, request)
        checkpoints, rank_count = _CheckpointStore(context), spec.gpus or spec.processes or 1
        files, request.micro_batch_size = request.files, context.job.metrics.get("rows_at_once")
        while True:
            request.files = files | checkpoints.fetch_latest()
            request.rendezvous_path = context.scratch / f"rendezvous-{secrets.token_hex(4)}"
            try:
                return context.executor.call_child(self.build_function, request, checkpoints.handle_event, rank_count)
            except BatchTooLargeError as error:
                request.micro_batch_size = rows = (error.rows + 1) // 2
                note = (
                    f"CUDA out of memory at micro-batch size {error.rows:,}. "
                    f"Retrying with {rows:,} and gradient accumulation."
                )
            except ChildCrashError as error:
                if not str(error).startswith(GraphCaptureError.__name__):
                    raise
                request.micro_batch_size = rows = spec.batch_size  # Any micro-batch size selects eager execution.
                note = f"Retrying without CUDA graphs after {error}"
            context.record(note, metrics={"rows_at_once": rows})

    def store_model(self, context: StepContext[SpecT, PlanT], directory: Path, built: BuiltModel) -> NewModel:
        job, name = context.job, context.spec.name
        model_config = read_model_config(directory, name)
        parents = [format_model_name(job.model), *job.model.parents] if job.model else []
        if job.model and (base := job.model.others.get("base")):  # The initial weights, if not those of `job.model`.
            parents.insert(0, format_model_name(base))
        origin = {"base": parents[0] if parents else "", "parents": parents, "job": job.id}
        card = registry.describe_model(model_config) | origin | self.describe_build(context, built)
        (directory / "README.md").write_text(self.render_card(name, model_config, card), encoding="utf-8")
        files = registry.store_model(context.workspace, model_config, job.id)
        return NewModel(name, attach_row_hashes(context.workspace, files, _collect_row_hashes(context, built)), card)

    def describe_build(self, context: StepContext[SpecT, PlanT], built: BuiltModel) -> Json:
        """Return the job's entries of the model card, without the user's paths or the rows that diagnostics quote."""
        fields = self.spec_class.model_fields.items()
        path_options = {name for name, field in fields if Path in (field.annotation, *get_args(field.annotation))}
        options = context.job.spec | context.job.sources.chosen_options
        return {
            "data": context.job.metrics.get("data", {}) | context.plan.data,
            "parameters": {name: value for name, value in options.items() if name not in path_options},
            "metrics": {name: value for name, value in built.metrics.items() if name != "diagnostics"},
        }

    def render_card(self, name: str, model_config: ModelConfig, card: Json) -> str:
        return render_model_card(name, model_config, card)

    def format_result(self, job: Job) -> str:
        return format_metrics(job.metrics) if self.prints_metrics and select_scalar_metrics(job.metrics) else ""

    def format_summary(self, job: Job, duration: str) -> str:
        summary = f"Registered {job.plan.registered_model} in {duration}."
        if self.prints_metrics and select_scalar_metrics(job.metrics):
            summary += f" Its metrics are from {self.parse_plan(job).data_summary.valid_rows:,} validation rows."
        return summary


class _CheckpointStore:
    def __init__(self, context: StepContext[Any, Any]) -> None:
        self._context, self._store, self._latest = context, context.workspace.store, context.step.output

    def fetch_latest(self) -> dict[str, Path]:
        if not self._latest.checkpoint:
            return {}
        try:
            path = self._store.get(self._latest.checkpoint, self._context.scratch)
        except DamagedFileError as error:
            self._context.record(f"Restarting from step 0, as {error}.")
            return {}
        self._context.record(f"Resuming from the checkpoint at step {self._latest.checkpoint_step:,}.")
        return {"checkpoint": path}

    def handle_event(self, event: Event) -> None:
        if isinstance(event, Note):
            self._context.record(event.text, metrics=event.metrics)
        elif isinstance(event, CheckpointSaved):
            # The previous checkpoint is removed only after this one is recorded, so one is always complete.
            previous, checkpoint = self._latest.checkpoint, self._context.store_file(event.path, event.path.name)
            self._latest = StepOutput(checkpoint=checkpoint, checkpoint_step=event.step)
            self._context.record(output=self._latest)
            event.path.unlink()
            if previous and previous.key != checkpoint.key:
                self._store.remove(previous.key)


def _check_baseline(job: Job, metrics: Json) -> str | None:
    """Return the job's error if `metrics` do not beat the baseline. A stored spec without the option has no check."""
    if job.spec.get("skip_baseline_check", True) or not (reason := describe_baseline_failure(metrics)):
        return None
    return (
        f"The model does not beat the baseline on its validation rows: {reason}. It was not registered. Check that "
        "each label belongs to the text in its row, add rows or epochs, or pass --skip-baseline-check to keep it."
    )


def _collect_row_hashes(context: StepContext[Any, PlanT], built: BuiltModel) -> RowHashes:
    """Return the row hashes of the parent models, with those of the job's training and validation rows."""
    models = get_existing_models(context.job.model)
    hashes = load_row_hashes(context.workspace, (model for role, model in models.items() if role != "augment"))
    for split in ("train", "valid", "unlabeled") if context.plan.text_columns else ():
        if artifact := context.plan.files.get(split):
            examples = Examples.load(context.workspace.store.get(artifact, context.scratch))
            hashes.add(set(map(hash_row, examples.inputs)), any(examples.labels), split == "train" or built.is_refitted)
    return hashes
