"""The reuse step, and what the later steps take from it."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import pyarrow as pa

from sentmill.jobs.data import shards
from sentmill.jobs.models.requests import explain_damaged_files
from sentmill.jobs.scoring.isolation import ScoringContext
from sentmill.jobs.scoring.payloads import REUSED_ROW, RemainingRows
from sentmill.jobs.scoring.reuse.hashes import PendingRows, hash_texts
from sentmill.jobs.scoring.reuse.source_jobs import iterate_source_shards
from sentmill.jobs.scoring.sampling import Sampler, count_text_bytes, has_draft_rows
from sentmill.jobs.scoring.staging import list_shard_steps
from sentmill.storage.errors import DamagedFileError
from sentmill.storage.ledger.steps import StepOutcome
from sentmill.storage.payloads import Artifact, RowCounts, StepOutput


def copy_reusable_results(context: ScoringContext) -> StepOutcome:
    """Store the results that other jobs have for a group of shards, and a sample of the remaining rows."""
    plan, store, position = context.plan, context.workspace.store, context.step.position
    steps = list_shard_steps(context.workspace, context.job)[slice(*plan.reuse_bounds[position - 1 : position + 1])]
    with explain_damaged_files(context.job):
        shard_paths = [store.get(step.input["shard"], context.scratch) for step in steps]
    offsets = np.cumsum([0, *(step.rows for step in steps)])
    pending = PendingRows(np.concatenate([hash_texts(shards.read_shard(path)) for path in shard_paths]))
    valid_count = pending.count

    for index, path in _copy_matches(context, pending, offsets.tolist()).items():
        context.executor.check_alive()
        plan.reused_results[str(steps[index].position)] = _move_to_store(context, path)
    sampler, text_bytes = Sampler(plan.allows_draft, seed=position), 0
    for path, is_pending in zip(shard_paths, np.split(pending.is_pending, offsets[1:-1]), strict=True):
        sampler.add_rows(shard := shards.read_shard(path), np.flatnonzero(is_pending))
        text_bytes += int(count_text_bytes(shard)[is_pending].sum())
    sample = _store_sample(context, sampler.get_sample(context.job.rows_read))
    plan.remaining_rows[str(position)] = RemainingRows(pending.count, text_bytes, sample)
    summary = f"found stored results for {valid_count - pending.count:,} of {valid_count:,} rows."
    return StepOutcome(summary, StepOutput(RowCounts(reused=0)), plan=plan)


def sample_remaining_rows(context: ScoringContext) -> None:
    """Change `context.plan`, so that the precision and the draft are chosen for the rows that must be computed."""
    plan, sampler = context.plan, Sampler(context.plan.allows_draft)
    for remaining in plan.remaining_rows.values():
        with suppress(DamagedFileError):  # A smaller sample only makes the job choose a higher precision.
            sampler.add_sample(shards.read_shard(context.workspace.store.get(remaining.sample, context.scratch)))
    sample = sampler.get_sample(count_rows_to_compute(context))
    plan.files["sample"], plan.has_draft_sample = _store_sample(context, sample), has_draft_rows(sample)
    plan.text_bytes = sum(remaining.text_bytes for remaining in plan.remaining_rows.values())


def count_rows_to_compute(context: ScoringContext) -> int:
    remaining_rows = context.plan.remaining_rows.values()
    return sum(remaining.row_count for remaining in remaining_rows) if remaining_rows else context.job.rows_read


def fetch_reused_results(context: ScoringContext) -> dict[str, Path]:
    """Return the request's extra files for a shard. If they are damaged, the shard's rows are computed."""
    with suppress(DamagedFileError):
        if artifact := context.plan.reused_results.get(str(context.step.position)):
            return {"reused": context.workspace.store.get(artifact, context.scratch)}
    return {}


def _copy_matches(context: ScoringContext, pending: PendingRows, offsets: Sequence[int]) -> dict[int, Path]:
    """Read each source shard at most once, and append its matching results to a file for each shard of the group."""
    paths: dict[int, Path] = {}
    writers: dict[int, pa.RecordBatchStreamWriter] = {}
    with ExitStack() as stack:
        for source in iterate_source_shards(context) if pending.count else ():
            context.executor.check_alive()
            rows, source_rows = pending.find_matches(source.hashes)
            if not len(rows) or (results := source.read_results()) is None:
                continue
            results, bounds = results.drop_columns(shards.ERROR), rows.searchsorted(offsets)
            for index in np.flatnonzero(np.diff(bounds)).tolist():
                span = slice(bounds[index], bounds[index + 1])
                matches = results.take(source_rows[span]).append_column(REUSED_ROW, [rows[span] - offsets[index]])
                if index not in writers:
                    paths[index] = context.scratch / f"reused-{index}"
                    writers[index] = stack.enter_context(shards.open_shard_writer(paths[index], matches.schema))
                writers[index].write_table(matches)
            pending.remove(rows)
            if not pending.count:
                break
    return paths


def _store_sample(context: ScoringContext, sample: pa.Table) -> Artifact:
    return _move_to_store(context, shards.write_shard(sample, context.scratch / "sample"))


def _move_to_store(context: ScoringContext, path: Path) -> Artifact:
    return context.workspace.store.move_in(path, context.build_key("staged", f"-{path.name}.arrow"))
