"""Candidate search and grouping for `dedupe`."""

import numpy as np
import pyarrow as pa
import pytest

from sentmill.jobs.corpus.search import ignore_progress
from sentmill.jobs.corpus.vectors import Vectors
from sentmill.jobs.inference.device import Device
from sentmill.jobs.inference.pooling import normalize_vectors
from sentmill.jobs.kinds.deduplication import candidates
from sentmill.jobs.kinds.deduplication.fingerprints import compute_signatures, hash_numbers, hash_texts
from sentmill.jobs.kinds.deduplication.grouping import assign_duplicates

CPU = Device("cpu", 1)


def find_neighbors(matrix, rows, min_cosine):
    vectors = Vectors.wrap(matrix)
    centers, cells = candidates.partition_vectors(vectors, CPU, ignore_progress)
    return candidates.find_vector_neighbors(vectors, centers, cells, rows, min_cosine, CPU, ignore_progress)


def test_a_chain_is_broken_where_a_row_does_not_match_the_kept_row():
    def score_pair(row, other_row):
        return 1 - 0.08 * (row - other_row)

    links = [(row, row - 1, score_pair(row, row - 1)) for row in range(1, 7)]
    kept_rows, scores = assign_duplicates(8, links, score_pair, 0.8)
    assert kept_rows.tolist() == [0, 0, 0, 3, 3, 3, 6, 7]
    assert scores.tolist() == pytest.approx([1, 0.92, 0.84, 1, 0.92, 0.84, 1, 1])


def test_a_row_joins_the_kept_row_with_the_highest_score():
    kept_rows, scores = assign_duplicates(3, [(2, 0, 0.85), (2, 1, 0.95)], None, 0.8)
    assert (kept_rows[2], scores[2]) == (1, 0.95)


def test_a_small_input_gets_its_exact_nearest_earlier_rows():
    matrix = normalize_vectors(np.random.default_rng(0).standard_normal((700, 8), np.float32))
    expected = {
        (row, int(other))
        for row in range(100, 700)
        for other in np.argsort(matrix[:row] @ matrix[row])[-candidates.NEIGHBOR_COUNT :]
        if matrix[row] @ matrix[other] >= 0.8
    }
    assert set(zip(*find_neighbors(matrix, np.arange(100, 700), 0.8), strict=True)) == expected


def test_the_partitioned_search_finds_planted_neighbors():
    rng = np.random.default_rng(0)
    originals = rng.standard_normal((20_000, 32), np.float32)
    copies = originals[:1000] + 0.4 * rng.standard_normal((1000, 32), np.float32)
    rows, neighbors = find_neighbors(normalize_vectors(np.vstack([originals, copies])), np.arange(20_000, 21_000), 0.8)
    assert (rows - 20_000 == neighbors).sum() >= 980


def test_equal_vectors_give_a_bounded_number_of_candidates():
    rows, neighbors = find_neighbors(np.full((40_000, 4), 0.5, np.float32), np.arange(39_000, 40_000), 0.8)
    assert len(set(rows)) == 1000
    assert len(rows) == 1000 * candidates.NEIGHBOR_COUNT
    assert (neighbors < candidates.MAX_CELL_ROWS).all()


def test_a_near_copy_is_found_among_the_rows_of_one_template():
    texts = [f"Your order {10_000 + row} has been shipped and will arrive this week." for row in range(5000)]
    texts += [text.replace("shipped", "shiped") for text in texts[:200]]
    neighbors = candidates.find_lexical_neighbors(compute_signatures(pa.array(texts)), hash_numbers(texts))
    assert neighbors[1].tolist() == [-1] * 5000 + list(range(200))


def test_a_signature_depends_only_on_its_own_text():
    texts = ["", "!!!", "a", "Hello, world", "你好世界", "long text " * 20_000, "hello   WORLD!"]
    signatures = compute_signatures(pa.array(texts))
    assert signatures.tolist() == [compute_signatures(pa.array([text]))[0].tolist() for text in texts]
    assert (signatures[3] == signatures[6]).all()
    assert (signatures[3] == signatures[4]).mean() < 0.2


def test_exact_duplicates_differ_only_in_case_spaces_and_unicode_composition():
    hashes = hash_texts(["Café  10²", " cafe\u0301\n10² ", "Café 102"]).tolist()
    assert hashes[0] == hashes[1] != hashes[2]
