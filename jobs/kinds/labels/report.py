"""The report's sections: the most doubtful labels, or the chosen rows."""

from collections import Counter
from collections.abc import Iterator

import pyarrow.compute as pc

from sentmill.jobs.corpus.results import ROW
from sentmill.jobs.corpus.stored import StoredResults
from sentmill.jobs.kinds.labels.payloads import DOUBTFUL_SCORE, EXAMPLE_COUNT
from sentmill.jobs.kinds.labels.spec import LABEL_SCORE, TOPIC, TOPIC_SCORE
from sentmill.jobs.report.blocks import Bars, Section, Table
from sentmill.jobs.report.charts import build_column_plot
from sentmill.jobs.report.corpus import build_corpus_sections, read_excerpts
from sentmill.jobs.report.result_statistics import Histogram
from sentmill.jobs.scoring.spec import ScoringSpec
from sentmill.storage.ledger.schema import Job
from sentmill.storage.workspace import Workspace


def build_check_sections(workspace: Workspace, job: Job, spec_class: type[ScoringSpec]) -> Iterator[Section]:
    return build_corpus_sections(workspace, job, spec_class, _describe_doubtful_labels)


def build_selection_sections(workspace: Workspace, job: Job, spec_class: type[ScoringSpec]) -> Iterator[Section]:
    return build_corpus_sections(workspace, job, spec_class, _describe_chosen_rows)


def _describe_doubtful_labels(job: Job, stored: StoredResults) -> Iterator[Section]:
    diagnostics = job.metrics["diagnostics"]
    note = f"{job.metrics['doubtful_labels']:,} labels score below {DOUBTFUL_SCORE}, and another is suggested."
    rows = [(row, *read_excerpts(stored.corpus, [row - 1]), *cells) for row, *cells in diagnostics["doubtful_rows"]]
    yield Section(
        "Doubtful labels", Table(("Row", "Text", "Label", "Suggested", "Score"), rows) if rows else None, note
    )
    if changes := diagnostics["suggested_changes"]:
        note = "Many rows for one pair of labels suggest that the two overlap, or are defined unclearly."
        yield Section("Suggested changes", Table(("Label", "Suggested", "Rows"), changes), note)
    histogram = Histogram()
    histogram.add(pc.drop_null(stored.table[LABEL_SCORE]).to_numpy())
    yield Section("Scores", build_column_plot(LABEL_SCORE, "rows", *histogram.compute_bins()))


def _describe_chosen_rows(job: Job, stored: StoredResults) -> Iterator[Section]:
    if not len(stored.table):
        yield Section("Rows to label", None, "The model has a label for every text.")
        return
    first = stored.table[:EXAMPLE_COUNT].to_pydict()
    columns = (
        [row + 1 for row in first[ROW]],
        read_excerpts(stored.corpus, first[ROW]),
        first[TOPIC],
        first[TOPIC_SCORE],
    )
    table = Table(("Row", "Text", "Topic", "Score"), list(zip(*columns, strict=True)))
    yield Section("Rows to label", table, f"The first {len(table.rows):,} of {len(stored.table):,}.")
    yield Section("Predicted topics", Bars(Counter(stored.table[TOPIC].to_pylist()), len(stored.table)))
