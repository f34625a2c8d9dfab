"""Both jobs have one step after the shard steps, over all rows."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import cast

import pyarrow as pa

from sentmill.jobs.core.workflow import CheckedInputs, StagedJob, StagingContext
from sentmill.jobs.corpus.payloads import Stage
from sentmill.jobs.corpus.spec import VectorSpec
from sentmill.jobs.corpus.workflow import CorpusWorkflow
from sentmill.jobs.data import shards
from sentmill.jobs.data.destinations import require_distinct
from sentmill.jobs.data.labels import infer_topic_scheme
from sentmill.jobs.data.splitting import hash_row
from sentmill.jobs.kinds.labels.payloads import CHECK, SELECT
from sentmill.jobs.kinds.labels.spec import LabelCheckSpec, LabelSelectionSpec
from sentmill.jobs.models.hash_files import write_hashes
from sentmill.jobs.models.naming import get_existing_models
from sentmill.jobs.models.row_hashes import load_row_hashes
from sentmill.jobs.scoring.isolation import ScoringContext
from sentmill.jobs.scoring.labeled_rows import find_columns, read_labeled_tables
from sentmill.jobs.scoring.spec import ScoringSpec
from sentmill.storage.errors import InputError
from sentmill.storage.ledger.schema import Job
from sentmill.storage.ledger.steps import StepOutcome
from sentmill.storage.payloads import Sources
from sentmill.storage.tables.reading import find_tables
from sentmill.storage.workspace import Workspace

# The mean number of different texts in a class that is needed to predict a row's label from the others.
_MIN_ROWS_PER_CLASS = 3
# Memory grows with the number of classes, and the sample of reference rows needs several rows of each.
_MAX_CLASSES = 2000


class LabelCheckWorkflow(CorpusWorkflow[LabelCheckSpec]):
    def list_stages(self, spec: LabelCheckSpec, row_count: int) -> list[Stage]:
        return [Stage("check", CHECK)]

    def check(
        self, workspace: Workspace, spec: ScoringSpec, inputs: Sequence[Path], output: Path | None
    ) -> CheckedInputs:
        columns = find_columns(find_tables(inputs, exclude=output)[0], cast(LabelCheckSpec, spec), VectorSpec)
        model, sources = super().check(workspace, spec.model_copy(update={"text": columns[0]}), inputs, output)
        sources.columns, sources.chosen_options = columns, {"text": columns[0]}
        return model, sources

    def stage(self, context: StagingContext[ScoringSpec]) -> StagedJob:
        table, notes = _read_labels(context.job, cast(LabelCheckSpec, context.spec))
        staged = super().stage(context)
        path = shards.write_shard(table, context.scratch / "labels.arrow")
        staged.plan.files["labels"] = context.store_file(path, path.name)
        staged.plan.label_column = context.job.sources.columns[1]
        staged.notes.extend(notes)
        return staged

    def format_summary(self, job: Job, duration: str) -> str:
        return f"Doubtful labels: {job.metrics['doubtful_labels']:,}. {super().format_summary(job, duration)}"


class LabelSelectionWorkflow(CorpusWorkflow[LabelSelectionSpec]):
    def list_stages(self, spec: LabelSelectionSpec, row_count: int) -> list[Stage]:
        return [Stage("select", SELECT)]

    def check_overwrite(
        self, workspace: Workspace, spec: ScoringSpec, inputs: Sequence[Path], output: Path, sources: Sources
    ) -> None:
        require_distinct(output, map(Path, sources.tables), "the job's input, whose other rows would be lost")
        super().check_overwrite(workspace, spec, inputs, output, sources)

    def run_step(self, context: ScoringContext) -> StepOutcome:
        if context.step.name == "select":  # Not at staging, when the model may still be in training.
            hashes = load_row_hashes(context.workspace, get_existing_models(context.job.model).values())
            path = write_hashes(hashes.labeled, context.scratch / "labeled-hashes")
            context.plan.files["labeled_hashes"] = context.store_file(path, path.name)
        return super().run_step(context)

    def format_summary(self, job: Job, duration: str) -> str:
        return f"Rows chosen: {job.metrics['chosen_rows']:,}. {super().format_summary(job, duration)}"


def _read_labels(job: Job, spec: LabelCheckSpec) -> tuple[pa.Table, list[str]]:
    """Return the labels and the hash of the text for every input row, and notes. A missing label is null."""
    cells, hashes = [], []
    column = job.sources.columns[1]
    for table, table_cells in read_labeled_tables(
        [*map(Path, job.sources.tables)], spec, VectorSpec, job.sources.columns
    ):
        rows = zip(shards.get_inputs(table), table[shards.ERROR].to_pylist(), strict=True)
        hashes += [None if error else hash_row(texts) for texts, error in rows]
        cells += table_cells
    scheme = infer_topic_scheme(cells, spec.label_separator, spec.label_names)
    labels = [None if row_hash is None else row for row_hash, row in zip(hashes, scheme.parse(cells), strict=True)]
    distinct = {(row_hash, row) for row_hash, row in zip(hashes, labels, strict=True) if row is not None}
    counts = Counter(label for _, row in distinct for label in row)
    if not 2 <= len(counts) <= _MAX_CLASSES or counts.total() < _MIN_ROWS_PER_CLASS * len(counts):
        raise InputError(
            f"{column!r} has {len(counts):,} different labels in {len(distinct):,} different rows. Checking needs 2 to "
            f"{_MAX_CLASSES:,} labels, with {_MIN_ROWS_PER_CLASS} rows each on average. Check --label, or add rows."
        )
    notes = scheme.explain(cells)
    if missing_count := labels.count(None) - hashes.count(None):
        notes.append(f"{missing_count:,} rows have no label in {column!r}. They get only a suggested_label.")
    columns = {"labels": pa.array(labels, pa.list_(pa.string())), "text_hash": pa.array(hashes, pa.binary())}
    return pa.table(columns, metadata={"multi_label": str(scheme.multi_label)}), notes
