"""A scoring job's sections, from the shards that it has finished."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from sentmill.jobs.report.blocks import Bars, Section, Table, format_value
from sentmill.jobs.report.charts import build_column_plot
from sentmill.jobs.report.result_statistics import ResultStatistics
from sentmill.jobs.scoring.spec import ScoringSpec
from sentmill.jobs.scoring.staging import list_shard_steps
from sentmill.storage.errors import DamagedFileError
from sentmill.storage.ledger.schema import Job, Step, StepState
from sentmill.storage.workspace import Workspace

_TIME_BINS = 48


def build_scoring_sections(workspace: Workspace, job: Job, spec_class: type[ScoringSpec]) -> Iterator[Section]:
    shard_steps, columns = list_shard_steps(workspace, job), spec_class.report_columns
    statistics, row_count, damaged_count = ResultStatistics(columns), 0, 0
    for step in shard_steps:
        if step.state == StepState.DONE and step.output.result:
            try:
                with TemporaryDirectory() as scratch:  # A remote store's copies must not accumulate.
                    statistics.add(workspace.store.get(step.output.result, Path(scratch)), row_count)
            except DamagedFileError:
                damaged_count += step.rows
        row_count += step.rows
    if statistics.rows < row_count:
        damage_note = f" The stored results of {damaged_count:,} rows are missing or damaged." if damaged_count else ""
        yield Section(
            "Partial results", None, f"What follows covers {statistics.rows:,} of {row_count:,} rows.{damage_note}"
        )
    if scores := statistics.scores.count and statistics.scores:
        note = (
            f"Mean {format_value(scores.sum / scores.count)}, "
            f"from {format_value(scores.low)} to {format_value(scores.high)}."
        )
        yield Section(
            "Scores", build_column_plot(columns.scores[statistics.score_column], "rows", *scores.compute_bins()), note
        )
    if done_steps := [step for step in shard_steps if step.state == StepState.DONE and step.rows]:
        yield _build_throughput_section(done_steps)
    if statistics.labels or statistics.unlabeled_count:
        count = statistics.unlabeled_count
        note = f"Rows without a {columns.labels[0]}: {count:,}." if count else ""
        yield Section(columns.label_title, Bars(statistics.labels, statistics.scored), note)
    if statistics.rejections:
        reasons = sorted(statistics.rejections.items(), key=lambda item: -item[1].count)
        table_rows = [
            (reason, rejections.count, ", ".join(map(str, rejections.first_rows))) for reason, rejections in reasons
        ]
        note = "They keep their positions in the output, with the reason in its error column."
        yield Section("Rejected rows", Table(("Reason", "Rows", "The first of them"), table_rows), note)


def _build_throughput_section(steps: Sequence[Step]) -> Section:
    """Return the throughput chart. Each shard's rows are spread evenly over its duration, so a pause shows as a gap."""
    starts, ends, rows = np.array([(step.started_at, step.finished_at, step.rows) for step in steps], float).T
    durations, starts = np.maximum(ends - starts, 1e-3), starts - starts.min()
    seconds = float((starts + durations).max())
    edges = np.linspace(0, seconds, _TIME_BINS + 1)
    cumulative_rows = np.array([rows @ np.clip((edge - starts) / durations, 0, 1) for edge in edges])
    unit, unit_seconds = ("hours", 3600) if seconds > 7200 else ("minutes", 60) if seconds > 180 else ("seconds", 1)
    rates = (np.diff(cumulative_rows) / np.diff(edges)).round(2)
    plot = build_column_plot(
        f"{unit} since the first shard", "rows a second", (edges / unit_seconds).tolist(), rates.tolist()
    )
    return Section("Throughput", plot, f"{rows.sum() / seconds:,.1f} rows a second, pauses included.")
