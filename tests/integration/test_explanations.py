"""Explanations list the words that most support a decision, with the score that is lost without each."""

import json

import numpy as np
import pytest
from scipy.special import logit

from sentmill.jobs.data.shards import write_shard
from sentmill.jobs.inference.device import Device
from sentmill.jobs.inference.model import Model
from sentmill.jobs.kinds.relevance.scorer import RelevanceScorer
from sentmill.jobs.kinds.relevance.spec import RelevanceSpec
from sentmill.jobs.kinds.topics.scorer import TopicScorer
from sentmill.jobs.kinds.topics.spec import TopicsSpec
from sentmill.jobs.scoring import explanation
from sentmill.jobs.scoring.explanation import list_distinct_words, remove_words
from tests.support.labeled import KEYWORDS, generate_topic_rows
from tests.support.models import generate_sentences

TEXTS = [(text,) for text in generate_sentences(6)]


def load_model(directory, tmp_path):
    return Model(directory, tmp_path / "cache", Device("cpu", 1))


def explain_rows(scorer, inputs):
    return [column.to_pylist() for column in scorer.explain(inputs, "fp32", lambda _: None)]


def check_words(listed, words, weights, direction=1):
    top_indices = np.argsort(-direction * weights)[:5]
    assert [item["word"] for item in listed] == [words[index] for index in top_indices]
    assert [item["weight"] for item in listed] == pytest.approx(weights[top_indices], abs=1e-3)


@pytest.mark.parametrize(("threshold", "direction"), [(0, 1), (1, -1)])
def test_relevance_words_support_the_decision(tiny_models, tmp_path, threshold, direction):
    spec = RelevanceSpec(explain=True, threshold=threshold)
    scorer = RelevanceScorer(spec, load_model(tiny_models.cross_encoder(), tmp_path), {})
    pairs = [("my old dog", text) for (text,) in TEXTS]
    for (query, passage), listed in zip(pairs, explain_rows(scorer, pairs)[1], strict=True):
        words = list_distinct_words(passage)
        variants = [(query, remove_words(passage, removed)) for removed in (set(), *({word} for word in words))]
        log_odds = logit(scorer.score(variants, "fp32", None)["score"])
        check_words(listed, words, log_odds[0] - log_odds[1:], direction)


@pytest.mark.parametrize("kind", ["classifier", "tagger", "encoder"])
def test_topic_words_support_the_best_topic(tiny_models, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(explanation, "_BLOCK_CHARACTERS", 500)
    spec = TopicsSpec(explain=True, top_k=4, topics="dog,bank,rain" if kind == "encoder" else None)
    files = {"reference": write_shard(spec.build_reference_table(), tmp_path / "topics")} if spec.topics else {}
    scorer = TopicScorer(spec, load_model(getattr(tiny_models, kind)(), tmp_path), files)
    for (text,), listed in zip(TEXTS, explain_rows(scorer, TEXTS)[0], strict=True):
        words = list_distinct_words(text)
        scores = scorer.score([(text,), *((remove_words(text, {word}),) for word in words)], "fp32", None)
        values = scores["score"][scores["ranked"] == scores["ranked"][0, 0]]
        values = values if spec.topics else logit(values)
        check_words(listed, words, values[0] - values[1:])


def test_a_text_that_is_unreadable_without_its_word_gets_a_finite_weight(tiny_models, tmp_path):
    spec = TopicsSpec(explain=True, topics="dog,bank", method="words")
    files = {"reference": write_shard(spec.build_reference_table(), tmp_path / "topics")}
    scorer = TopicScorer(spec, load_model(tiny_models.encoder(), tmp_path), files)
    [[single, several]] = explain_rows(scorer, [("dog",), ("my old bank",)])
    assert single == [{"word": "dog", "weight": 0}]
    assert several[0]["word"] == "bank"


def test_a_shard_without_a_readable_row_gets_empty_columns(tiny_models, tmp_path):
    topics = TopicScorer(TopicsSpec(explain=True), load_model(tiny_models.classifier(), tmp_path / "topics"), {})
    relevance = RelevanceScorer(RelevanceSpec(explain=True), load_model(tiny_models.cross_encoder(), tmp_path), {})
    assert (explain_rows(topics, []), explain_rows(relevance, [])) == ([[]], [[], []])


def test_a_frozen_model_and_its_static_student_name_the_keyword(sentmill, tiny_models):
    base = tiny_models.base()
    sentmill.write("train.csv", generate_topic_rows(600))
    sentmill.write("test.csv", generate_topic_rows(30, seed=1))
    sentmill("train", "topics", "train.csv", "--model", base, "--frozen", "--name", "frozen")
    static = ("--student", "static", "--base", base, "--epochs", 8)
    sentmill("distill", "frozen", "--texts", "train.csv", "--text", "text", *static, "--name", "static")
    for name in ("frozen", "static"):
        sentmill("score", "topics", "test.csv", "--text", "text", "--model", name, "--explain", "-o", f"{name}.csv")
        rows = [row for row in sentmill.read(f"{name}.csv") if row["topic"] == row["label"]]
        assert len(rows) >= 20
        assert np.mean([json.loads(row["topic_words"])[0]["word"] in KEYWORDS[row["label"]] for row in rows]) > 0.8
