"""The report's sections: the counts, the largest groups, and the pairs on both sides of the threshold."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from rapidfuzz.distance import Prefix

from sentmill.jobs.corpus.results import ROW
from sentmill.jobs.corpus.rows import Corpus
from sentmill.jobs.corpus.stored import StoredResults
from sentmill.jobs.corpus.vectors import Indices
from sentmill.jobs.data import shards
from sentmill.jobs.kinds.deduplication.payloads import EXAMPLE_COUNT, HAS_REASON
from sentmill.jobs.kinds.deduplication.spec import DUPLICATE_OF, DUPLICATE_SCORE, DeduplicationSpec
from sentmill.jobs.report.blocks import Bars, Section, Table
from sentmill.jobs.report.charts import build_column_plot
from sentmill.jobs.report.corpus import MAX_EXCERPT_CHARACTERS, build_corpus_sections, read_excerpts, read_texts
from sentmill.jobs.report.result_statistics import Histogram
from sentmill.storage.ledger.schema import Job
from sentmill.storage.workspace import Workspace

_PAIR_HEADER = ("Row", "Text", "Earlier row", "Its text")
_CONTEXT_CHARACTERS = 60


def build_deduplication_sections(
    workspace: Workspace, job: Job, spec_class: type[DeduplicationSpec]
) -> Iterator[Section]:
    return build_corpus_sections(workspace, job, spec_class, _build_result_sections)


def _build_result_sections(job: Job, stored: StoredResults) -> Iterator[Section]:
    corpus, threshold = stored.corpus, DeduplicationSpec.parse(job.spec).threshold
    duplicates = shards.read_shard(stored.results["group"][0]).filter(pc.field(DUPLICATE_OF).is_valid())
    inexact = duplicates.filter(pc.field(DUPLICATE_SCORE) < 1).sort_by(DUPLICATE_SCORE)
    counts = {
        "kept": len(corpus) - len(duplicates),
        "exact duplicates": len(duplicates) - len(inexact),
        "near-identical or reworded": len(inexact),
    }
    if len(corpus):
        yield Section("Duplicates", Bars(counts, len(corpus)))
    if len(inexact):
        histogram = Histogram()
        histogram.add(inexact[DUPLICATE_SCORE].to_numpy())
        plot = build_column_plot(DUPLICATE_SCORE, "rows", *histogram.compute_bins())
        yield Section("Scores", plot, "Without the exact duplicates, which score 1.")
        lowest = inexact[:EXAMPLE_COUNT]
        rows = lowest[ROW].to_numpy(), lowest[DUPLICATE_OF].to_numpy() - 1
        note = f"The lowest scores from {threshold:g} up. If these are not duplicates, raise --threshold."
        yield Section("Borderline: merged", _build_pair_table(corpus, *rows, "Score", lowest[DUPLICATE_SCORE]), note)
    yield from _build_unmerged_sections(stored, threshold)
    if len(duplicates):
        kept_rows, sizes = np.unique(duplicates[DUPLICATE_OF].to_numpy(), return_counts=True)
        largest = np.argsort(-sizes, kind="stable")[:EXAMPLE_COUNT]
        columns = kept_rows[largest].tolist(), read_excerpts(corpus, kept_rows[largest] - 1), sizes[largest].tolist()
        yield Section("Largest groups", Table(("Kept row", "Text", "Duplicates"), list(zip(*columns, strict=True))))


def _build_unmerged_sections(stored: StoredResults, threshold: float) -> Iterator[Section]:
    corpus, pairs = stored.corpus, pa.concat_tables(map(shards.read_shard, stored.results["compare"]))
    pairs = pairs.filter(pc.field("score") < threshold).sort_by([("similarity", "descending")])
    below = f"The highest scores under {threshold:g}. If these are duplicates, lower --threshold."
    conflicting = "The most similar pairs whose words differ in a way that can change the meaning."
    for title, note, condition, column in (
        ("Borderline: not merged", below, ~HAS_REASON, "score"),
        ("Similar but different", conflicting, HAS_REASON, "reason"),
    ):
        if len(selected := pairs.filter(condition)[:EXAMPLE_COUNT]):
            later, earlier = (corpus.row_indices[selected[name].to_numpy()] for name in ("later", "earlier"))
            yield Section(title, _build_pair_table(corpus, later, earlier, column.title(), selected[column]), note)


def _build_pair_table(corpus: Corpus, rows: Indices, other_rows: Indices, name: str, values: pa.ChunkedArray) -> Table:
    excerpts = map(_select_excerpts, read_texts(corpus, rows), read_texts(corpus, other_rows))
    pairs = zip(rows.tolist(), other_rows.tolist(), excerpts, values.to_pylist(), strict=True)
    return Table(
        (*_PAIR_HEADER, name), [(row + 1, texts[0], other + 1, texts[1], value) for row, other, texts, value in pairs]
    )


def _select_excerpts(*texts: str) -> list[str]:
    """Return `texts`, or if one is long their parts from just before the first difference."""
    if max(map(len, texts)) <= MAX_EXCERPT_CHARACTERS:
        return list(texts)
    start = max(Prefix.similarity(*texts) - _CONTEXT_CHARACTERS, 0)
    end = start + MAX_EXCERPT_CHARACTERS
    return ["…" * (start > 0) + text[start:end] + "…" * (end < len(text)) for text in texts]
