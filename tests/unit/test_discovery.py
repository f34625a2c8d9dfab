import numpy as np
import pytest
from sklearn.metrics import adjusted_mutual_info_score

from sentmill.jobs.inference.device import Device
from sentmill.jobs.inference.pooling import normalize_vectors
from sentmill.jobs.kinds.discovery.clustering import cluster_vectors, compute_centroids
from sentmill.jobs.kinds.discovery.naming import build_names, extract_phrases, find_keywords
from sentmill.jobs.kinds.discovery.prototypes import fit_prototypes, select_defining_rows
from sentmill.jobs.report.point_map import PointMap, build_point_map


def generate_clusters(row_count, count, noise=1.0, offset=0):
    rng = np.random.default_rng(0)
    labels = rng.integers(count, size=row_count)
    vectors = rng.normal(size=(count, 48))[labels] + noise * rng.normal(size=(row_count, 48)) + offset
    return normalize_vectors(vectors.astype(np.float32)), labels


def cluster(vectors, count=None):
    return cluster_vectors(vectors, ["!"] * len(vectors), count, Device("cpu", 1), lambda: None)


@pytest.mark.parametrize(("count", "offset"), [(3, 0), (12, 0), (12, 5)])
def test_the_count_of_separate_clusters_is_found_even_if_all_cosines_are_high(count, offset):
    vectors, labels = generate_clusters(400, count, offset=offset)
    clustering = cluster(vectors)
    assert abs(clustering.count - count) <= 1
    assert adjusted_mutual_info_score(labels, clustering.labels) > 0.95


@pytest.mark.parametrize(("row_count", "count"), [(1, 1), (2, 2), (3, 2), (9, 9), (60, 50)])
@pytest.mark.parametrize("noise", [0, 1])
def test_a_given_count_is_exact_even_for_identical_vectors(row_count, count, noise):
    assert set(cluster(generate_clusters(row_count, 1, noise)[0], count).labels) == set(range(count))


@pytest.mark.parametrize("row_count", [1, 3, 4, 50])
def test_vectors_that_differ_by_rounding_errors_are_one_topic(row_count):
    assert cluster(generate_clusters(row_count, 1, noise=1e-6)[0]).count == 1


@pytest.mark.parametrize("offset", [0, 5])
def test_prototypes_and_their_defining_rows_reproduce_labels_that_centroids_do_not(offset):
    vectors, labels = generate_clusters(600, 8, offset=offset)
    labels = np.where(labels < 6, 0, labels - 5)
    vectors[labels == 1] = normalize_vectors(vectors[labels == 1] + 1.5 * vectors[labels == 0][0])
    centroids = compute_centroids(vectors, labels, 3)
    prototypes = fit_prototypes(vectors, labels, centroids)
    members = [vectors[labels == label] for label in range(3)]
    sums = [
        rows[select_defining_rows(rows, prototype)].sum(0) for rows, prototype in zip(members, prototypes, strict=True)
    ]
    centroid_accuracy, prototype_accuracy, saved_accuracy = (
        np.mean((vectors @ normalize_vectors(np.array(centers)).T).argmax(1) == labels)
        for centers in (centroids, prototypes, sums)
    )
    assert min(prototype_accuracy, saved_accuracy) > centroid_accuracy + 0.02


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("How do I change my PIN?", {"change", "change my pin", "pin"}),
        ("Top up failed, twice", {"top", "top up", "top up failed", "failed", "twice"}),
        ("ann@example.org https://example.org/a <br> &amp; A1234 x9y refund", {"refund"}),
        ("Überweisung fehlgeschlagen", {"überweisung", "fehlgeschlagen", "überweisung fehlgeschlagen"}),
        ("申请退款。", {"申请", "申请退", "申请退款", "请退", "请退款", "退款"}),
        ("a" * 500, set()),
    ],
)
def test_phrases_have_content_words_at_both_ends_and_no_identifiers(text, expected):
    assert set(extract_phrases(text)) == expected


def test_keywords_are_specific_to_their_cluster():
    texts = [f"bonjour, {word}" for word in ("colis perdu", "colis", "colis", "facture", "facture", "facture fausse")]
    keywords = find_keywords(texts, np.repeat([0, 1], 3), np.ones((2, 1)), lambda phrases: np.ones((len(phrases), 1)))
    assert [phrases[0] for phrases in keywords] == ["colis", "facture"]
    assert not any("bonjour" in phrases for phrases in keywords)


def test_a_phrase_that_is_frequent_by_chance_is_no_keyword():
    signatures = ["sara"] * 7 + ["john"] * 23 + ["sara"] * 4 + ["john"] * 26
    labels = np.repeat([0, 1], 30)
    texts = [f"{('parcel', 'invoice')[label]}. {name}" for label, name in zip(labels, signatures, strict=True)]
    keywords = find_keywords(texts, labels, np.ones((2, 1)), lambda phrases: np.ones((len(phrases), 1)))
    assert keywords == [["parcel"], ["invoice"]]


def test_names_are_distinct_and_repeat_no_word():
    card = ["card", "lost cards", "card stolen", "wallet", "bag"]
    names = build_names([card, card, card, [], []])
    assert names == ["lost cards, wallet", "lost cards, wallet, bag", "lost cards, wallet, bag 3", "topic 4", "topic 5"]


def test_map_labels_stay_inside_the_map_and_do_not_overlap():
    coordinates = np.array([[0, 0], [0.001, 0], [1, 1]])
    point_map = build_point_map(coordinates, np.arange(3), ["first topic", "second", "x" * 99], [*"abc"])
    assert [label.text[:5] for label in point_map.labels] == ["first", "xxxxx"]
    assert all(label.width / 2 <= label.x <= PointMap.width - label.width / 2 + 0.1 for label in point_map.labels)
