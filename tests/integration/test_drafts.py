"""Drafts of tiny fine-tuned topic models."""

import random

import numpy as np
import pandas as pd
import pytest

from sentmill.jobs.core.progress import ProgressReporter
from sentmill.jobs.inference.device import Device
from sentmill.jobs.inference.model import Model, ModelOutputs
from sentmill.jobs.inference.tokenization.texts import TextColumns
from sentmill.jobs.kinds.topics.scorer import TopicScorer
from sentmill.jobs.kinds.topics.spec import TopicsSpec
from sentmill.jobs.scoring.draft_sizing import MAX_TRAINING_ROWS, count_training_rows
from sentmill.jobs.scoring.drafts import Draft, check_draft, choose_min_margin, fit_draft, score_with_draft
from sentmill.jobs.scoring.ngram_classifier import fit_ngram_classifier
from sentmill.jobs.scoring.precision import measure_agreement
from tests.support.models import MAX_LENGTH, WORDS, generate_sentences, save_transformer

KEYWORDS = ["goal", "market", "rain"]
OTHER_WORDS = [word for word in WORDS if word not in KEYWORDS]
PROGRESS = ProgressReporter(lambda message: None)


def generate_texts(count, seed):
    """Return texts that have one keyword each, or in one of ten, two."""
    rng = random.Random(seed)
    rows = [rng.choices(OTHER_WORDS, k=6) + rng.sample(KEYWORDS, 1 + (rng.random() < 0.1)) for _ in range(count)]
    return [" ".join(rng.sample(words, len(words))) for words in rows]


def build_columns(texts):
    return TextColumns.from_rows([(text,) for text in texts])


def train_classifier(directory, is_multi_label):
    import torch
    import transformers

    problem_type = "multi_label_classification" if is_multi_label else "single_label_classification"
    save_transformer(directory, labels=KEYWORDS, problem_type=problem_type, initializer_range=0.05)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(directory)
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    optimizer = torch.optim.Adam(model.parameters(), 0.004)
    loss = torch.nn.BCEWithLogitsLoss() if is_multi_label else torch.nn.CrossEntropyLoss()
    for step in range(150):
        texts = generate_texts(32, 1000 + step)
        targets = torch.tensor([[float(keyword in text.split()) for keyword in KEYWORDS] for text in texts])
        logits = model(**tokenizer(texts, padding=True, return_tensors="pt")).logits
        loss(logits, targets if is_multi_label else targets / targets.sum(1, keepdim=True)).backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(directory)
    return directory


@pytest.fixture(scope="module")
def directories(tmp_path_factory):
    return {name: train_classifier(tmp_path_factory.mktemp(name), name == "multi") for name in ("single", "multi")}


@pytest.fixture(scope="module")
def models(directories, tmp_path_factory):
    return {name: Model(path, tmp_path_factory.mktemp("cache"), Device("cpu", 1)) for name, path in directories.items()}


def fit_and_check(scorer, texts):
    check_sample, sample = build_columns(texts[:1000]), build_columns(texts[1000:])
    reference = scorer.score(check_sample, "fp32", None)
    draft = fit_draft(scorer, sample, check_sample, reference, "fp32", PROGRESS)
    return draft, check_draft(scorer, draft, check_sample, reference, "fp32", PROGRESS)


@pytest.mark.parametrize(
    ("name", "options", "min_drafted_count"),
    [("single", {}, 1000), ("single", {"min_score": 0.9}, 1000), ("single", {"top_k": 2}, 0), ("multi", {}, 1000)],
)
def test_a_draft_keeps_the_limits_on_unseen_rows(models, tmp_path, name, options, min_drafted_count):
    scorer = TopicScorer(TopicsSpec(model="m", **options), models[name], {})
    draft, agreement = fit_and_check(scorer, generate_texts(3500, 1))
    draft.save(tmp_path / "draft")
    texts = build_columns(generate_texts(2000, 2))
    scores, _, drafted_count = score_with_draft(
        scorer, Draft.load(tmp_path / "draft"), texts, "fp32", agreement["agrees"], PROGRESS
    )
    assert drafted_count >= min_drafted_count
    assert measure_agreement(scorer, scores, scorer.score(texts, "fp32", None))["agrees"]
    in_memory, _, _ = score_with_draft(scorer, draft, texts, "fp32", agreement["agrees"], PROGRESS)
    np.testing.assert_array_equal(in_memory["score"], scores["score"])


@pytest.mark.parametrize("long", ["cut", "chunks"])
def test_unusually_long_and_unreadable_texts_go_to_the_full_model(models, long):
    scorer = TopicScorer(TopicsSpec(model="m", long=long), models["single"], {})
    draft, _ = fit_and_check(scorer, generate_texts(3500, 1))
    texts = build_columns(["goal " * MAX_LENGTH + "rain " * 200, "สวัสดี"])
    scores, _, drafted_count = score_with_draft(scorer, draft, texts, "fp32", True, PROGRESS)
    assert drafted_count == 0
    np.testing.assert_array_equal(scores["score"], scorer.score(texts, "fp32", None)["score"])
    assert scores["truncated"].tolist() == [long == "cut", False]
    assert np.isnan(score_with_draft(scorer, draft, texts[1:], "fp32", True, PROGRESS)[0]["score"]).all()


def test_an_ngram_classifier_needs_no_embeddings(models):
    model, texts = models["single"], build_columns(generate_texts(600, 5))
    probabilities = TopicScorer(TopicsSpec(model="m"), model, {}).score(texts, "fp32", None)["probabilities"]
    embeddings = np.zeros((model.tokenizer.backend.get_vocab_size(), 0), np.float32)
    _, held_out = fit_ngram_classifier(
        model.tokenizer.build_windows(texts, "cut"), embeddings, probabilities, False, PROGRESS.send_heartbeat
    )
    assert (held_out.argmax(1) == probabilities.argmax(1)).mean() > 0.9


def test_a_draft_that_disagrees_scores_nothing_and_its_sample_is_reused(models):
    scorer = TopicScorer(TopicsSpec(model="m"), models["single"], {})
    sample = generate_texts(3500, 1)
    draft, _ = fit_and_check(scorer, sample)
    draft.classifier.weights = np.roll(draft.classifier.weights, 1, axis=1)
    texts = build_columns(sample[-500:] + generate_texts(500, 3))
    reference = scorer.score(texts, "fp32", None)
    assert not check_draft(scorer, draft, texts, reference, "fp32", PROGRESS)["agrees"]
    # Mark the stored outputs, to tell them from recomputed ones.
    draft.sample_outputs.values[:] /= 2
    scores, _, drafted_count = score_with_draft(scorer, draft, texts, "fp32", False, PROGRESS)
    assert drafted_count == 0
    np.testing.assert_array_equal(scores["ranked"], reference["ranked"])
    np.testing.assert_allclose(scores["score"][:, 0], reference["score"][:, 0] * np.repeat([0.5, 1], 500), atol=1e-4)


def test_a_draft_is_not_fitted_on_the_texts_of_the_check(models):
    scorer = TopicScorer(TopicsSpec(model="m"), models["single"], {})
    texts = build_columns(generate_sentences(2900))
    assert fit_draft(scorer, texts, texts[:1000], scorer.score(texts[:1000], "fp32", None), "fp32", PROGRESS) is None


def test_the_margin_threshold_protects_a_rare_label(models):
    """A draft that misses a label with 0.1% of the rows would pass the agreement check."""
    scorer = TopicScorer(TopicsSpec(model="m"), models["single"], {})
    logits = np.linspace(9, 6, 4000)[:, None] * [1, 0, 0]
    drafted = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    full = drafted.copy()
    full[3000:3004] = [0, 1, 0]
    draft_scores, full_scores = (scorer.build_scores(ModelOutputs(p, np.zeros(4000, bool))) for p in (drafted, full))
    assert measure_agreement(scorer, draft_scores, full_scores)["agrees"]
    assert 2900 < (draft_scores["margin"] >= choose_min_margin(scorer, draft_scores, full_scores)).sum() <= 3000


def test_only_large_jobs_with_automatic_precision_have_a_draft(models):
    assert [count_training_rows(count) for count in (9999, 10_000, 10**9)] == [0, 4000, MAX_TRAINING_ROWS]
    model_config = models["single"].model_config
    specs = [TopicsSpec(), TopicsSpec(draft=False), TopicsSpec(precision="fp32"), TopicsSpec(precision="int8")]
    assert [spec.allows_draft(model_config) for spec in specs] == [True, False, False, False]


def test_a_job_reports_its_draft_and_matches_the_full_model(sentmill, directories):
    texts = generate_texts(10_000, 4)
    texts[5] = " "
    pd.DataFrame({"text": texts}).to_csv(sentmill.directory / "in.csv", index=False)
    command = ("score", "topics", "in.csv", "--model", directories["single"])
    metrics = sentmill.run_json(*command, "-o", "draft.csv")["metrics"]
    [check] = metrics["checks"].values()
    assert check["agreement"][f"draft+{check['engine']}"]["agrees"]
    assert 0.3 < metrics["drafted_fraction"] < 0.5
    assert "drafted_fraction" not in sentmill.run_json(*command, "-o", "full.csv", "--no-draft")["metrics"]
    drafted, full = (pd.read_csv(sentmill.directory / name) for name in ("draft.csv", "full.csv"))
    assert drafted["error"].notna().tolist() == [index == 5 for index in range(len(texts))]
    assert (drafted["topic"] == full["topic"]).mean() >= 0.99
    assert (drafted["topic_score"] - full["topic_score"]).abs().mean() <= 0.02
