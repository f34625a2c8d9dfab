"""The stages of a deduplication job, which run in the child process."""

from collections.abc import Iterator
from functools import cache, lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sentmill.jobs.core.progress import ProgressReporter
from sentmill.jobs.corpus.arrays import Arrays, read_arrays, write_arrays
from sentmill.jobs.corpus.payloads import StageResult
from sentmill.jobs.corpus.results import write_results
from sentmill.jobs.corpus.rows import Corpus, find_distinct
from sentmill.jobs.data import shards
from sentmill.jobs.inference.device import Device
from sentmill.jobs.kinds.deduplication.candidates import find_lexical_neighbors, partition_vectors
from sentmill.jobs.kinds.deduplication.comparison import Comparison
from sentmill.jobs.kinds.deduplication.encoding import CalibratedEncoder
from sentmill.jobs.kinds.deduplication.grouping import Link, assign_duplicates
from sentmill.jobs.kinds.deduplication.payloads import (
    COMPARE,
    DROP,
    EXAMPLE_COUNT,
    GROUP,
    HAS_REASON,
    INDEX,
    PAIR_SCHEMA,
    Request,
)
from sentmill.jobs.kinds.deduplication.spec import (
    DUPLICATE_OF,
    DUPLICATE_SCORE,
    NUMBER_HASH,
    SIGNATURE,
    SIGNATURE_BYTES,
    TEXT_HASH,
)
from sentmill.jobs.scoring.entrypoints import load_model

_BATCH_PAIRS = 2048
# Keeps the word vectors between the steps of a job.
_load_encoder = lru_cache(maxsize=1)(CalibratedEncoder)


@INDEX.implement
def build_index(request: Request, device: Device, progress: ProgressReporter) -> StageResult:
    """Group the exact duplicates, and index the distinct texts by their MinHashes and by their vectors."""
    corpus = Corpus(request.shards)
    distinct, inverse = find_distinct(corpus.read_column(TEXT_HASH))
    index: Arrays = {"distinct": distinct, "inverse": inverse}
    unreadable_count = 0
    if _needs_comparison(request, index):
        signatures = corpus.read_column(SIGNATURE).take(distinct).combine_chunks().buffers()[1]
        index["signatures"] = np.frombuffer(signatures, np.uint8).reshape(-1, SIGNATURE_BYTES)[: len(distinct)]
        index["number_hashes"] = corpus.read_column(NUMBER_HASH).to_numpy()[distinct]
        index["lexical_neighbors"] = find_lexical_neighbors(index["signatures"], index["number_hashes"])
        vectors = corpus.vectors.select(distinct)
        index["centers"], index["cells"] = partition_vectors(vectors, device, progress)
        unreadable_count = sum(int((~block.any(1)).sum()) for _, block in vectors.iterate_blocks())
    write_arrays(request.output_path, **index)
    return StageResult(f"found {len(distinct):,} distinct texts.", {"unreadable_texts": unreadable_count})


@COMPARE.implement
def compare_rows(request: Request, device: Device, progress: ProgressReporter) -> StageResult:
    """Judge each of the step's distinct texts against its candidates among all earlier texts."""
    corpus, index = Corpus(request.shards), read_arrays(request.results["index"][0])
    distinct, tables, pair_count = index["distinct"], [PAIR_SCHEMA.empty_table()], 0
    rows = np.flatnonzero(np.isin(distinct, corpus.find_indices(request.start, request.stop)))
    if len(rows) and _needs_comparison(request, index):
        comparison = _create_comparison(request, corpus, index, device)
        later, earlier = comparison.find_candidates(rows, device, lambda fraction: progress(fraction / 2))
        for start in range(0, pair_count := len(later), _BATCH_PAIRS):
            batch = later[start : start + _BATCH_PAIRS], earlier[start : start + _BATCH_PAIRS]
            values = [(verdict.score, verdict.similarity, verdict.reason) for verdict in comparison.judge(*batch)]
            columns = [*(distinct[side] for side in batch), *map(list, zip(*values, strict=True))]
            tables.append(pa.table(columns, schema=PAIR_SCHEMA))
            progress(0.5 + start / pair_count / 2)
    pairs = pa.concat_tables(tables)
    is_link = pc.field("score") >= request.spec.threshold
    links, others = pairs.filter(is_link), pairs.filter(~is_link).sort_by([("similarity", "descending")])
    examples = [others.filter(condition)[:EXAMPLE_COUNT] for condition in (HAS_REASON, ~HAS_REASON)]
    shards.write_shard(pa.concat_tables([links, *examples]), request.output_path)
    return StageResult(f"compared {pair_count:,} pairs, of which {len(links):,} are duplicates.")


@GROUP.implement
def group_rows(request: Request, device: Device, progress: ProgressReporter) -> StageResult:
    corpus, index = Corpus(request.shards), read_arrays(request.results["index"][0])
    distinct, inverse = index["distinct"], index["inverse"]
    get_comparison = cache(lambda: _create_comparison(request, corpus, index, device))

    def read_links() -> Iterator[Link]:
        for position, path in enumerate(paths := request.results["compare"]):
            links = shards.read_shard(path).filter(pc.field("score") >= request.spec.threshold)
            rows = (inverse[links[name].to_numpy()].tolist() for name in ("later", "earlier"))
            yield from zip(*rows, links["score"].to_pylist(), strict=True)
            progress(position / len(paths))

    def score_pair(row: int, other_row: int) -> float:
        progress.send_heartbeat()
        return get_comparison().judge(np.array([row]), np.array([other_row]))[0].score

    kept_rows, scores = assign_duplicates(len(distinct), read_links(), score_pair, request.spec.threshold)
    kept_indices, scores, indices = distinct[kept_rows[inverse]], scores[inverse], np.arange(len(corpus))
    is_kept = kept_indices == indices
    columns = pa.table(
        {
            DUPLICATE_OF: pa.array(corpus.row_indices[kept_indices] + 1, mask=is_kept),
            DUPLICATE_SCORE: pa.array(scores, mask=is_kept),
        }
    )
    write_results(request, corpus, indices, columns)
    count, exact_count = int((~is_kept).sum()), int((scores[~is_kept] == 1).sum())
    metrics = {"duplicates": count, "exact_duplicates": exact_count, "groups": len(np.unique(kept_indices[~is_kept]))}
    return StageResult(f"found {count:,} duplicates, {exact_count:,} of them exact.", metrics)


@DROP.implement
def drop_duplicates(request: Request, device: Device, progress: ProgressReporter) -> StageResult:
    """Write the kept and the rejected rows. The report still reads all rows from the `group` step."""
    remaining = shards.read_shard(request.results["group"][0]).filter(pc.field(DUPLICATE_OF).is_null())
    shards.write_shard(remaining, request.output_path)
    return StageResult(f"{len(remaining):,} rows remain.")


def _needs_comparison(request: Request, index: Arrays) -> bool:
    return request.spec.threshold < 1 and len(index["distinct"]) > 1


def _create_comparison(request: Request, corpus: Corpus, index: Arrays, device: Device) -> Comparison:
    return Comparison(corpus, index, _load_encoder(load_model(request.model, device)), request.spec.threshold)
