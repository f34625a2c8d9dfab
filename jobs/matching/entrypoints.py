"""The matching functions that run in the child process."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sentmill.jobs.core.progress import ProgressReporter
from sentmill.jobs.corpus.arrays import read_arrays, write_arrays
from sentmill.jobs.corpus.index import NeighborIndex
from sentmill.jobs.corpus.payloads import StageResult
from sentmill.jobs.corpus.results import write_results
from sentmill.jobs.corpus.rows import Corpus, find_distinct
from sentmill.jobs.corpus.search import Neighbors, create_neighbors
from sentmill.jobs.corpus.vectors import Indices
from sentmill.jobs.data import shards
from sentmill.jobs.inference.device import Device
from sentmill.jobs.inference.similarity import load_cosine_floor
from sentmill.jobs.matching.fusion import TERM_KINDS, choose_weights
from sentmill.jobs.matching.lexical import build_term_index
from sentmill.jobs.matching.payloads import BUILD_INDEX, CORPUS, EARLIER_INDEX, FIND_MATCHES, INDEX, MatchRequest
from sentmill.jobs.matching.rejections import check_corpus_rows
from sentmill.jobs.matching.reranking import rerank_candidates
from sentmill.jobs.matching.searcher import Queries, Searcher, load_searcher
from sentmill.jobs.matching.spec import MATCH_ROW, MATCH_SCORE, RANK, MatchSpec
from sentmill.jobs.scoring.entrypoints import load_model
from sentmill.jobs.scoring.scorer import round_scores
from sentmill.storage.records import Json


@BUILD_INDEX.implement
def build_match_index(request: MatchRequest, device: Device, progress: ProgressReporter) -> StageResult:
    """Index the corpus's distinct texts, so that repeated rows add no work to the search."""
    spec, corpus, queries = request.spec, _open_corpus(request), Corpus(request.shards)
    row_count = sum(request.plan.corpus_row_counts)
    errors = (table[shards.ERROR].drop_null() for table in corpus.tables)
    note = check_corpus_rows(spec, row_count, len(corpus), next((error[0].as_py() for error in errors if error), ""))
    first_indices, text_ids = corpus.find_distinct()
    texts, vectors, earlier = corpus.take_texts(first_indices), corpus.vectors.select(first_indices), None
    distinct_queries = _select_queries(queries, queries.find_distinct()[0])
    weights = choose_weights(spec.method, distinct_queries.texts, texts)
    if path := request.files.get(EARLIER_INDEX):
        earlier = load_searcher(read_arrays(path), vectors, device)
        floor, term_indices = earlier.floor, earlier.term_indices
    else:
        floor = 0 if spec.method == "lexical" else load_cosine_floor(load_model(request.model, device))
        term_indices = {kind: build_term_index(kind, texts, progress) for kind in TERM_KINDS if kind in weights}
    neighbors = NeighborIndex(vectors, min(spec.candidate_count, len(vectors)), device)
    searcher = Searcher(weights, floor, neighbors, term_indices)
    searcher.tune(distinct_queries, earlier.neighbors if earlier else None, lambda _: progress.send_heartbeat())
    write_arrays(
        request.output_path,
        first_indices=first_indices,
        rows_by_text=corpus.row_indices[np.argsort(text_ids, kind="stable")],
        text_offsets=np.append(0, np.bincount(text_ids).cumsum()),
        **searcher.to_arrays(),
    )
    counts = {"rows": row_count, "distinct_texts": len(vectors), "rejected": row_count - len(corpus)}
    counts["truncated"] = sum(chunk.true_count for chunk in corpus.read_column(shards.TRUNCATED).chunks)
    metrics = {"corpus": counts | {"reused_index": earlier is not None}, "search": searcher.metrics}
    return StageResult(f"indexed {len(vectors):,} distinct texts; search: {searcher.metrics}.", metrics, note)


@FIND_MATCHES.implement
def find_matches(request: MatchRequest, device: Device, progress: ProgressReporter) -> StageResult:
    spec, corpus, queries = request.spec, _open_corpus(request), Corpus(request.shards)
    arrays, indices = read_arrays(request.results[INDEX][0]), queries.find_indices(request.start, request.stop)
    first_indices = arrays["first_indices"]
    first_queries, query_ids = find_distinct(queries.take_texts(indices))
    distinct_queries = _select_queries(queries, indices[first_queries])
    searcher = load_searcher(arrays, corpus.vectors.select(first_indices), device)
    found = searcher.search(distinct_queries, progress) if len(indices) else create_neighbors(0, 1)
    found.indices[found.scores <= 0] = -1  # No term in common.
    if spec.method != "dense":
        _rank_equal_texts_first(found, distinct_queries.texts, corpus.texts, first_indices)
    metrics: Json = {}
    if spec.rerank:
        texts = corpus.take_texts(first_indices[found.indices[found.indices >= 0]])
        found, metrics = rerank_candidates(request, distinct_queries.texts, texts, found, device, progress)
    rows, scores = _expand_to_rows(found, arrays["rows_by_text"], arrays["text_offsets"], spec)
    rows, scores = rows[query_ids], scores[query_ids]
    is_output = rows >= 0
    is_output[:, 0] = True  # A query without a match keeps one row.
    positions, ranks = np.nonzero(is_output)
    is_unmatched = rows[is_output] < 0
    columns = {RANK: ranks + 1, MATCH_SCORE: scores[is_output], MATCH_ROW: rows[is_output] + 1}
    table = pa.table({name: pa.array(values, mask=is_unmatched) for name, values in columns.items()})
    write_results(request, queries, indices[positions], table)
    summary = f"found {(~is_unmatched).sum():,} matches for {len(indices):,} queries; {is_unmatched.sum():,} have none."
    return StageResult(summary, metrics)


def _open_corpus(request: MatchRequest) -> Corpus:
    return Corpus(request.plan.describe_corpus_shards(request.results[CORPUS]))


def _select_queries(queries: Corpus, indices: Indices) -> Queries:
    return Queries(queries.take_texts(indices), queries.vectors.select(indices))


def _rank_equal_texts_first(
    found: Neighbors, query_texts: pa.ChunkedArray, corpus_texts: pa.ChunkedArray, first_indices: Indices
) -> None:
    """Update `found` in place, with the score 1. Terms ignore word order and punctuation, so other texts can tie."""
    positions = pc.index_in(corpus_texts, query_texts.cast(pa.string()).combine_chunks()).take(first_indices)
    query_ids, text_ids = positions.drop_null().to_numpy(), np.flatnonzero(positions.is_valid().to_numpy())
    indices, scores = found.indices[query_ids], found.scores[query_ids]
    # The equal text, or else the last candidate, is replaced.
    order = np.argsort(indices == text_ids[:, None], kind="stable")[:, :-1]
    found.indices[query_ids] = np.column_stack([text_ids, np.take_along_axis(indices, order, 1)])
    found.scores[query_ids] = np.column_stack([np.ones(len(text_ids)), np.take_along_axis(scores, order, 1)])


def _expand_to_rows(
    found: Neighbors, rows_by_text: Indices, text_offsets: Indices, spec: MatchSpec
) -> tuple[Indices, np.ndarray]:
    """Return the first `top_k` corpus rows that have each query's `found` texts, padded with -1, and their scores."""
    text_scores = round_scores(found.scores)
    is_match = (found.indices >= 0) & (text_scores >= (spec.min_score or 0))
    width = min(spec.top_k, len(rows_by_text))
    ends = np.minimum((np.diff(text_offsets)[found.indices] * is_match).cumsum(1), width)
    counts = np.diff(ends, prepend=0).ravel()
    sources = np.repeat(np.arange(len(counts)), counts)
    copy_numbers = np.arange(len(sources)) - (counts.cumsum() - counts)[sources]
    rows, scores = np.full((len(ends), width), -1), np.zeros((len(ends), width))
    is_filled = np.arange(width) < ends[:, -1:]
    rows[is_filled] = rows_by_text[text_offsets[found.indices.ravel()[sources]] + copy_numbers]
    scores[is_filled] = text_scores.ravel()[sources]
    return rows, scores
