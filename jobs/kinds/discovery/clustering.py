"""Cluster unit vectors: smooth them over their nearest-neighbor graph, then run Ward's method and k-means."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.cluster.hierarchy import fcluster, linkage
from sklearn.feature_extraction.text import HashingVectorizer, TfidfTransformer

from sentmill.jobs.corpus.search import search_exact
from sentmill.jobs.corpus.vectors import Indices
from sentmill.jobs.inference.device import Device
from sentmill.jobs.inference.pooling import normalize_vectors
from sentmill.jobs.inference.weights import Floats

# The nearest `_CANDIDATE_COUNT` texts are reranked, and the best `_NEIGHBOR_COUNT` become edges.
_CANDIDATE_COUNT, _NEIGHBOR_COUNT = 50, 15
# In reranking: the weight of shared words, and the penalty for a text that is near to many (a hub).
_LEXICAL_WEIGHT, _HUBNESS_WEIGHT = 0.3, 0.5
# The weight of an edge that is not mutual.
_ONE_WAY_WEIGHT = 0.2
_DIMENSION, _SMOOTHING_STEPS = 64, 4
# Ward's method takes quadratic memory, so it runs on this many texts. It only initializes k-means.
_WARD_ROWS = 4000
# A vector this near to the mean equals it. Normalizing the difference would turn rounding errors into clusters.
_ROUNDING_ERROR = 1e-4
_MAX_KMEANS_STEPS = 15
_MAX_CHOSEN_COUNT = 300
# The silhouette of noise rises with the cluster count, by about 1 / rows for each cluster. The rows are clipped to
# this range, so that a small input can have several topics, and a large one needs evidence for each further topic.
_PENALTY_ROWS = 200, 3000


@dataclass(frozen=True)
class Clustering:
    # From 0 to `count - 1`. No cluster is empty.
    labels: Indices
    count: int
    # The smoothed unit vectors.
    features: Floats


def cluster_vectors(
    vectors: Floats, texts: Sequence[str], count: int | None, device: Device, send_heartbeat: Callable[[], None]
) -> Clustering:
    """Return `count` clusters, or as many as score best. The rows must be in random order."""
    offsets = vectors - vectors.mean(0, np.float64).astype(np.float32)
    centered = normalize_vectors(offsets * (np.linalg.norm(offsets, axis=1, keepdims=True) > _ROUNDING_ERROR))
    features = centered @ np.linalg.eigh(centered.T @ centered)[1][:, -_DIMENSION:]
    single = Clustering(np.zeros(len(vectors), np.int64), 1, features)
    if count == 1 or (not count and len(vectors) < 4):
        return single
    neighbor_count = min(_NEIGHBOR_COUNT, max(2, len(vectors) // (count or 6)))
    graph = build_graph(centered, texts, neighbor_count, device, send_heartbeat)
    transitions = sparse.diags_array(1 / graph.sum(1)) @ graph
    for _ in range(_SMOOTHING_STEPS):
        features = transitions @ features
    features = normalize_vectors(features)
    tree = linkage(features[:_WARD_ROWS], "ward")
    tree[:, 2] = np.arange(len(tree))  # Without tied heights, a cut gives exactly the requested count.

    def cut_tree(count: int) -> Clustering:
        send_heartbeat()
        return Clustering(_run_kmeans(features, fcluster(tree, count, "maxclust") - 1, count), count, features)

    if count:
        return cut_tree(count)
    max_count = min(_MAX_CHOSEN_COUNT, max(2, len(vectors) // 3))
    candidates = [cut_tree(count) for count in np.unique(np.geomspace(2, max_count, 28).round().astype(int)).tolist()]
    graph = graph - sparse.diags_array(graph.diagonal())
    scores = [_score_clustering(candidate, centered, graph) for candidate in candidates]
    return candidates[np.argmax(scores)] if max(scores) > 0 else single


def build_graph(
    vectors: Floats, texts: Sequence[str], neighbor_count: int, device: Device, send_heartbeat: Callable[[], None]
) -> sparse.csr_array:
    """Return a symmetric matrix of edge weights. A text is usually its own first neighbor."""
    candidates, cosines = search_exact(vectors, vectors, _CANDIDATE_COUNT, device, lambda _: send_heartbeat())
    word_counts = HashingVectorizer(alternate_sign=False, norm=None, dtype=np.float32).transform(texts)
    words = sparse.csr_array(TfidfTransformer(sublinear_tf=True).fit_transform(word_counts))
    overlaps = np.column_stack([(words * words[column]).sum(1) for column in candidates.T])
    hubness = cosines[:, 1 : neighbor_count + 1].mean(1)
    order = np.argsort(_HUBNESS_WEIGHT * hubness[candidates] - cosines - _LEXICAL_WEIGHT * overlaps, kind="stable")
    neighbors = np.take_along_axis(candidates, order[:, :neighbor_count], 1)
    rows, ranks = np.indices(neighbors.shape).reshape(2, -1)
    weights = (1 / np.sqrt(1 + ranks)).astype(np.float32)
    edges = sparse.csr_array((weights, (rows, neighbors.ravel())), (len(vectors), len(vectors)))
    return edges.minimum(edges.T) + _ONE_WAY_WEIGHT * (edges + edges.T)


def build_memberships(labels: Indices, count: int) -> sparse.csr_array:
    """Return the [clusters, rows] indicator matrix of `labels`."""
    return sparse.csr_array((np.ones(len(labels), np.float32), (labels, np.arange(len(labels)))), (count, len(labels)))


def compute_centroids(vectors: Floats, labels: Indices, count: int) -> Floats:
    return normalize_vectors(build_memberships(labels, count) @ vectors)


def _run_kmeans(features: Floats, initial_labels: Indices, count: int) -> Indices:
    """Run spherical k-means from the labels of the first rows. Stop before a step that would empty a cluster."""
    labels = (features @ compute_centroids(features[: len(initial_labels)], initial_labels, count).T).argmax(1)
    labels[: len(initial_labels)] = initial_labels
    for _ in range(_MAX_KMEANS_STEPS):
        updated = (features @ compute_centroids(features, labels, count).T).argmax(1)
        if np.array_equal(updated, labels) or not np.bincount(updated, minlength=count).all():
            break
        labels = updated
    return labels


def _score_clustering(clustering: Clustering, vectors: Floats, graph: sparse.csr_array) -> float:
    """Return modularity times the penalized cosine silhouette. Alone, one gives too few clusters and one too many."""
    labels, rows = clustering.labels, np.arange(len(vectors))
    memberships = build_memberships(labels, clustering.count)
    flows = (memberships @ graph @ memberships.T).toarray() / graph.sum()
    modularity = flows.trace() - np.square(flows.sum(1)).sum()
    sizes = memberships.sum(1)
    # The mean cosine distance to a cluster's members is the distance to their mean.
    distances = 1 - vectors @ (memberships @ vectors).T / sizes
    inner = distances[rows, labels] * sizes[labels] / np.maximum(sizes[labels] - 1, 1)
    distances[rows, labels] = np.inf
    outer = distances.min(1)
    silhouette = np.mean((outer - inner) / np.maximum(np.maximum(inner, outer), 1e-9) * (sizes[labels] > 1))
    return float(max(modularity, 0) * (silhouette - clustering.count / np.clip(len(vectors), *_PENALTY_ROWS)))
