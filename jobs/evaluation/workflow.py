"""An evaluation: one step scores and measures the labeled rows, and with -o a second writes them."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from pathlib import Path

from sentmill.jobs.core.workflow import CheckedInputs, RedoStepsError, StagedJob, StagingContext, StepContext, Workflow
from sentmill.jobs.data.destinations import (
    describe_escaped_cells,
    get_location,
    require_distinct,
    require_earlier_output,
    require_lossless,
)
from sentmill.jobs.data.labels import NO_SEPARATOR, LabelScheme, infer_topic_scheme, match_spellings
from sentmill.jobs.data.ratings import parse_rating
from sentmill.jobs.data.sources import describe_sources
from sentmill.jobs.evaluation.payloads import EVALUATE, EvaluationPlan
from sentmill.jobs.evaluation.spec import SCORING_SPECS, EvaluationSpec
from sentmill.jobs.evaluation.staging import stage_shards, store_labels
from sentmill.jobs.metrics.notes import (
    describe_overlap,
    describe_requirement,
    format_labels,
    format_metrics,
    format_scoring_summary,
)
from sentmill.jobs.models import references
from sentmill.jobs.models.config import ModelConfig
from sentmill.jobs.models.hash_files import read_hashes, write_hashes
from sentmill.jobs.models.naming import check_promotion, format_model_name, get_existing_models, get_models_by_role
from sentmill.jobs.models.requests import build_request
from sentmill.jobs.models.row_hashes import load_row_hashes
from sentmill.jobs.scoring.labeled_rows import LabeledRows, find_columns, read_labeled_tables
from sentmill.jobs.scoring.workflow import deliver_results, get_output_format, open_result_shards
from sentmill.jobs.training.audit import select_valid_examples, select_valid_ratings
from sentmill.jobs.training.overlap import hash_training_files
from sentmill.storage.errors import InputError, SentmillError
from sentmill.storage.ledger.schema import Job, Step
from sentmill.storage.ledger.steps import StepOutcome
from sentmill.storage.payloads import Destination, Sources, StepOutput
from sentmill.storage.records import Json
from sentmill.storage.remote.connector import Results
from sentmill.storage.tables.reading import find_tables
from sentmill.storage.workspace import Workspace

_Context = StepContext[EvaluationSpec, EvaluationPlan]
# A gate needs this many measured rows, if most of its file is training rows.
_MIN_REMAINING_ROWS = 30


class EvaluationWorkflow(Workflow[EvaluationSpec, EvaluationPlan]):
    plan_type = EvaluationPlan

    def check(
        self, workspace: Workspace, spec: EvaluationSpec, inputs: Sequence[Path], output: Path | None
    ) -> CheckedInputs:
        paths = find_tables(inputs, exclude=output)
        requirements = spec.parse_requirements()
        model, model_config = references.resolve_model(workspace, spec.model)
        task = _infer_task(paths[0], spec, model_config)
        scoring_spec = spec.build_scoring_spec(spec.model, model_config, task)
        if output:
            get_output_format(scoring_spec, output)
        for requirement in requirements:
            requirement.validate(task, model_config.is_multi_label, bool(spec.against))
        if spec.promote is not None:
            check_promotion(model, spec.promote)
        if spec.against:
            against, other_model_config = references.resolve_model(workspace, spec.against)
            spec.build_scoring_spec(spec.against, other_model_config, task)
            model.others["against"] = against
        sources = describe_sources(paths, spec.list_other_inputs(), model)
        sources.columns = _choose_columns(paths[0], spec, model_config, task)
        sources.has_source_column = len(paths) > 1 or inputs[0].is_dir()
        return model, sources

    def check_overwrite(
        self, workspace: Workspace, spec: EvaluationSpec, inputs: Sequence[Path], output: Path, sources: Sources
    ) -> None:
        require_distinct(output, map(Path, sources.tables), "one of the labeled files")
        require_lossless(output, sources, spec.skip_rows)
        require_earlier_output(workspace, output, find_tables([path for path in inputs if path.is_dir()]))

    def stage(self, context: StagingContext[EvaluationSpec]) -> StagedJob:
        workspace, job, spec = context.workspace, context.job, context.spec
        model_configs = [
            references.load_model_config(workspace, model) for model in get_models_by_role(job.model).values()
        ]
        model_config = model_configs[0]
        task = _infer_task(Path(next(iter(job.sources.tables))), spec, model_config)
        rows, plan = stage_shards(context, model_configs, task)
        if task == "relatedness":
            examples, rejections, plan.scale = select_valid_ratings(rows, spec.scale, spec.max_errors)
        else:
            labels = _build_label_scheme(spec, model_config, rows, task).parse(rows.cells, known=model_config.labels)
            examples, rejections = select_valid_examples(rows, labels, spec.max_errors)
        notes, test_labels = [], sorted(examples.count_labels())
        if task == "topics":
            for name, config in zip((spec.model, spec.against), model_configs, strict=False):
                notes += _check_labels(str(name), config.labels, test_labels)
        for requirement in spec.parse_requirements():
            requirement.validate_label(test_labels)
        row_count = len(examples) + len(rejections)
        plan.label_error = rejections[-1] if len(rejections) > len(rows.rejections) else ""
        plan.files["labels"] = store_labels(context, examples, row_count)
        file_hashes = hash_training_files(job, spec, SCORING_SPECS[task], (config.metadata for config in model_configs))
        plan.files["file_hashes"] = context.store_file(write_hashes(file_hashes, context.scratch / "hashes"), "hashes")
        steps = [Step(name="evaluate", stage=0, rows=row_count)]
        steps += [Step(name="merge", stage=1)] if job.destination else []
        return StagedJob(steps, plan, row_count, notes)

    def run_step(self, context: _Context) -> StepOutcome:
        is_merge = context.step.name == "merge"
        outcome = _merge(context) if is_merge else _evaluate(context)
        if is_merge or not context.job.destination:
            outcome.failure = _describe_gate_failure(context, context.job.metrics | outcome.metrics, outcome)
            outcome.promote = context.spec.promote
        return outcome

    def open_results(
        self, workspace: Workspace, job: Job, destination: Destination, check: Callable[[], None]
    ) -> AbstractContextManager[Results]:
        plan = self.parse_plan(job)
        if not plan.task or not plan.results:
            raise SentmillError(f"Job {job.id} has not scored its rows. See `sentmill jobs show {job.id}`.")
        scoring_spec = SCORING_SPECS[plan.task](raw_cells=self.parse_spec(job).raw_cells)
        return open_result_shards(workspace, scoring_spec, plan.results, destination, check)

    def format_result(self, job: Job) -> str:
        """Return the metrics, unless the rows are on standard output."""
        remote = job.destination.remote if job.destination else None
        return "" if remote and get_location(remote).is_stream else format_metrics(job.metrics)

    def format_summary(self, job: Job, duration: str) -> str:
        summary = f"Evaluated: {format_scoring_summary(job.counts, job.metrics, duration)}"
        if job.destination:
            summary += f". Wrote {job.destination.path}.{describe_escaped_cells(job.metrics)}"
        return summary


def _evaluate(context: _Context) -> StepOutcome:
    request, job, spec, plan = build_request(context), context.job, context.spec, context.plan
    # Loaded here because the models may still be in training when the job is staged.
    hashes = load_row_hashes(context.workspace, get_existing_models(job.model).values())
    overlap_hashes = hashes.fitted | hashes.seen
    if path := request.files.get("file_hashes"):
        overlap_hashes |= read_hashes(path)
    request.files["overlap_hashes"] = write_hashes(overlap_hashes, context.scratch / "overlap-hashes")
    result = context.executor.call_child(EVALUATE, request)
    metrics, result.counts.rejected = result.metrics, job.rows_read - result.counts.scored
    if spec.against:  # An alias can move, so its version is recorded.
        version = format_model_name(get_models_by_role(job.model)["against"])
        metrics["against"]["model"] = version if "@" in spec.against else spec.against
    if spec.require:
        metrics["requirements"] = [requirement.check(metrics) for requirement in spec.parse_requirements()]
    if metrics["overlap_rows"]:
        context.record(note=describe_overlap(metrics))
    plan.results = [
        context.workspace.store.move_in(path, context.build_key("results", f"-{index}.arrow"))
        for index, path in enumerate(result.result_paths)
    ]
    formatted_metrics = [f"{name} {metrics[name]:.4f}" for name in ("accuracy", "f1", "pearson") if name in metrics]
    return StepOutcome(f"{', '.join(formatted_metrics)}.", StepOutput(result.counts), plan, metrics)


def _merge(context: _Context) -> StepOutcome:
    outcome = deliver_results(context)
    if not outcome.delivered and not all(map(context.workspace.store.is_intact, context.plan.results)):
        raise RedoStepsError([context.workspace.ledger.steps.list_for_job(context.job.id)[0].id])
    return outcome


def _describe_gate_failure(context: _Context, metrics: Json, outcome: StepOutcome) -> str | None:
    """Return the job's error if a requirement is unmet, or if the measured rows cannot support a requirement."""
    job, spec = context.job, context.spec
    reasons = [describe_requirement(entry) for entry in metrics.get("requirements", []) if not entry["is_met"]]
    if spec.require and metrics["all_rows_overlap"]:
        reasons.append("Every row is a training or validation row, so no requirement is met: evaluate on held-out rows")
    elif spec.require and metrics["measured_rows"] < min(_MIN_REMAINING_ROWS, metrics["overlap_rows"]):
        reasons.append(
            f"{metrics['overlap_rows']:,} rows are training or validation rows and only {metrics['measured_rows']:,} "
            f"others remain, so no requirement is met: evaluate on {_MIN_REMAINING_ROWS} or more held-out rows"
        )
    rejected_count = job.counts.rejected + outcome.output.counts.rejected
    if spec.require and rejected_count / job.rows_read > spec.max_errors:
        reasons.append(
            f"{rejected_count:,} of {job.rows_read:,} rows could not be measured, more than --max-errors allows "
            f"({spec.max_errors:.4g}), so no requirement is met"
        )
    if reasons and spec.promote is not None:
        reasons.append(f"The alias {spec.promote} is unchanged")
    return f"{'. '.join(reasons)}." if reasons else None


def _check_labels(model: str, model_labels: list[str], test_labels: list[str]) -> list[str]:
    """Return a warning for the `test_labels` that `model` lacks. Raise `InputError` if it lacks them all."""
    known = set(match_spellings(model_labels, test_labels))
    unknown = [label for label in test_labels if label not in known]
    if not unknown:
        return []
    if len(unknown) == len(test_labels):
        raise InputError(
            f"{model} knows none of the labels {format_labels(unknown)}; its own are such as {model_labels[0]!r}. "
            "Check --label, or name numeric labels with --label-names."
        )
    return [f"Warning: {model} does not know these labels, so their rows count as wrong: {format_labels(unknown)}."]


def _infer_task(path: Path, spec: EvaluationSpec, model_config: ModelConfig) -> str:
    """Return the task. For a third-party cross-encoder, fractional ratings select relatedness over relevance."""
    task = spec.infer_task(model_config)
    if task == "relevance" and not model_config.task and len(model_config.labels) == 1 and spec.positive is None:
        with suppress(InputError):
            columns = _choose_columns(path, spec, model_config, "relatedness")
            tables = read_labeled_tables([path], spec, SCORING_SPECS[task], columns)
            if any((parse_rating(cell) or 0) % 1 for _, cells in tables for cell in cells):
                return "relatedness"
    return task


def _choose_columns(path: Path, spec: EvaluationSpec, model_config: ModelConfig, task: str) -> tuple[list[str], str]:
    """Return the text and label columns, preferring those that the model was trained on."""
    if model_config.task:
        trained = model_config.metadata
        column_options = {
            "text": spec.text or trained["text_columns"],
            "label": spec.label or trained.get("label_column"),
        }
        with suppress(InputError):
            return find_columns(
                path, spec.model_copy(update=column_options), SCORING_SPECS[task], is_rated=task == "relatedness"
            )
    return find_columns(path, spec, SCORING_SPECS[task], is_rated=task == "relatedness")


def _build_label_scheme(spec: EvaluationSpec, model_config: ModelConfig, rows: LabeledRows, task: str) -> LabelScheme:
    """Return the model's training label scheme, with the options in `spec` overriding it."""
    trained = LabelScheme(**model_config.metadata.get("scheme", {}))
    if task == "relevance":
        return LabelScheme(pairs=True, positive=spec.positive or trained.positive)
    scheme = infer_topic_scheme(rows.cells, spec.label_separator or trained.separator, spec.label_names)
    if scheme.multi_label and not model_config.is_multi_label:
        raise InputError(
            f"{spec.model} gives one topic to a text, but these rows have lists of labels. "
            f"Evaluate a multi-label model, or pass --label-separator {NO_SEPARATOR}."
        )
    return replace(scheme, names=scheme.names or trained.names, multi_label=model_config.is_multi_label)
