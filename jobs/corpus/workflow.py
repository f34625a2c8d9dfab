"""A corpus job: a scoring job whose shard steps embed the rows, with a kind's own stages before the merge."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Generic, cast

import pyarrow as pa
from msgspec.structs import asdict

from sentmill.jobs.core.workflow import RedoStepsError, StagedJob, StagingContext
from sentmill.jobs.corpus.payloads import CorpusRequest, SpecT, Stage
from sentmill.jobs.corpus.results import OutputTable
from sentmill.jobs.corpus.stored import DamagedResultsError, StoredResults, fetch_results, open_stored_results
from sentmill.jobs.data import shards
from sentmill.jobs.models.requests import build_request
from sentmill.jobs.scoring.isolation import ScoringContext
from sentmill.jobs.scoring.remote_checks import RemoteOutputCheck
from sentmill.jobs.scoring.results import OutputLimits
from sentmill.jobs.scoring.spec import ScoringSpec
from sentmill.jobs.scoring.staging import stage_rows
from sentmill.jobs.scoring.workflow import ScoringWorkflow, get_output_format
from sentmill.storage.errors import SentmillError
from sentmill.storage.ledger.schema import Job, Step
from sentmill.storage.ledger.steps import StepOutcome
from sentmill.storage.payloads import Destination, StepOutput
from sentmill.storage.remote.connector import Results
from sentmill.storage.tables.formats import is_gzip
from sentmill.storage.tables.writing import write_table
from sentmill.storage.workspace import Workspace


class CorpusWorkflow(ScoringWorkflow, Generic[SpecT]):
    def list_stages(self, spec: SpecT, row_count: int) -> list[Stage]:
        """Return the stages for an input of `row_count` rows. The last one calls `write_results`."""
        raise NotImplementedError

    def extend_request(self, context: ScoringContext, request: CorpusRequest[Any]) -> CorpusRequest[Any]:
        """Return the request that a stage's function receives."""
        return request

    def build_output_table(self, job: Job, stored: StoredResults) -> OutputTable:
        return OutputTable(stored.corpus, stored.last_paths)

    def stage(self, context: StagingContext[ScoringSpec]) -> StagedJob:
        job, spec, valid_count = context.job, cast(SpecT, context.spec), 0
        assert job.destination and job.sources.added_column_count is not None
        limits = OutputLimits(Path(job.destination.name), job.sources.added_column_count)
        remote_check = RemoteOutputCheck(context)

        def check_table(table: pa.Table) -> None:
            nonlocal valid_count
            valid_count += table[shards.ERROR].null_count
            remote_check.check_table(limits.check_table(table))

        staged = stage_rows(replace(context, spec=spec.build_shard_spec()), check_table)
        spec.check_row_count(valid_count)
        *steps, merge = staged.steps
        for stage in self.list_stages(spec, staged.row_count):
            step_count = max(1, -(-staged.row_count // stage.rows_per_step)) if stage.rows_per_step else 0
            positions = range(1, step_count + 1) or [0]
            steps += [Step(name=stage.name, stage=merge.stage, position=position) for position in positions]
            merge.stage += 1
        return replace(staged, steps=[*steps, merge])

    def run_step(self, context: ScoringContext) -> StepOutcome:
        spec, name = cast(SpecT, context.spec), context.step.name
        stages = {stage.name: stage for stage in self.list_stages(spec, context.job.rows_read)}
        if name != "merge" and name not in stages:
            return super().run_step(replace(context, spec=spec.build_shard_spec()))
        steps = context.workspace.ledger.steps.list_for_job(context.job.id)
        try:
            if name in stages:
                return self._run_stage(context, stages[name], steps)
            outcome = super().run_step(context)
            if not outcome.delivered:  # Writing the output has checked every result on the way.
                fetch_results(
                    context.workspace.store, context.job, steps, context.scratch, context.executor.check_alive
                )
            return outcome
        except DamagedResultsError as error:
            raise RedoStepsError(error.step_ids) from error

    @contextmanager
    def open_results(
        self, workspace: Workspace, job: Job, destination: Destination, check: Callable[[], None]
    ) -> Iterator[Results]:
        name, raw_cells = Path(destination.name), self.parse_spec(job).raw_cells or destination.raw_cells
        format = get_output_format(self.parse_spec(job), name)
        with open_stored_results(workspace, job, check) as stored:
            if stored is None:
                raise SentmillError(f"Job {job.id} has not scored all its rows. See `sentmill jobs show {job.id}`.")
            table = self.build_output_table(job, stored).build_stream(check)
            yield Results(table, lambda path: write_table(table, path, format, is_gzip(name), raw_cells))

    def _run_stage(self, context: ScoringContext, stage: Stage, steps: Sequence[Step]) -> StepOutcome:
        store, step, row_count = context.workspace.store, context.step, context.job.rows_read
        start, stop = 0, row_count
        if step.position:  # The ledger's step count decides, so that a later release can change `rows_per_step`.
            step_count = sum(other.name == step.name for other in steps)
            start, stop = (row_count * position // step_count for position in (step.position - 1, step.position))
        earlier_steps = [other for other in steps if other.stage < step.stage]
        rows = None if stage.reads_all_rows else range(start, stop)
        stored = fetch_results(
            store, context.job, earlier_steps, context.scratch, context.executor.check_alive, stage.reads, rows
        )
        request: CorpusRequest[Any] = CorpusRequest(
            **asdict(build_request(context)), shards=stored.shards, results=stored.results, start=start, stop=stop
        )
        request = self.extend_request(context, request)
        result, output = context.executor.call_child(stage.function, request), StepOutput()
        if result.note:
            context.record(result.note)
        if request.output_path.exists():
            output.result = store.move_in(request.output_path, context.build_key("results", ".arrow"))
        return StepOutcome(result.summary, output, metrics=result.metrics)
