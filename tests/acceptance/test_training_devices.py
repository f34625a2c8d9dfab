"""Training through the command line on a GPU, and in several processes."""

import pytest
import torch

from tests.support.labeled import generate_pair_rows, generate_topic_rows
from tests.support.models import WORDS
from tests.support.skipthought import generate_rated_rows, write_documents, write_vectors
from tests.support.training import save_xlnet

FAST_SCHEDULE = ("--learning-rate", 0.005, "--epochs", 8)
PAIR_COLUMNS = ("--text", "query", "--text", "passage")
requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_two_processes_train_a_model_with_unused_parameters(sentmill, tmp_path):
    sentmill.write("train.csv", generate_topic_rows(100))
    options = ("--model", save_xlnet(tmp_path / "xlnet"), "--processes", 2, "--epochs", 2, "--learning-rate", 0.005)
    metrics = sentmill.run_json("train", "topics", "train.csv", "--name", "m", *options, "--skip-baseline-check")[
        "metrics"
    ]
    assert metrics["training"]["processes"] == 2
    assert metrics["history"][1]["loss"] < metrics["history"][0]["loss"]


def train_on_gpu(sentmill, *command):
    return sentmill.run_json(*command, "--name", "m", "--gpus", 1)["metrics"]


@requires_gpu
def test_cuda_train_topics(sentmill, tiny_models):
    sentmill.write("train.csv", generate_topic_rows(500))
    metrics = train_on_gpu(sentmill, "train", "topics", "train.csv", "--model", tiny_models.base(), *FAST_SCHEDULE)
    assert metrics["accuracy"] > 0.9
    assert metrics["training"]["cuda_graphs"] > 0


@requires_gpu
def test_cuda_train_topics_adapted(sentmill, tiny_models):
    sentmill.write("train.csv", generate_topic_rows(500))
    options = ("--model", tiny_models.encoder(), "--adapt", *FAST_SCHEDULE)
    metrics = train_on_gpu(sentmill, "train", "topics", "train.csv", *options)
    assert metrics["training"]["adapted"]
    assert metrics["accuracy"] > 0.9


@requires_gpu
def test_cuda_train_topics_frozen(sentmill, tiny_models):
    sentmill.write("train.csv", generate_topic_rows(500))
    metrics = sentmill.run_json(
        "train", "topics", "train.csv", "--name", "m", "--model", tiny_models.base(), "--frozen"
    )["metrics"]
    assert metrics["accuracy"] > 0.6


@requires_gpu
@pytest.mark.parametrize("contrastive", [0, 1])
def test_cuda_train_relevance(sentmill, tiny_models, contrastive):
    sentmill.write("train.csv", generate_pair_rows(800))
    options = (*PAIR_COLUMNS, "--label", "verdict", "--positive", "Match", "--contrastive", contrastive)
    metrics = train_on_gpu(
        sentmill, "train", "relevance", "train.csv", "--model", tiny_models.base(), *options, *FAST_SCHEDULE
    )
    assert metrics["average_precision"] > 0.9
    assert (metrics["training"]["cuda_graphs"] == 0) == bool(contrastive)


@requires_gpu
def test_cuda_train_relatedness_head(sentmill, tiny_models):
    sentmill.write("train.csv", generate_rated_rows(600))
    metrics = train_on_gpu(
        sentmill, "train", "relatedness", "train.csv", "--model", tiny_models.encoder(), "--epochs", 20
    )
    assert metrics["pearson"] > 0.5


@requires_gpu
def test_cuda_train_relatedness_cross_encoder(sentmill, tiny_models):
    rows = [(first, second, 5 * ("dog" in first)) for _, first, second, _ in generate_rated_rows(600)[1:]]
    sentmill.write("train.csv", [("first", "second", "score"), *rows])
    options = ("--fine-tune", "--model", tiny_models.base(), *FAST_SCHEDULE)
    assert train_on_gpu(sentmill, "train", "relatedness", "train.csv", *options)["pearson"] > 0.8


@requires_gpu
@pytest.mark.parametrize(
    "options", [(), ("--direction", "combined", "--vectors", "vectors.txt")], ids=["default", "combined"]
)
def test_cuda_train_skipthought(sentmill, options):
    write_documents(sentmill.directory / "books")
    write_vectors(sentmill.directory / "vectors.txt", WORDS[:30])
    options += ("--width", 16, "--decoder-width", 8, "--epochs", 3, "--batch-size", 32)
    history = train_on_gpu(sentmill, "train", "skipthought", "books", *options)["history"]
    assert history[-1]["loss"] < history[0]["loss"]


@requires_gpu
@pytest.mark.parametrize("student", ["classifier", "static", "encoder"])
def test_cuda_distill(sentmill, tiny_models, student):
    sentmill.write("texts.csv", [row[1:3] if student == "encoder" else row[1:2] for row in generate_rated_rows(600)])
    options = {
        "classifier": (tiny_models.classifier(),),
        "static": (tiny_models.classifier(), "--student", "static", "--base", tiny_models.encoder()),
        "encoder": (tiny_models.encoder(),),
    }[student]
    metrics = train_on_gpu(sentmill, "distill", *options, "--texts", "texts.csv", "--epochs", 4)
    assert metrics["history"][-1]["loss"] < metrics["history"][0]["loss"]
    assert (metrics["training"]["cuda_graphs"] == 0) == (student == "static")
