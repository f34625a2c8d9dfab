"""Child-process entry points: cluster a sample of the distinct texts, name the clusters, and label every row."""

import numpy as np
import pyarrow as pa
import xxhash

from sentmill.jobs.core.progress import ProgressReporter
from sentmill.jobs.corpus.arrays import read_arrays, write_arrays
from sentmill.jobs.corpus.payloads import StageResult
from sentmill.jobs.corpus.results import write_results
from sentmill.jobs.corpus.rows import Corpus
from sentmill.jobs.corpus.vectors import Indices, Vectors
from sentmill.jobs.inference.device import Device
from sentmill.jobs.inference.model import Model
from sentmill.jobs.inference.pooling import normalize_vectors
from sentmill.jobs.inference.weights import Floats
from sentmill.jobs.kinds.discovery.clustering import cluster_vectors, compute_centroids
from sentmill.jobs.kinds.discovery.naming import build_names, find_keywords
from sentmill.jobs.kinds.discovery.payloads import (
    CLUSTER,
    CLUSTER_STAGE,
    LABEL,
    Catalog,
    DiscoveryRequest,
    Topic,
    read_catalog,
)
from sentmill.jobs.kinds.discovery.prototypes import fit_prototypes, select_defining_rows
from sentmill.jobs.scoring.scorer import round_scores
from sentmill.jobs.training.heartbeat import run_with_heartbeats
from sentmill.storage.records import Json

# The texts that are clustered. Their neighbor search takes quadratic time.
SAMPLE_SIZE = 16_000
# The characters of a text that count for its words, and that an example shows.
_LEXICAL_CHARACTERS, _EXAMPLE_CHARACTERS = 1000, 200
# A saved text must fit in a spreadsheet's cell.
_SAVED_CHARACTERS = 16_000
_EXAMPLE_COUNT = 3
_MAP_POINTS = 2000


@CLUSTER.implement
def cluster_texts(request: DiscoveryRequest, device: Device, progress: ProgressReporter) -> StageResult:
    corpus = Corpus(request.shards)
    distinct, inverse = find_distinct_by_hash(corpus.texts, progress)
    request.spec.check_row_count(len(distinct), "different texts that the model can read")
    sample = distinct[:SAMPLE_SIZE]
    vectors, texts = corpus.vectors.take(sample), _take_texts(corpus.texts, sample, _LEXICAL_CHARACTERS)
    clustering = cluster_vectors(vectors, texts, request.spec.count, device, progress.send_heartbeat)
    centroids = compute_centroids(vectors, clustering.labels, clustering.count)
    prototypes = run_with_heartbeats(lambda: fit_prototypes(vectors, clustering.labels, centroids), progress)
    labels, scores = _assign_texts(corpus.vectors.select(distinct), clustering.labels, prototypes, centroids, progress)

    row_counts = np.bincount(labels[inverse])
    order = np.argsort(-row_counts, kind="stable")
    labels, centroids, prototypes = np.argsort(order)[labels], centroids[order], prototypes[order]
    sample_labels = labels[: len(sample)]
    model = Model(request.model.directory, request.model.cache_directory, device)

    def embed_phrases(phrases: list[str]) -> Floats:
        return normalize_vectors(model.run([*zip(phrases)], "fp32").values)

    keywords = run_with_heartbeats(lambda: find_keywords(texts, sample_labels, centroids, embed_phrases), progress)
    topics, defining_sums = [], []
    for label, name in enumerate(build_names(keywords)):
        progress.send_heartbeat()
        members = np.flatnonzero(sample_labels == label)
        central = members[np.argsort(-scores[members], kind="stable")[:_EXAMPLE_COUNT]]
        defining = members[select_defining_rows(vectors[members], prototypes[label])]
        defining_sums.append(vectors[defining].sum(0))
        examples = [_shorten_text(texts[row]) for row in central]
        defining_texts = _take_texts(corpus.texts, sample[defining], _SAVED_CHARACTERS)
        topics.append(Topic(name, int(row_counts[order[label]]), keywords[label], examples, defining_texts))
    write_arrays(
        request.output_path,
        labels=labels[inverse].astype(np.int16),
        scores=scores[inverse],
        map_labels=sample_labels[:_MAP_POINTS],
        map_features=clustering.features[:_MAP_POINTS],
        catalog=Catalog(topics, [*map(_shorten_text, texts[:_MAP_POINTS])]).encode_array(),
    )
    reproduced = (vectors @ normalize_vectors(np.array(defining_sums)).T).argmax(1) == sample_labels
    metadata = {
        "topic_count": len(topics),
        "distinct_texts": len(distinct),
        "clustered_texts": len(sample),
        "saved_topics_agreement": round(float(reproduced.mean()), 4),
    }
    metrics = {"topics": [*map(_describe_topic, topics)], "clustering": metadata}
    return StageResult(f"found {len(topics):,} topics in {len(sample):,} of {len(distinct):,} texts.", metrics)


@LABEL.implement
def label_rows(request: DiscoveryRequest, device: Device, progress: ProgressReporter) -> StageResult:
    corpus, path = Corpus(request.shards), request.results[CLUSTER_STAGE.name][0]
    indices, arrays = corpus.find_indices(request.start, request.stop), read_arrays(path)
    names = pa.array([topic.name for topic in read_catalog(path).topics])
    columns = {"topic": names.take(arrays["labels"][indices]), "topic_score": round_scores(arrays["scores"][indices])}
    write_results(request, corpus, indices, pa.table(columns))
    return StageResult(f"labeled {len(indices):,} rows.")


def find_distinct_by_hash(texts: pa.ChunkedArray, progress: ProgressReporter) -> tuple[Indices, Indices]:
    """Return the first index of each text, ignoring case and spacing, and each text's position among those.

    The indices are in order of hash, so a prefix is a random sample that does not depend on the order of the rows.
    """
    hashes = [np.zeros(0, np.uint64)]
    for chunk in texts.chunks:
        progress.send_heartbeat()
        keys = (" ".join(text.casefold().split()).encode() for text in chunk.to_pylist())
        hashes.append(np.fromiter(map(xxhash.xxh3_64_intdigest, keys), np.uint64, len(chunk)))
    return np.unique(np.concatenate(hashes), return_index=True, return_inverse=True)[1:]


def _assign_texts(
    vectors: Vectors, sample_labels: Indices, prototypes: Floats, centroids: Floats, progress: ProgressReporter
) -> tuple[Indices, Floats]:
    """Return each text's label and its cosine with that centroid. The first texts keep `sample_labels`."""
    labels, scores = np.empty(len(vectors), np.int64), np.empty(len(vectors), np.float32)
    for start, block in vectors.iterate_blocks():
        rows, known_labels = slice(start, start + len(block)), sample_labels[start : start + len(block)]
        labels[rows] = np.concatenate([known_labels, (block[len(known_labels) :] @ prototypes.T).argmax(1)])
        scores[rows] = np.einsum("ij,ij->i", block, centroids[labels[rows]]).clip(-1, 1)
        progress(rows.stop / len(vectors))
    return labels, scores


def _take_texts(texts: pa.ChunkedArray, indices: Indices, max_length: int) -> list[str]:
    """`ChunkedArray.take` would first concatenate all the chunks."""
    return [texts[index].as_py()[:max_length] for index in indices.tolist()]


def _shorten_text(text: str) -> str:
    """Return the start of `text` as one printable line."""
    line = " ".join("".join(character if character.isprintable() else " " for character in text).split())
    return line if len(line) <= _EXAMPLE_CHARACTERS else f"{line[: _EXAMPLE_CHARACTERS - 1]}…"


def _describe_topic(topic: Topic) -> Json:
    return {"name": topic.name, "rows": topic.row_count, "keywords": topic.keywords, "examples": topic.examples}
