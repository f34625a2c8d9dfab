"""A scoring job: the steps of --reuse, one step to prepare, one for each shard, and one to merge."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from msgspec.structs import asdict

from sentmill.jobs.core.calls import ChildFunction
from sentmill.jobs.core.progress import ChildCrashError
from sentmill.jobs.core.workflow import CheckedInputs, RedoStepsError, StagedJob, StagingContext, StepContext, Workflow
from sentmill.jobs.data.destinations import (
    describe_escaped_cells,
    require_distinct,
    require_earlier_output,
    require_lossless,
    require_rewritable,
)
from sentmill.jobs.data.sources import describe_sources
from sentmill.jobs.metrics.notes import format_scoring_summary
from sentmill.jobs.models import references
from sentmill.jobs.models.requests import build_request
from sentmill.jobs.scoring.isolation import ScoringContext, isolate_fatal_rows
from sentmill.jobs.scoring.payloads import (
    PREPARE,
    SCORE_SHARD,
    PrecisionCheck,
    ScoringPlan,
    ScoringRequest,
    ScoringResult,
)
from sentmill.jobs.scoring.remote_checks import RemoteOutputCheck
from sentmill.jobs.scoring.results import MAX_ADDED_COLUMN_COUNT, OutputLimits, merge_result_shards
from sentmill.jobs.scoring.reuse import steps as reuse
from sentmill.jobs.scoring.spec import ScoringSpec
from sentmill.jobs.scoring.staging import list_shard_steps, stage_rows
from sentmill.jobs.scoring.trained_columns import check_first_rows, choose_text_option
from sentmill.storage.errors import InputError, SentmillError
from sentmill.storage.ledger.schema import Job, Step, StepState
from sentmill.storage.ledger.steps import StepOutcome
from sentmill.storage.parallel import map_in_threads
from sentmill.storage.payloads import Artifact, AwaitedModel, Destination, Sources
from sentmill.storage.records import Json, from_json, to_json
from sentmill.storage.remote.connector import Results
from sentmill.storage.tables.formats import Format, get_format, is_gzip
from sentmill.storage.tables.reading import find_tables
from sentmill.storage.tables.writing import write_table
from sentmill.storage.workspace import Workspace


class ScoringWorkflow(Workflow[ScoringSpec, ScoringPlan]):
    plan_type = ScoringPlan

    def check(
        self, workspace: Workspace, spec: ScoringSpec, inputs: Sequence[Path], output: Path | None
    ) -> CheckedInputs:
        assert output
        output_format = get_output_format(spec, output)
        paths = self.list_tables(inputs, output)
        may_use_trained_columns = not spec.text and "model" in spec.model_fields_set
        if not may_use_trained_columns:  # Before a model is downloaded.
            check_first_rows(spec, paths[0])
        spec.build_reference_table()
        model, model_config = references.resolve_model(workspace, spec.model)
        spec.check_model(model_config)
        if output.exists() and not isinstance(model, AwaitedModel):
            require_distinct(output, model_config.list_files(), "one of the model's files")
        if output_format == Format.XLSX:
            from sentmill.storage.tables.sheet_writing import check_added_cells  # XlsxWriter is slow to import.

            check_added_cells(spec.get_longest_added_cells(model_config))
        sources = describe_sources(paths, spec.list_other_inputs(), model)
        sources.has_source_column = len(paths) > 1 or inputs[0].is_dir()
        sources.added_column_count = len(spec.build_output_schema(model_config))
        if may_use_trained_columns:
            sources.chosen_options = choose_text_option(spec, model_config, paths[0])
        return model, sources

    def list_tables(self, inputs: Sequence[Path], output: Path) -> list[Path]:
        """Return the files of `inputs`, in the order in which the job reads them."""
        return find_tables(inputs, exclude=output)

    def check_overwrite(
        self, workspace: Workspace, spec: ScoringSpec, inputs: Sequence[Path], output: Path, sources: Sources
    ) -> None:
        require_lossless(output, sources, spec.skip_rows)
        require_rewritable(output, sources, spec.model_dump())
        require_earlier_output(workspace, output, find_tables([path for path in inputs if path.is_dir()]))

    def stage(self, context: StagingContext[ScoringSpec]) -> StagedJob:
        job = context.job
        assert job.destination
        added_column_count = job.sources.added_column_count or MAX_ADDED_COLUMN_COUNT
        limits = OutputLimits(Path(job.destination.name), added_column_count, context.spec.get_quotation_overhead())
        remote_check = RemoteOutputCheck(context)
        return stage_rows(context, lambda staged: remote_check.check_table(limits.check_table(staged)))

    def format_summary(self, job: Job, duration: str) -> str:
        assert job.destination
        summary, hint = format_scoring_summary(job.counts, job.metrics, duration), describe_escaped_cells(job.metrics)
        return f"Wrote {job.destination.path}: {summary}{hint and '.'}{hint}"

    def run_step(self, context: ScoringContext) -> StepOutcome:
        steps = {"reuse": reuse.copy_reusable_results, "prepare": _prepare, "shard": _score_shard, "merge": _merge}
        return steps[context.step.name](context)

    def open_results(
        self, workspace: Workspace, job: Job, destination: Destination, check: Callable[[], None]
    ) -> AbstractContextManager[Results]:
        steps = list_shard_steps(workspace, job)
        results = [step.output.result for step in steps if step.state == StepState.DONE and step.output.result]
        if not steps or len(results) < len(steps):
            raise SentmillError(f"Job {job.id} has not scored all its rows. See `sentmill jobs show {job.id}`.")
        return open_result_shards(workspace, self.parse_spec(job), results, destination, check)


@contextmanager
def open_result_shards(
    workspace: Workspace,
    spec: ScoringSpec,
    results: Sequence[Artifact],
    destination: Destination,
    check: Callable[[], None],
) -> Iterator[Results]:
    name, raw_cells = Path(destination.name), spec.raw_cells or destination.raw_cells
    format = get_output_format(spec, name)
    with TemporaryDirectory() as scratch:
        store, shard_paths = workspace.store, []
        for shard_path in map_in_threads(lambda result: store.get(result, Path(scratch)), results):
            check()
            shard_paths.append(shard_path)
        table = merge_result_shards(shard_paths, format == Format.NUMPY, check)
        yield Results(table, lambda path: write_table(table, path, format, is_gzip(name), raw_cells))


def deliver_results(context: StepContext[Any, Any]) -> StepOutcome:
    """Write the job's output, if this process is its writer. After an error the results stay in the store."""
    try:
        if written := context.executor.deliver_output():
            summary = f"wrote {written.path}.{describe_escaped_cells(written.metrics)}"
            return StepOutcome(summary, delivered=written.checksum, metrics=written.metrics)
    except SentmillError as error:
        return StepOutcome(str(error))
    return StepOutcome(f"all {context.job.rows_read:,} rows are stored.")


def _prepare(context: ScoringContext) -> StepOutcome:
    if context.plan.remaining_rows:
        reuse.sample_remaining_rows(context)
    request, result, metrics = _call_scorer(context, PREPARE, "sample")
    plan, check = context.plan, result.check
    plan.fatal_in_sample = request.fatal_rows["sample"]
    if request.output_path.exists():
        plan.files["precomputed"] = context.store_file(request.output_path, "precomputed.npz")
    summary = f"chose {check.engine} on {result.hardware}; agreement with fp32: {check.agreement or 'exact'}."
    return StepOutcome(summary, plan=plan, metrics=metrics)


def _score_shard(context: ScoringContext) -> StepOutcome:
    request, result, metrics = _call_scorer(context, SCORE_SHARD, "shard")
    context.executor.release_child()
    output = result.output
    summary = f"scored {output.counts.scored:,} rows with {output.engine}"
    summary += f", {result.rescored_count:,} of them rescored at a higher precision"
    if output.drafted_count:
        summary += f" and {output.drafted_count:,} by the draft"
    if output.counts.reused:
        summary += f"; reused the results of {output.counts.reused:,}"
    if output.counts.rejected:
        summary += f"; rejected {output.counts.rejected:,}, the first because: {output.first_error}"
    output.result = context.workspace.store.move_in(request.output_path, context.build_key("results", ".arrow"))
    return StepOutcome(f"{summary}.", output, metrics=metrics)


def _merge(context: ScoringContext) -> StepOutcome:
    workspace, job = context.workspace, context.job
    steps = list_shard_steps(workspace, job)
    outcome = deliver_results(context)
    # Writing the output has checked every result on the way.
    if not outcome.delivered and (damaged := _find_damaged_steps(context, steps)):
        raise RedoStepsError(damaged)
    if drafted_count := sum(step.output.drafted_count for step in steps):
        outcome.metrics = outcome.metrics | {"drafted_fraction": round(drafted_count / job.counts.scored, 4)}
    rejected, max_errors = job.counts.rejected, context.spec.max_errors
    if rejected and rejected / job.rows_read > max_errors:
        example = next(step.output.first_error for step in steps if step.output.first_error)
        outcome.failure = (
            f"{rejected:,} of {job.rows_read:,} rows were rejected, more than --max-errors allows ({max_errors:.4g}). "
            f"The first: {example}. The output holds every row, with the reasons in its error column."
        )
    return outcome


def _find_damaged_steps(context: ScoringContext, steps: Sequence[Step]) -> list[int]:
    def is_intact(step: Step) -> bool:
        context.executor.check_alive()
        return step.output.result is not None and context.workspace.store.is_intact(step.output.result)

    return [step.id for step, intact in zip(steps, map_in_threads(is_intact, steps), strict=True) if not intact]


def _call_scorer(
    context: ScoringContext, function: ChildFunction[ScoringRequest, ScoringResult], file_name: str
) -> tuple[ScoringRequest, ScoringResult, Json]:
    """Run `function` on the rows of `file_name`. Return the request with its `fatal_rows`, the result and metrics."""
    request = ScoringRequest(
        **asdict(build_request(context)),
        row_count=reuse.count_rows_to_compute(context),
        checks=from_json(context.job.metrics.get("checks", {}), dict[str, PrecisionCheck]),
        fatal_rows={"sample": context.plan.fatal_in_sample, "shard": {}} | context.step.output.fatal_rows,
        file_name=file_name,
    )
    if file_name == "shard":
        request.files |= reuse.fetch_reused_results(context)
    try:
        result = context.executor.call_child(function, request)
    except ChildCrashError:
        if context.step.attempts == 1 and not request.fatal_rows[file_name]:  # The first crash may be transient.
            raise
        isolate_fatal_rows(context, request)
        result = context.executor.call_child(function, request)
    return request, result, {"checks": {result.hardware: to_json(result.check)}}


def get_output_format(spec: ScoringSpec, output: Path) -> Format:
    format = get_format(output)
    if format is None or format not in spec.formats:
        extensions = ", ".join(f".{format}" for format in spec.formats)
        raise InputError(
            f"This job cannot write {output.name}. Use one of the extensions {extensions}, plus optional .gz."
        )
    return format
