"""Exact and indexed nearest-neighbor search, compared with a full sort."""

import numpy as np
import pytest

from sentmill.jobs.corpus import index as index_module
from sentmill.jobs.corpus import search
from sentmill.jobs.corpus.arrays import read_arrays, write_arrays
from sentmill.jobs.corpus.index import build_index, load_index
from sentmill.jobs.corpus.vectors import Vectors
from sentmill.jobs.inference.device import Device
from sentmill.jobs.inference.pooling import normalize_vectors

CPU = Device("cpu", 1)


def generate_clusters(row_count, dimension, seed):
    centers, rng = np.random.default_rng(0).normal(size=(60, dimension)), np.random.default_rng(seed)
    vectors = centers[rng.integers(60, size=row_count)] + 0.5 * rng.normal(size=(row_count, dimension))
    return normalize_vectors(vectors.astype(np.float32))


def search_with_numpy(queries, corpus, k):
    return search.search_exact(queries, corpus, k, CPU)


def search_with_torch(queries, corpus, k):
    return search.search_with_torch(Vectors.wrap(queries), corpus, min(k, len(corpus)), "cpu", search.ignore_progress)


@pytest.mark.parametrize("search_function", [search_with_numpy, search_with_torch])
@pytest.mark.parametrize("k", [1, 7, 150, 2000])
def test_exact_search_equals_a_stable_sort(monkeypatch, search_function, k):
    for name in ("_QUERY_BLOCK_ROWS", "_GPU_QUERY_BLOCK_ROWS", "_CORPUS_BLOCK_ROWS", "_GPU_CORPUS_BLOCK_ROWS"):
        monkeypatch.setattr(search, name, 32 if "QUERY" in name else 128)
    # Small integers give exact products, negative scores and many ties.
    queries, corpus = (np.random.default_rng(n).integers(-2, 3, (n, 4)).astype(np.float32) for n in (70, 1000))
    found = search_function(queries, Vectors(np.split(corpus, [100, 101, 700])), k)
    expected = np.argsort(-(queries @ corpus.T), kind="stable")[:, :k]
    np.testing.assert_array_equal(found.indices, expected)
    np.testing.assert_array_equal(found.scores, np.take_along_axis(queries @ corpus.T, expected, 1))


def test_exact_search_accepts_empty_inputs():
    vectors = generate_clusters(3, 8, 1)
    assert search_with_numpy(vectors, Vectors([]), 5).indices.shape == (3, 0)
    assert search_with_numpy(Vectors([]), vectors, 5).indices.shape == (0, 3)


def test_selected_vectors_index_the_concatenated_blocks():
    matrix = generate_clusters(50, 4, 1)
    selected = Vectors(np.split(matrix, [10, 30])).select(np.arange(49, 0, -2)).select(np.arange(2, 20))
    expected = matrix[49:0:-2][2:20]
    np.testing.assert_array_equal(selected[:], expected)
    np.testing.assert_array_equal(selected.take(np.array([[3, 0], [17, 3]])), expected[[[3, 0], [17, 3]]])


@pytest.fixture
def unaffordable_exact_search(monkeypatch):
    for name in ("_MAX_EXACT_CPU_OPERATIONS", "_MIN_INDEXED_QUERIES", "_MIN_INDEXED_ROWS"):
        monkeypatch.setattr(index_module, name, 0)


@pytest.mark.parametrize("dimension", [32, 15])
def test_stored_index_has_the_required_recall_on_other_queries(tmp_path, unaffordable_exact_search, dimension):
    corpus, queries = generate_clusters(20_000, dimension, 1), generate_clusters(3000, dimension, 2)
    built = build_index(corpus, queries[:1000], 10, CPU)
    index = load_index(read_arrays(write_arrays(tmp_path / "index", **built.to_arrays())), corpus, CPU)
    assert index.metrics == built.metrics and index.metrics["method"] == "approximate"
    found, expected = index.search(queries[1000:]), search_with_numpy(queries[1000:], corpus, 10)
    recall = (found.indices[:, :, None] == expected.indices[:, None]).any(1).mean()
    assert recall >= 0.98 and recall == pytest.approx(index.metrics["recall"], abs=0.01)


def test_search_is_exact_if_the_index_cannot_reach_the_recall_cheaply(unaffordable_exact_search):
    vectors = normalize_vectors(np.random.default_rng(0).normal(size=(1500, 64)).astype(np.float32))
    assert build_index(vectors, vectors, 10, CPU).metrics == {"method": "exact", "recall": 1.0}
