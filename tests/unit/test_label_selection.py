import numpy as np

from sentmill.jobs.kinds.labels import selection
from sentmill.jobs.models.row_hashes import RowHashes


def generate_clusters(sizes):
    clusters = np.repeat(np.arange(len(sizes)), sizes)
    noise = np.random.default_rng(0).normal(0, 0.01, (len(clusters), 8))
    return (np.eye(8)[clusters] + noise).astype(np.float32), clusters


def test_each_cluster_is_chosen_once_before_any_twice_and_large_ones_first():
    features, clusters = generate_clusters([5, 40, 20, 10])
    chosen = selection.choose_candidates(features, np.ones(75, np.float32), 6)
    assert clusters[chosen[:4]].tolist() == [1, 2, 3, 0]
    assert len(set(chosen)) == 6


def test_partitions_give_the_requested_number_of_distinct_rows(monkeypatch):
    monkeypatch.setattr(selection, "_MAX_PARTITION_ROWS", 30)
    features, clusters = generate_clusters([30, 25, 20])
    chosen = selection.choose_candidates(features, np.ones(75, np.float32), 10)
    assert (len(set(chosen)), set(clusters[chosen])) == (10, {0, 1, 2})
    assert sorted(selection.choose_candidates(features, np.ones(75, np.float32), 100)) == list(range(75))


def test_a_row_stays_labeled_once_it_has_had_a_label():
    hashes = RowHashes()
    hashes.add({b"a", b"b"}, has_labels=False, is_training_split=False)
    hashes.add({b"b", b"c"}, has_labels=True, is_training_split=False)
    hashes.add({b"c", b"d"}, has_labels=False, is_training_split=True)
    assert (hashes.labeled, hashes.seen, hashes.fitted) == ({b"b", b"c"}, {b"a", b"b", b"c", b"d"}, set())
