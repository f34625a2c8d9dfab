"""Child-process entry points for the stages after the shard steps."""

from collections import Counter

import numpy as np
import pyarrow as pa

from sentmill.jobs.core.progress import ProgressReporter
from sentmill.jobs.corpus.payloads import CorpusRequest, StageResult
from sentmill.jobs.corpus.results import write_results
from sentmill.jobs.corpus.rows import Corpus
from sentmill.jobs.data import shards
from sentmill.jobs.data.examples import Examples
from sentmill.jobs.data.splitting import assign_folds, hash_row
from sentmill.jobs.inference.device import Device
from sentmill.jobs.inference.model import Model
from sentmill.jobs.inference.weights import Floats
from sentmill.jobs.kinds.labels.checking import LabelPredictor
from sentmill.jobs.kinds.labels.payloads import CHECK, DOUBTFUL_SCORE, EXAMPLE_COUNT, SELECT
from sentmill.jobs.kinds.labels.selection import CANDIDATES_PER_ROW, choose_candidates
from sentmill.jobs.kinds.labels.spec import (
    LABEL_SCORE,
    MARGIN,
    SUGGESTED_LABEL,
    TOPIC,
    TOPIC_SCORE,
    LabelCheckSpec,
    LabelSelectionSpec,
)
from sentmill.jobs.models.hash_files import read_hashes
from sentmill.jobs.scoring.scorer import round_scores
from sentmill.jobs.training.frozen_head import run_solver
from sentmill.jobs.training.heartbeat import run_with_heartbeats
from sentmill.jobs.training.profiling import compute_features
from sentmill.storage.errors import InputError

_MAX_REFERENCE_ROWS = 20_000
_BLOCK_ROWS = 8192


@CHECK.implement
def check_labels(request: CorpusRequest[LabelCheckSpec], device: Device, progress: ProgressReporter) -> StageResult:
    corpus, table = Corpus(request.shards), shards.read_shard(request.files["labels"])
    multi_label = table.schema.metadata[b"multi_label"] == b"True"
    rows = table.take(corpus.row_indices)
    labels = [None if row is None else tuple(row) for row in rows["labels"].to_pylist()]
    items = list(zip(rows["text_hash"].to_pylist(), labels, strict=True))
    indices = _sample_references(items)
    references = Examples(
        [(text,) for text in corpus.texts.take(indices).to_pylist()], [labels[i] or () for i in indices]
    )
    names, fold_ids = sorted(references.count_labels()), assign_folds(references, 0, min_group_count=1)
    if len(names) < 2 or not fold_ids.any():
        raise InputError("Fewer than two classes have a text that the model can read. Check --text and --model.")
    predictor = run_solver(
        lambda: LabelPredictor(
            corpus.vectors.take(np.array(indices)), references.build_indicators(names), fold_ids, multi_label, device
        ),
        progress,
    )
    positions = {items[index]: position for position, index in enumerate(indices)}
    blocks = []
    for start, vectors in corpus.vectors.iterate_blocks(_BLOCK_ROWS):
        block = slice(start, start + len(vectors))
        probabilities = predictor.predict(vectors, np.array([positions.get(item, -1) for item in items[block]]))
        blocks.append(_build_check_columns(probabilities, labels[block], names, multi_label))
        progress(block.stop / len(corpus))
    columns = pa.concat_tables(blocks)
    suggested, cell_column = columns[SUGGESTED_LABEL], f"{shards.CELL}{request.plan.label_column}"
    if not multi_label and cell_column in corpus.tables[0].column_names:  # Not a nested field.
        suggested = _convert_to_cells(suggested.to_pylist(), labels, corpus.read_column(cell_column))
    results = pa.table({LABEL_SCORE: columns[LABEL_SCORE], SUGGESTED_LABEL: suggested})
    write_results(request, corpus, np.arange(len(corpus)), results)
    doubtful = np.flatnonzero(columns["is_doubtful"].to_numpy())
    doubtful = doubtful[np.argsort(columns[LABEL_SCORE].take(doubtful).to_numpy(), kind="stable")]
    doubtful_rows = [
        (
            int(corpus.row_indices[index]) + 1,
            ", ".join(labels[index] or ()),
            ", ".join(other) if multi_label else other,
            score,
        )
        for index, other, score in zip(
            doubtful,
            *(columns[name].take(doubtful).to_pylist() for name in (SUGGESTED_LABEL, LABEL_SCORE)),
            strict=True,
        )
    ]
    changes = Counter(row[1:3] for row in doubtful_rows).most_common(EXAMPLE_COUNT)
    diagnostics = {
        "doubtful_rows": doubtful_rows[:EXAMPLE_COUNT],
        "suggested_changes": [(*pair, count) for pair, count in changes],
    }
    metrics = {"doubtful_labels": len(doubtful), "rows_without_label": labels.count(None), "diagnostics": diagnostics}
    return StageResult(f"found {len(doubtful):,} doubtful labels.", metrics)


def _convert_to_cells(
    names: list[str], labels: list[tuple[str, ...] | None], cells: pa.ChunkedArray
) -> pa.ChunkedArray:
    """Return each of `names` as the row's own label cell if that means it, and else as its most frequent cell."""
    keys = list(zip(labels, cells.to_pylist(), strict=True))
    index_by_key = {key: index for index, key in enumerate(keys)}
    index_by_label = {key[0]: index_by_key[key] for key, _ in reversed(Counter(keys).most_common())}
    return cells.take(
        [index if labels[index] == (name,) else index_by_label[(name,)] for index, name in enumerate(names)]
    )


def _sample_references(items: list[tuple[bytes, tuple[str, ...] | None]]) -> list[int]:
    """Return one index for each distinct labeled item. If they are too many, the most frequent labels are sampled."""
    distinct = {item: index for index, item in enumerate(items) if item[1] is not None}
    counts: Counter[tuple[str, ...] | None] = Counter()
    ranks = {}
    for (_, labels), index in sorted(distinct.items()):  # The order of the hashes is random.
        counts[labels] += 1
        ranks[index] = counts[labels]
    return sorted(ranks, key=ranks.__getitem__)[:_MAX_REFERENCE_ROWS]


def _build_check_columns(
    probabilities: Floats, labels: list[tuple[str, ...] | None], names: list[str], multi_label: bool
) -> pa.Table:
    truth = Examples([()] * len(labels), [row or () for row in labels]).build_indicators(names)
    if multi_label:
        scores, predicted = np.where(truth, probabilities, 1 - probabilities).min(1), probabilities > 0.5
        lists = [[names[index] for index in np.flatnonzero(row)] for row in predicted]
        suggested, differs = pa.array(lists, pa.list_(pa.string())), (predicted != truth).any(1)
    else:
        scores, best = (probabilities * truth).sum(1), probabilities.argmax(1)
        suggested, differs = pa.array(names, pa.string()).take(best), ~truth[np.arange(len(best)), best]
    is_missing = np.array([row is None for row in labels])
    return pa.table(
        {
            LABEL_SCORE: pa.array(round_scores(scores), mask=is_missing),
            SUGGESTED_LABEL: suggested,
            "is_doubtful": differs & (scores < DOUBTFUL_SCORE) & ~is_missing,
        }
    )


@SELECT.implement
def select_rows(request: CorpusRequest[LabelSelectionSpec], device: Device, progress: ProgressReporter) -> StageResult:
    corpus, count = Corpus(request.shards), request.spec.count
    margins, excluded = corpus.read_column(MARGIN).to_numpy(), read_hashes(request.files["labeled_hashes"])
    candidates, texts = [], []
    for index in np.argsort(margins, kind="stable").tolist():
        row = (corpus.texts[index].as_py(),)
        if (row_hash := hash_row(row)) not in excluded:
            excluded.add(row_hash)
            candidates.append(index)
            texts.append(row)
        progress.send_heartbeat()
        if len(candidates) == CANDIDATES_PER_ROW * count:
            break
    indices = np.array(candidates, int)
    if candidates:
        model = Model(request.model.directory, request.model.cache_directory, device)
        features = compute_features(model, texts, request.spec.precision, progress)
        uncertainties = (1 - margins[indices]).astype(np.float32)
        indices = indices[run_with_heartbeats(lambda: choose_candidates(features, uncertainties, count), progress)]
    columns = pa.table({name: corpus.read_column(name).take(indices) for name in (TOPIC, TOPIC_SCORE)})
    write_results(request, corpus, indices, columns, in_input_order=False)
    note = f"Only {len(indices):,} different texts are not among the model's labeled rows."
    metrics = {"chosen_rows": len(indices)}
    return StageResult(f"chose {len(indices):,} rows.", metrics, note if len(indices) < count else None)
