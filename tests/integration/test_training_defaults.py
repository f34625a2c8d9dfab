import os
import shutil
import subprocess
import sys
import time
import zipfile

import nltk
import numpy as np
import pytest
import torch
from accelerate import Accelerator
from transformers import AutoModelForSequenceClassification

from sentmill.jobs.core.progress import ProgressReporter
from sentmill.jobs.data.examples import Examples
from sentmill.jobs.data.labels import infer_topic_scheme
from sentmill.jobs.inference.device import Device
from sentmill.jobs.inference.model import Model
from sentmill.jobs.kinds.relatedness.objectives import HeadObjective
from sentmill.jobs.kinds.topics.spec import TopicsSpec
from sentmill.jobs.kinds.topics.training_spec import TopicsTrainingSpec
from sentmill.jobs.training.checkpoints import TrainingState
from sentmill.jobs.training.classifier_objective import ClassifierObjective
from sentmill.jobs.training.heartbeat import run_with_heartbeats
from tests.support.models import generate_sentences


def test_an_epoch_with_scores_near_the_mean_loses_to_one_that_spans_the_scale(monkeypatch):
    ratings = np.linspace(5, 98, 20)
    examples = Examples([("a", "b")] * 20, [(str(rating),) for rating in ratings])
    vectors, pairs = np.ones((1, 4), np.float32), np.zeros((40, 2), int)
    objective, state = (
        HeadObjective(torch.device("cpu"), vectors, pairs, examples, examples, [0.0, 100.0], True),
        TrainingState(),
    )
    for scores in (60 + ratings / 10, ratings + np.resize([8, -8], 20)):
        monkeypatch.setattr(objective, "compute_valid_scores", scores.copy)
        state.record_epoch(objective.validate(), 1, objective.network)
    assert state.history[0]["valid_pearson"] > state.history[1]["valid_pearson"]
    assert state.stale_epochs == 0


def create_topic_objective(model, examples):
    network = AutoModelForSequenceClassification.from_pretrained(model.model_config.directory)
    spec = TopicsTrainingSpec(name="m")
    return ClassifierObjective(Accelerator(cpu=True), network, model.tokenizer, spec, examples, examples)


def test_validation_reads_long_texts_as_scoring_does(tiny_models, tmp_path):
    model, inputs = (
        Model(tiny_models.classifier(), tmp_path, Device("cpu", 1)),
        [(text,) for text in generate_sentences(8, max_words=150)],
    )
    logits = create_topic_objective(model, Examples(inputs, [("sport",)] * 8)).compute_valid_logits()
    np.testing.assert_allclose(logits, model.run(inputs, "fp32", TopicsSpec().long).values, atol=1e-4)
    assert abs(logits - model.run(inputs, "fp32", "cut").values).max() > 0.01


def test_an_untrained_classifier_epoch_does_not_win_by_one_row(tiny_models, tmp_path, monkeypatch):
    model, state = Model(tiny_models.classifier(), tmp_path, Device("cpu", 1)), TrainingState()
    objective = create_topic_objective(model, Examples([("dog",)] * 10, [("sport",)] * 10))
    for margin, error_count in ((0.01, 1), (2, 2)):
        logits = margin * np.eye(3, dtype=np.float32)[[1] * error_count + [0] * (10 - error_count)]
        monkeypatch.setattr(objective, "compute_valid_logits", logits.copy)
        state.record_epoch(objective.validate(), 1, objective.network)
    assert [epoch["valid_accuracy"] for epoch in state.history] == [0.9, 0.8]
    assert state.stale_epochs == 0


def test_null_markers_are_missing_labels_unless_the_model_has_that_class():
    cells = ["billing", "N/A", "\\N", "NULL", "NA"]
    scheme = infer_topic_scheme(cells, None, None)
    assert scheme.parse(cells) == [("billing",), None, None, None, ("NA",)]
    assert scheme.parse(cells, known=["N/A"])[1] == ("N/A",)


@pytest.mark.parametrize(
    ("labels", "options"),
    [
        ([*range(200)], ()),
        ([f"T-{row}" for row in range(200)], ("--frozen",)),
        ([f"customer {row // 2}" for row in range(2400)], ("--frozen",)),
    ],
)
def test_an_id_column_is_refused_as_the_label(sentmill, tiny_models, labels, options):
    sentmill.write("train.csv", [("text", "id"), *zip(generate_sentences(len(labels)), labels, strict=True)])
    command = (
        "train",
        "topics",
        "train.csv",
        "--name",
        "m",
        "--label",
        "id",
        "--model",
        tiny_models.encoder(),
        *options,
    )
    assert "as ids do" in sentmill.run_in_process(*command, status=2)


def test_a_long_call_sends_heartbeats_and_returns_its_result():
    messages = []

    def wait_for_heartbeats():
        deadline = time.monotonic() + 30
        while len(messages) < 2 and time.monotonic() < deadline:
            time.sleep(0.01)
        return len(messages)

    assert run_with_heartbeats(wait_for_heartbeats, ProgressReporter(messages.append)) >= 2


def test_an_unzipped_wordnet_is_accepted(tmp_path, monkeypatch):
    try:
        archive = nltk.data.find("corpora/wordnet.zip").zipfile.filename
        tagger = nltk.data.find("taggers/averaged_perceptron_tagger_eng")
    except LookupError:
        pytest.skip("NLTK's data is not installed")
    with zipfile.ZipFile(archive) as file:
        file.extractall(tmp_path / "corpora")
    shutil.copytree(tagger.path, tmp_path / "taggers/averaged_perceptron_tagger_eng")
    script = (
        "import random, nltk; from sentmill.jobs.training.augmentation import create_synonym_rewriter; "
        f"nltk.data.path[:] = [{str(tmp_path)!r}]; del nltk.download; "
        "print(*create_synonym_rewriter()(['my car'], [[1]], random.Random(0)))"
    )
    environment = os.environ | {"NLTK_DATA": str(tmp_path)}
    rewritten = subprocess.check_output([sys.executable, "-c", script], text=True, env=environment).strip()
    assert rewritten.startswith("my ")
    assert rewritten != "my car"
