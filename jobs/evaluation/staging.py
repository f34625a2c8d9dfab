"""Store the labeled rows as shards, in one pass that keeps only their labels in memory."""

from dataclasses import replace
from pathlib import Path
from typing import cast

import pyarrow as pa

from sentmill.jobs.core.workflow import StagingContext
from sentmill.jobs.data import shards
from sentmill.jobs.data.examples import Examples
from sentmill.jobs.evaluation.payloads import EvaluationPlan
from sentmill.jobs.evaluation.results import build_added_schema
from sentmill.jobs.evaluation.spec import SCORING_SPECS, EvaluationSpec
from sentmill.jobs.models.config import ModelConfig
from sentmill.jobs.scoring.labeled_rows import LabeledRows, read_labeled_tables
from sentmill.jobs.scoring.remote_checks import RemoteOutputCheck
from sentmill.jobs.scoring.results import OutputLimits
from sentmill.jobs.scoring.shard_sizing import ShardLimits
from sentmill.jobs.scoring.spec import ScoringSpec
from sentmill.jobs.scoring.staging import ShardWriter
from sentmill.storage.payloads import Artifact

_SHARD_LIMITS = ShardLimits(first_rows=16_384, max_rows=16_384, text_bytes=4 << 20)


def stage_shards(
    context: StagingContext[EvaluationSpec], model_configs: list[ModelConfig], task: str
) -> tuple[LabeledRows, EvaluationPlan]:
    """Store the shards. In the returned rows, each input is the row's index in place of its texts."""
    job, spec = context.job, context.spec
    rows = LabeledRows(*job.sources.columns)
    added_column_count = len(build_added_schema(spec, model_configs, task))
    limits = job.destination and OutputLimits(Path(job.destination.name), added_column_count)
    scoring_spec = spec.build_scoring_spec(spec.model, model_configs[0], task)
    remote_check = RemoteOutputCheck(replace(cast(StagingContext[ScoringSpec], context), spec=scoring_spec))
    sources = job.sources.tables if job.sources.has_source_column else {}
    tables = read_labeled_tables(
        [*map(Path, job.sources.tables)],
        spec,
        SCORING_SPECS[task],
        job.sources.columns,
        model_configs[0].labels,
        sources,
    )
    store, distinct_cells = context.workspace.store, dict[str, str]()
    with ShardWriter(store, context.prefix, context.scratch, _SHARD_LIMITS, context.report_progress) as writer:
        for table, cells in tables:
            if limits:
                remote_check.check_table(limits.check_table(table))
            writer.add(table if limits else table.drop_columns(shards.list_columns_with_prefix(shards.CELL, table)))
            for cell, error in zip(cells, table[shards.ERROR].to_pylist(), strict=True):
                if error:
                    rows.rejections.append(error)
                else:
                    rows.inputs.append((str(len(rows.cells) + len(rows.rejections)),))
                    rows.cells.append(distinct_cells.setdefault(cell, cell))
        files = {"sample": writer.close()} | {f"shard-{index}": shard for index, (shard, _) in enumerate(writer.shards)}
    plan = EvaluationPlan(files=files, text_columns=rows.text_columns, label_column=rows.label_column, task=task)
    plan.shard_count, plan.text_bytes, plan.writes_rows = len(writer.shards), writer.text_bytes, bool(job.destination)
    return rows, plan


def store_labels(context: StagingContext[EvaluationSpec], examples: Examples, row_count: int) -> Artifact:
    """Store the labels of all rows. The inputs of `examples` are row indices, and every other row gets a null."""
    labels: list[tuple[str, ...] | None] = [None] * row_count
    for (index,), row_labels in zip(examples.inputs, examples.labels, strict=True):
        labels[int(index)] = row_labels
    table = pa.table({"labels": pa.array(labels, pa.list_(pa.string()))})
    return context.store_file(shards.write_shard(table, context.scratch / "labels"), "labels.arrow")
