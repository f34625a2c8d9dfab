"""The step before training: measure the base encoder, and mine hard negatives with it."""

from collections import defaultdict

import numpy as np
from safetensors.numpy import save_file

from sentmill.jobs.core.progress import ProgressReporter
from sentmill.jobs.corpus.index import build_index
from sentmill.jobs.corpus.prompts import get_retrieval_prompts
from sentmill.jobs.data.examples import RELEVANT, Examples
from sentmill.jobs.inference.device import Device
from sentmill.jobs.inference.model import Model
from sentmill.jobs.inference.pooling import normalize_vectors
from sentmill.jobs.inference.weights import Floats
from sentmill.jobs.kinds.embedding.pair_graph import Indices, PairGraph, RetrievalTask
from sentmill.jobs.kinds.embedding.payloads import MINE, EmbeddingRequest
from sentmill.jobs.training.payloads import PreparedData
from sentmill.storage.errors import InputError
from sentmill.storage.payloads import RowCounts

# The documents retrieved for each query, and how many of them a pair keeps. Each epoch samples from those kept.
_NEIGHBOR_COUNT, _NEGATIVE_COUNT = 32, 8
# A document this similar to a pair's own is probably another version of it.
_DUPLICATE_COSINE = 0.95
_BLOCK_SIZE, _EMBEDDING_BATCH_SIZE = 256, 16_384


@MINE.implement
def mine_negatives(request: EmbeddingRequest, device: Device, progress: ProgressReporter) -> PreparedData:
    model = Model(request.model.directory, request.model.cache_directory, device)
    query_prompt, document_prompt = get_retrieval_prompts(model.model_config)
    train, valid, counts = _select_readable_pairs(request, model)

    def embed_texts(texts: list[str], prompt_name: str | None) -> Floats:
        batches = (
            texts[start : start + _EMBEDDING_BATCH_SIZE] for start in range(0, len(texts), _EMBEDDING_BATCH_SIZE)
        )
        outputs = (
            model.run([*zip(batch)], "fp32", "cut", prompt_name, progress=lambda _: progress.send_heartbeat())
            for batch in batches
        )
        return np.concatenate([normalize_vectors(output.values) for output in outputs])

    graph, task = PairGraph(train), RetrievalTask(train, valid)
    # The training documents come first, in the graph's order.
    rows = {text: row for row, text in enumerate(dict.fromkeys(graph.documents + task.documents))}
    document_vectors = embed_texts(list(rows), document_prompt)
    arrays: dict[str, np.ndarray] = {}
    if task.queries:
        task_vectors = document_vectors[[rows[text] for text in task.documents]]
        arrays |= task.measure_queries(embed_texts(task.queries, query_prompt), task_vectors)
    query_vectors, document_vectors = embed_texts(graph.queries, query_prompt), document_vectors[: len(graph.documents)]
    index = build_index(document_vectors, query_vectors, _NEIGHBOR_COUNT, device, progress)
    neighbors = index.search(query_vectors, progress).indices
    arrays["negatives"] = select_negatives(graph, neighbors, document_vectors)
    save_file(arrays, request.output_path)
    files = {name: split.save(request.scratch / name) for name, split in (("train", train), ("valid", valid))}
    mined_count = int((arrays["negatives"][:, 0] >= 0).sum())
    summary = f"{mined_count:,} of {len(arrays['negatives']):,} pairs have hard negatives; "
    summary += f"{counts.truncated:,} rows will be truncated."
    data = {"truncated": counts.truncated, "valid_queries": len(task.queries), "valid_documents": len(task.documents)}
    data |= {"train_rows": len(train), "valid_rows": len(valid)}
    return PreparedData(summary, files | {"mined": request.output_path}, request.plan.data | data, counts)


def select_negatives(graph: PairGraph, neighbors: Indices, document_vectors: Floats) -> Indices:
    """Return document ids for each matching pair, padded with -1: its query's labeled mismatches, then `neighbors`."""
    mismatches = defaultdict(list)
    for row in np.flatnonzero(~graph.is_positive).tolist():
        mismatches[graph.query_ids[row]].append(graph.document_ids[row])
    query_ids, document_ids = graph.query_ids[graph.is_positive], graph.document_ids[graph.is_positive]
    negatives = np.full((len(query_ids), _NEGATIVE_COUNT), -1)
    for start in range(0, len(query_ids), _BLOCK_SIZE):
        block = query_ids[start : start + _BLOCK_SIZE]
        labeled = [mismatches.get(query_id, [])[:_NEIGHBOR_COUNT] for query_id in block]
        columns = np.unique([*neighbors[block].ravel(), *(document for ids in labeled for document in ids)])
        for row, is_related in enumerate(graph.find_related(block, columns), start):
            mined = neighbors[query_ids[row]]
            is_distinct = document_vectors[mined] @ document_vectors[document_ids[row]] < _DUPLICATE_COSINE
            candidates = np.array([*dict.fromkeys([*labeled[row - start], *mined[is_distinct & (mined >= 0)]])], int)
            selected = candidates[~is_related[np.searchsorted(columns, candidates)]][:_NEGATIVE_COUNT]
            negatives[row, : len(selected)] = selected
    return negatives


def _select_readable_pairs(request: EmbeddingRequest, model: Model) -> tuple[Examples, Examples, RowCounts]:
    """Return the training and validation rows in whose two texts the tokenizer finds tokens."""
    splits, counts = [], RowCounts(rejected=request.plan.rejected_count)
    for name in ("train", "valid"):
        examples = Examples.load(request.files[name])
        texts = [(text,) for texts in examples.inputs for text in texts]
        windows = model.tokenizer.build_windows(texts, "cut")
        is_readable = np.bincount(windows.input_indices // 2, minlength=len(examples)) == 2
        splits.append(examples.take(np.flatnonzero(is_readable)))
        counts.rejected += int((~is_readable).sum())
        is_truncated = windows.truncated.copy()
        if name == "train" and request.spec.max_length:
            is_truncated[windows.input_indices] |= windows.lengths > request.spec.max_length
        counts.truncated += int(is_truncated.reshape(-1, 2).any(1).sum())
    train, valid = splits
    total = counts.rejected + len(train) + len(valid)
    if counts.rejected > request.spec.max_errors * total or RELEVANT not in train.count_labels():
        raise InputError(
            f"{counts.rejected:,} of {total:,} rows are invalid or have a text in which the model finds no tokens. "
            "Choose a --model that knows their words, or raise --max-errors to train without them."
        )
    return train, valid, counts
