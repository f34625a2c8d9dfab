"""Split a job's rows into stored shards, and keep a uniform sample of them."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sentmill.jobs.core.workflow import StagedJob, StagingContext
from sentmill.jobs.data import shards
from sentmill.jobs.models import references
from sentmill.jobs.scoring.language import require_english
from sentmill.jobs.scoring.payloads import ScoringPlan
from sentmill.jobs.scoring.reuse.parameters import describe_parameters
from sentmill.jobs.scoring.rows import RowReader
from sentmill.jobs.scoring.sampling import SAMPLE_ROWS, Sampler, count_text_bytes, has_draft_rows
from sentmill.jobs.scoring.shard_sizing import ShardLimits, choose_shard_limits, runs_on_gpu
from sentmill.jobs.scoring.spec import ScoringSpec
from sentmill.storage.artifacts import Store
from sentmill.storage.errors import SentmillError
from sentmill.storage.ledger.schema import Job, Step
from sentmill.storage.payloads import Artifact
from sentmill.storage.workspace import Workspace

# Wide rows end a shard sooner, to bound its memory.
_MAX_SHARD_BYTES = 48 << 20
# The limits of one reuse step, which holds its rows' hashes in memory and has a file open for each shard.
_MAX_REUSE_ROWS, _MAX_REUSE_SHARDS = 1 << 21, 128


def stage_rows(context: StagingContext[ScoringSpec], check_table: Callable[[pa.Table], object]) -> StagedJob:
    """Store the job's shards. `check_table` receives each table, and raises to reject the input.

    A job that was staged before keeps its shard boundaries, whatever the hardware and the sizing rules are now.
    """
    workspace, job, spec = context.workspace, context.job, context.spec
    recorded_steps = list_shard_steps(workspace, job)
    model_config, on_gpu = references.load_model_config(workspace, job.model), runs_on_gpu(workspace, job)
    limits = choose_shard_limits(spec, model_config, on_gpu)
    # A GPU scores a row in about the time that a draft needs on the CPU.
    allows_draft = spec.allows_draft(model_config) and not on_gpu
    reader = RowReader(spec)
    row_counts = [step.rows for step in recorded_steps]
    with ShardWriter(
        workspace.store, context.prefix, context.scratch, limits, context.report_progress, row_counts, allows_draft
    ) as writer:
        for path, source in job.sources.tables.items():
            for table in reader.read(Path(path), source if job.sources.has_source_column else None):
                check_table(table)
                writer.add(table)
        files = {"sample": writer.close()}
    if not recorded_steps and spec.requires_english():
        require_english(job, shards.get_inputs(writer.sample[:SAMPLE_ROWS]), hint=spec.multilingual_hint)
    if (reference := spec.build_reference_table()) is not None:
        files["reference"] = writer.put(reference, "reference")
    plan = ScoringPlan(files=files, text_bytes=writer.text_bytes, text_columns=reader.text_columns)
    plan.text_fields, plan.allows_draft = reader.list_text_fields(), allows_draft
    plan.result_parameters = describe_parameters(job, spec, files.get("reference"))
    if spec.reuse:
        plan.reuse_bounds = _group_shards([rows for _, rows in writer.shards])
    else:
        plan.has_draft_sample = has_draft_rows(writer.sample)
    reuse_steps = [Step(name="reuse", stage=0, position=position) for position in range(1, len(plan.reuse_bounds))]
    prepare_stage = 1 if reuse_steps else 0
    shard_steps = [
        Step(name="shard", stage=prepare_stage + 1, position=position, rows=rows, input={"shard": artifact})
        for position, (artifact, rows) in enumerate(writer.shards, start=1)
    ]
    if recorded_steps:
        if row_counts != [step.rows for step in shard_steps]:
            raise SentmillError(f"The input of job {job.id} no longer gives the same rows. Submit the job again.")
        # Another version of Sentmill or Arrow may have encoded the same rows as other bytes.
        inputs = {recorded.id: step.input for recorded, step in zip(recorded_steps, shard_steps, strict=True)}
        workspace.ledger.jobs.record_restaged(job.id, files, inputs)
    prepare_step, merge_step = Step(name="prepare", stage=prepare_stage), Step(name="merge", stage=prepare_stage + 2)
    return StagedJob([*reuse_steps, prepare_step, *shard_steps, merge_step], plan, writer.rows)


def _group_shards(row_counts: Sequence[int]) -> list[int]:
    """Return the index of each reuse step's first shard, followed by the shard count."""
    bounds, group_rows = [0], 0
    for index, row_count in enumerate(row_counts):
        if index and (group_rows + row_count > _MAX_REUSE_ROWS or index - bounds[-1] == _MAX_REUSE_SHARDS):
            bounds.append(index)
            group_rows = 0
        group_rows += row_count
    return [*bounds, len(row_counts)]


def list_shard_steps(workspace: Workspace, job: Job) -> list[Step]:
    return [step for step in workspace.ledger.steps.list_for_job(job.id) if step.name == "shard"]


class ShardWriter:
    """A context manager. One shard is stored in a background thread while the rows of the next are added."""

    def __init__(
        self,
        store: Store,
        prefix: str,
        scratch: Path,
        limits: ShardLimits,
        progress: Callable[[int], None],
        row_counts: Sequence[int] = (),
        allows_draft: bool = False,
    ) -> None:
        """`row_counts` gives the size of each shard, and overrides `limits`. `allows_draft` enlarges the sample."""
        self._store, self._prefix, self._scratch = store, prefix, scratch
        self._limits, self._row_counts = limits, row_counts
        self._report_progress = progress
        self._executor = ThreadPoolExecutor(1)
        self._in_flight: tuple[Future[Artifact], int] | None = None
        self._shard_count = 0
        self._pending: pa.Table | None = None
        self._pending_text_bytes = np.zeros(0, np.int64)
        self._sampler = Sampler(allows_draft)
        # Each stored shard, with its number of rows.
        self.shards: list[tuple[Artifact, int]] = []
        self.rows = 0
        self.text_bytes = 0

    def __enter__(self) -> "ShardWriter":
        return self

    def __exit__(self, *_: object) -> None:
        """Wait for the thread, so that nothing is written after a failed job's files are removed."""
        self._executor.shutdown()

    def add(self, table: pa.Table) -> None:
        text_bytes = count_text_bytes(table)
        if self._pending is not None:
            try:
                table = pa.concat_tables([self._pending, table], promote_options="default")
                text_bytes = np.concatenate([self._pending_text_bytes, text_bytes])
            except pa.ArrowException:  # A column's type differs between files; each type keeps to its own shards.
                self._write_shard(self._pending, self._pending_text_bytes)
        while (end := self._find_shard_end(table, text_bytes)) < table.num_rows:
            self._write_shard(table.slice(0, end), text_bytes[:end])
            table, text_bytes = table.slice(end), text_bytes[end:]
        self._pending, self._pending_text_bytes = table, text_bytes

    def close(self) -> Artifact:
        """Store the last shard, which for an empty input carries only its columns. Return the sample, shuffled."""
        empty = pa.table({shards.ERROR: pa.array([], pa.string())})
        self._write_shard(self._pending if self._pending is not None else empty, self._pending_text_bytes)
        self._wait_until_stored()
        return self.put(self.sample, "sample")

    @property
    def sample(self) -> pa.Table:
        return self._sampler.get_sample(self.rows)

    def put(self, table: pa.Table, name: str) -> Artifact:
        path = shards.write_shard(table, self._scratch / "staged.arrow")
        return self._store.move_in(path, f"{self._prefix}/{name}.arrow")

    def _find_shard_end(self, table: pa.Table, text_bytes: NDArray[np.int64]) -> int:
        if self._shard_count < len(self._row_counts):
            return self._row_counts[self._shard_count]
        limits = self._limits
        end = min(limits.max_rows, max(limits.first_rows, self.rows))
        if text_bytes[:end].sum() >= limits.text_bytes:
            end = int(np.searchsorted(text_bytes[:end].cumsum(), limits.text_bytes))
        return max(1, min(end, _MAX_SHARD_BYTES * table.num_rows // max(table.nbytes, 1)))

    def _write_shard(self, shard: pa.Table, text_bytes: NDArray[np.int64]) -> None:
        self._wait_until_stored()
        self._shard_count += 1
        self._in_flight = self._executor.submit(self.put, shard, f"shard-{self._shard_count}"), shard.num_rows
        self.rows += shard.num_rows
        self.text_bytes += int(text_bytes.sum())
        self._sampler.add_rows(shard, np.flatnonzero(shard[shards.ERROR].is_null().to_numpy()))
        self._report_progress(self.rows)

    def _wait_until_stored(self) -> None:
        if self._in_flight:
            future, row_count = self._in_flight
            self.shards.append((future.result(), row_count))
            self._in_flight = None
