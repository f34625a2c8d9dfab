"""From books and word vectors, or from a pretrained encoder, to a relatedness scorer."""

import json

import numpy as np
import pytest
import torch
from scipy import stats
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from tests.support.models import WORDS
from tests.support.skipthought import generate_rated_rows, write_documents, write_vectors

TEXTS = ("--text", "first", "--text", "second")
TINY_SIZES = ("--width", 32, "--word-width", 16, "--decoder-width", 8)


def get_column(rows, name):
    return [float(row[name]) for row in rows]


def test_four_detached_commands_turn_books_into_scores(sentmill, redis):
    write_documents(sentmill.directory / "books")
    write_vectors(sentmill.directory / "vectors.txt", [*WORDS, "Zebra"])
    sentmill.write("train.csv", generate_rated_rows(600))
    edge_cases = [("unknown", "qux zzz", "xyzzy", 3), ("added", "zebra", "Zebra", 5), ("empty", "", "the dog", 1)]
    sentmill.write("test.csv", [*generate_rated_rows(100, seed=1), *edge_cases])
    commands = [
        ("train", "skipthought", "books", "--name", "thoughts", *TINY_SIZES, "--epochs", 3, "--batch-size", 32),
        ("expand", "thoughts", "--vectors", "vectors.txt", "--name", "wide"),
        ("train", "relatedness", "train.csv", "--model", "wide", "--name", "scorer", "--epochs", 15),
        ("score", "relatedness", "test.csv", *TEXTS, "--model", "scorer", "-o", "out.csv"),
    ]
    jobs = [sentmill(*command, "--detach").stdout.strip() for command in commands]
    assert sentmill.run_json("jobs", "show", jobs[-1])["state"] == "waiting"
    sentmill.start_worker()
    assert sentmill.run_json("jobs", "watch", jobs[-1])["model"] == "scorer:1"

    trained, expanded = (sentmill.run_json("jobs", "show", job)["metrics"] for job in jobs[:2])
    losses = [epoch["valid_loss"] for epoch in trained["history"]]
    assert losses == sorted(losses, reverse=True)
    assert (trained["data"]["sentences"], trained["data"]["train_rows"]) == (1200, 2 * 598 - 52)
    assert expanded["coverage"]["words_after"] == expanded["coverage"]["words_before"] + 1
    *rows, unknown, added, empty = sentmill.read("out.csv")
    assert stats.pearsonr(get_column(rows, "relatedness"), get_column(rows, "score"))[0] > 0.7
    assert "not in its vocabulary" in unknown["error"]
    assert unknown["relatedness"] == empty["relatedness"] == ""
    assert float(added["relatedness"]) > 4
    assert sentmill.run_json("compare", "wide", "a zebra", "a qux", "--against", "thoughts")["cosine"] < 0.999


def test_two_processes_train_a_combined_encoder_from_word_vectors(sentmill):
    write_documents(sentmill.directory / "books", sentence_count=100)
    vectors = write_vectors(sentmill.directory / "vectors.txt", WORDS[:30])
    options = ("--direction", "combined", "--pooling", "last", "--width", 8, "--decoder-width", 8, "--epochs", 2)
    job = sentmill.run_json(
        "train", "skipthought", "books", "--name", "m", "--vectors", "vectors.txt", *options, "--processes", 2
    )
    assert (job["metrics"]["training"]["processes"], job["metrics"]["data"]["words_with_vectors"]) == (2, 30)
    sentmill("models", "export", "m", "m")
    words = (sentmill.directory / "m/lexicon-words.txt").read_text().split()
    stored_vectors = np.load(sentmill.directory / "m/lexicon-vectors.npy")[[words.index(word) for word in WORDS[:30]]]
    np.testing.assert_allclose(
        stored_vectors / np.linalg.norm(stored_vectors), vectors / np.linalg.norm(vectors), atol=1e-6
    )
    (sentmill.directory / "texts.txt").write_text("The dog runs.\nMy card, today!\n")
    sentmill("embed", "texts.txt", "--model", "./m", "-o", "thoughts.npy")
    assert np.load(sentmill.directory / "thoughts.npy").shape == (2, 16)


def test_a_corpus_that_is_too_small_is_refused(sentmill):
    for name, text in (("empty.txt", ""), ("short.txt", "One. Two."), ("other.txt", "Three. Four.")):
        (sentmill.directory / name).write_text(text)
    assert (
        "three sentences in a row (4 in all)" in sentmill("train", "skipthought", ".", "--name", "m", status=2).stderr
    )


def test_a_head_keeps_its_scale_and_is_evaluated_beside_its_encoder(sentmill, tiny_models):
    sentmill.write("train.csv", generate_rated_rows(600, low=0, high=1))
    sentmill.write("test.csv", generate_rated_rows(100, seed=1, low=0, high=1))
    sentmill("train", "relatedness", "train.csv", "--name", "m", "--model", tiny_models.encoder(), "--epochs", 20)
    metrics = sentmill.run_json("evaluate", "m", "test.csv", "--against", tiny_models.encoder())["metrics"]
    sentmill("score", "relatedness", "test.csv", *TEXTS, "--model", "m", "-o", "out.csv")
    scores, ratings = (np.array(get_column(sentmill.read("out.csv"), name)) for name in ("relatedness", "score"))
    assert 0 <= scores.min() < 0.3 and 0.7 < scores.max() <= 1
    assert metrics["pearson"] == pytest.approx(stats.pearsonr(scores, ratings)[0], abs=1e-3)
    assert metrics["mse"] == pytest.approx(np.mean((scores - ratings) ** 2), abs=1e-3)
    assert "mse" not in metrics["against"]  # The encoder scores from 1 to 5.


def test_a_fine_tuned_model_scores_pairs_as_transformers_does_and_cannot_embed(sentmill, tiny_models):
    rows = [(first, second, 5 * ("dog" in first)) for _, first, second, _ in generate_rated_rows(300)[1:]]
    sentmill.write("train.csv", [("first", "second", "score"), *rows])
    options = ("--fine-tune", "--model", tiny_models.base(), "--learning-rate", 0.005, "--epochs", 10)
    assert sentmill.run_json("train", "relatedness", "train.csv", "--name", "m", *options)["metrics"]["pearson"] > 0.8
    sentmill("score", "relatedness", "train.csv", "--model", "m", "-o", "out.csv")
    sentmill("models", "export", "m", "m")
    directory = sentmill.directory / "m"
    pairs = AutoTokenizer.from_pretrained(directory)([row[:2] for row in rows], padding=True, return_tensors="pt")
    with torch.no_grad():
        expected = AutoModelForSequenceClassification.from_pretrained(directory)(**pairs).logits[:, 0].clamp(0, 5)
    assert get_column(sentmill.read("out.csv"), "relatedness") == pytest.approx(expected.tolist(), abs=1e-3)
    assert json.loads((directory / "sentmill.json").read_text())["scale"] == [0, 5]
    assert "not vectors" in sentmill("embed", "train.csv", "--text", 1, "--model", "m", "-o", "v.npy", status=2).stderr
