"""The lexical similarities, their weights, and approximate search by the fused score."""

import math
import random
from collections import Counter
from itertools import product

import numpy as np
import pyarrow as pa
import pytest

from sentmill.jobs.corpus.arrays import read_arrays, write_arrays
from sentmill.jobs.corpus.index import NeighborIndex
from sentmill.jobs.corpus.search import ignore_progress
from sentmill.jobs.corpus.vectors import Vectors
from sentmill.jobs.inference.device import Device
from sentmill.jobs.inference.pooling import normalize_vectors
from sentmill.jobs.matching import lexical
from sentmill.jobs.matching import searcher as searcher_module
from sentmill.jobs.matching.fusion import TERM_KINDS, choose_weights
from sentmill.jobs.matching.searcher import Queries, Searcher, load_searcher

CPU = Device("cpu", 1)


def to_column(texts):
    return pa.chunked_array([texts], pa.string())


def score_texts(kind, queries, corpus):
    index = lexical.build_term_index(kind, to_column(corpus), ignore_progress)
    return lexical.QueryTable(index, index.encode_queries(to_column(queries))).score_range(0, len(corpus)).T


def test_word_scores_are_bm25_relative_to_the_query_itself(monkeypatch):
    monkeypatch.setattr(lexical, "_BLOCK_BYTES", 16)
    corpus, query = ["red fox red", "fox", "blue hen fox cat dog", "hen"], "red fox owl"
    frequencies = Counter(word for text in corpus for word in set(text.split()))

    def compute_bm25(text):
        counts, length_factor = Counter(text.split()), 0.25 + 0.75 * len(text.split()) / 2.5
        return sum(
            math.log(24 / (frequencies[word] + 0.5)) * counts[word] / (counts[word] + 1.2 * length_factor)
            for word in query.split()
        )

    expected = [compute_bm25(text) / compute_bm25(query) for text in corpus]
    assert score_texts("words", [query], corpus)[0] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("kind", "query", "text"),
    [
        ("words", "The RUNNING dogs", "dog runs"),
        ("words", "Café Straße", "cafe\u0301 STRASSE"),
        ("words", "ＡＢＣ ١٢٣", "abc 123"),
        ("words", "Łukasz Sørensen", "Lukasz Sorensen"),
        ("trigrams", "Apt 3 , 1 Elm", "apt 3 1 elm"),
        ("words", "null\0byte", "null byte"),
        ("words", "😀", "😀\ufe0f"),
        ("trigrams", "PS-LX350H  black", "Black, PSLX350H"),
    ],
)
def test_variant_spellings_score_one(kind, query, text):
    assert score_texts(kind, [query], [text, "unrelated"])[0] == pytest.approx([1, 0], abs=1e-6)


@pytest.mark.parametrize(
    ("query", "corpus"),
    [("如何重置密码", ["忘记密码后怎样重置", "今天天气很好"]), ("ลืมรหัสผ่าน", ["วิธีเปลี่ยนรหัสผ่าน", "อากาศดี"])],
)
def test_unspaced_scripts_match_by_parts_of_a_run(query, corpus):
    related, unrelated = score_texts("words", [query], corpus)[0]
    assert related > 0.3 > unrelated


def test_trigrams_link_a_number_to_its_neighboring_words():
    # Without 11, which has the same digit as 1 next to both neighbors.
    numbers = list(product([*range(1, 11), 12, 13, 21], repeat=2))
    corpus = [f"{house} Elm Street, Apt {apartment}" for house, apartment in numbers]
    for template in ("{0} elm st apt {1}", "Apt #{1}, {0} Elm St."):
        scores = score_texts("trigrams", [template.format(*pair) for pair in numbers], corpus)
        assert scores.argmax(1).tolist() == list(range(len(corpus)))


@pytest.mark.parametrize("kind", TERM_KINDS)
def test_texts_without_terms_score_zero(kind):
    assert not score_texts(kind, ["?!", "word"], ["...", "--"]).any()


@pytest.mark.parametrize(
    ("queries", "corpus", "heaviest"),
    [
        (["Canon PowerShot SD1100 IS"], ["Sony Turntable PSLX350H", "Bose Speaker With Stand"], "trigrams"),
        (["How do I reset my password?", "Where is my card?"], ["Passwords", "Card delivery"], "dense"),
        (["Passwort"], ["Ich habe das Passwort vergessen", "Die Karte ist nicht angekommen"], "dense"),
    ],
)
def test_weights_follow_the_kind_of_text(queries, corpus, heaviest):
    weights = choose_weights("hybrid", to_column(queries), to_column(corpus))
    assert max(weights, key=weights.get) == heaviest and sum(weights.values()) == pytest.approx(1)


@pytest.mark.parametrize("weights", [{"dense": 0.5, "words": 0.2, "trigrams": 0.3}, {"words": 0.4, "trigrams": 0.6}])
def test_approximate_search_has_the_required_recall_on_other_queries(monkeypatch, tmp_path, weights):
    for name, value in {"_MAX_EXACT_PAIRS": 0, "_MIN_APPROXIMATE_QUERIES": 0, "_CANDIDATE_COST": 20}.items():
        monkeypatch.setattr(searcher_module, name, value)
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefghijklmnop", k=6)) for _ in range(1500)]
    word_ids = np.random.default_rng(0).integers(len(words), size=(6800, 4))
    texts = to_column([" ".join(words[index] for index in row) for row in word_ids])
    vectors = normalize_vectors(np.random.default_rng(1).normal(size=(len(words), 32)).astype("f")[word_ids].sum(1))
    corpus, queries = Vectors([vectors[:6000]]), Queries(texts[6000:], Vectors([vectors[6000:]]))
    indices = {kind: lexical.build_term_index(kind, texts[:6000], ignore_progress) for kind in TERM_KINDS}
    searcher, other_queries = (
        Searcher(weights, 0, NeighborIndex(corpus, 5, CPU), indices),
        queries.select(np.arange(400)),
    )
    expected = searcher.search(other_queries, ignore_progress)
    searcher.tune(queries.select(np.arange(400, 800)), None, ignore_progress)
    searcher = load_searcher(read_arrays(write_arrays(tmp_path / "index", **searcher.to_arrays())), corpus, CPU)
    found = searcher.search(other_queries, ignore_progress)
    assert searcher.metrics["method"] == "approximate"
    assert (found.scores >= expected.scores[:, -1:] - 1e-5).mean() >= 0.98
    is_same = found.indices == expected.indices
    np.testing.assert_allclose(found.scores[is_same], expected.scores[is_same], atol=1e-5)
