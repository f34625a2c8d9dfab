"""The report's sections: the scores of the best matches, examples across their range, and rejected corpus rows."""

from collections.abc import Iterator

import numpy as np
import pyarrow.compute as pc

from sentmill.jobs.corpus.results import ROW
from sentmill.jobs.corpus.rows import Corpus
from sentmill.jobs.corpus.stored import StoredResults
from sentmill.jobs.corpus.vectors import Indices
from sentmill.jobs.matching.payloads import CORPUS, MatchPlan
from sentmill.jobs.matching.spec import MATCH_ROW, MATCH_SCORE, RANK, MatchSpec
from sentmill.jobs.report.blocks import Bars, Section, Table
from sentmill.jobs.report.charts import build_column_plot
from sentmill.jobs.report.corpus import build_corpus_sections, read_excerpts
from sentmill.jobs.report.result_statistics import Histogram, ResultStatistics
from sentmill.jobs.scoring.spec import ReportColumns
from sentmill.storage.ledger.schema import Job
from sentmill.storage.records import from_json
from sentmill.storage.workspace import Workspace

_EXAMPLE_COUNT = 21


def build_match_sections(workspace: Workspace, job: Job, spec_class: type[MatchSpec]) -> Iterator[Section]:
    return build_corpus_sections(workspace, job, spec_class, _build_result_sections)


def _build_result_sections(job: Job, stored: StoredResults) -> Iterator[Section]:
    plan = from_json(job.plan_json, MatchPlan)
    files = plan.describe_corpus_shards(stored.results[CORPUS])
    queries, best = stored.corpus, stored.table.filter(pc.field(RANK) == 1).sort_by([(MATCH_SCORE, "descending")])
    if len(queries):
        counts = {"with a match": len(best), "without a match": len(queries) - len(best)}
        yield Section("Queries", Bars(counts, len(queries)))
    if len(best):
        histogram = Histogram()
        histogram.add(best[MATCH_SCORE].to_numpy())
        yield Section("Best matches", build_column_plot(MATCH_SCORE, "queries", *histogram.compute_bins()))
        examples = best.take(np.unique(np.linspace(0, len(best) - 1, _EXAMPLE_COUNT).astype(int)))
        query_rows, match_rows = examples[ROW].to_numpy(), examples[MATCH_ROW].to_numpy() - 1
        columns = (
            examples[MATCH_SCORE].to_pylist(),
            *_quote_rows(queries, query_rows),
            *_quote_rows(Corpus(files), match_rows),
        )
        table = Table(("Score", "Query row", "Query", "Corpus row", "Best match"), list(zip(*columns, strict=True)))
        yield Section(
            "Examples", table, "From the highest score to the lowest. Set --min-score where matches turn wrong."
        )
    statistics = ResultStatistics(ReportColumns({}))
    for file in files:
        statistics.add(file.path, file.first_row)
    if statistics.rejections:
        rows = [
            (reason, item.count, ", ".join(map(str, item.first_rows))) for reason, item in statistics.rejections.items()
        ]
        yield Section(
            "Rejected corpus rows", Table(("Reason", "Rows", "The first of them"), rows), "They match no query."
        )


def _quote_rows(corpus: Corpus, rows: Indices) -> tuple[list[int], list[str]]:
    """Return the numbers of `rows`, from 1, and the starts of their texts."""
    return (rows + 1).tolist(), read_excerpts(corpus, rows)
