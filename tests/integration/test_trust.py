"""`--accuracy`, `--novelty` and the drift check, with tiny models that are trained here."""

import json
import random
import shutil
from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from sentmill.jobs.core.progress import ProgressReporter
from sentmill.jobs.inference.backends import build_packed_backend, create_torch_backend
from sentmill.jobs.inference.device import Device
from sentmill.jobs.inference.model import Model
from sentmill.jobs.inference.pooling import normalize_vectors
from sentmill.jobs.inference.weights import Weights
from sentmill.jobs.kinds.topics.scorer import TopicScorer
from sentmill.jobs.kinds.topics.spec import TopicsSpec
from sentmill.jobs.metrics.notes import format_metrics
from sentmill.jobs.models.architectures import get_engine_architecture
from sentmill.jobs.models.config import read_model_config
from sentmill.jobs.models.files import PROFILE_FILE
from sentmill.jobs.models.validation_profile import ValidationProfile
from sentmill.jobs.training.profiling import select_training_rows, split_frozen_features, write_profile
from sentmill.storage.errors import InputError
from tests.support.commands import CORE_LIMIT_VARIABLE, Sentmill
from tests.support.models import WORDS, save_transformer
from tests.support.pages import render_report

TOPICS = {"first": WORDS[0:5], "second": WORDS[5:10], "third": WORDS[10:15]}
SHARED_WORDS, UNSEEN_WORDS = WORDS[15:20], WORDS[25:45]
CPU, PROGRESS = Device("cpu", 1), ProgressReporter(lambda message: None)


def generate_rows(count, seed, topics=tuple(TOPICS)):
    """Return labeled rows, a quarter of which have only shared words, so that their label is a guess."""
    rng = random.Random(seed)
    rows = []
    for topic in rng.choices(topics, k=count):
        words = rng.choices(SHARED_WORDS if rng.random() < 0.25 else TOPICS[topic], k=6)
        rows.append((" ".join(words + rng.choices(SHARED_WORDS, k=2)), topic))
    return rows


TEST_ROWS = generate_rows(2000, 2)
NOVEL_ROWS = [(" ".join(random.Random(seed).choices(UNSEEN_WORDS, k=8)), "") for seed in range(100)]


@pytest.fixture(scope="module")
def workspace(tmp_path_factory, shared_cache, fork_servers, tiny_models):
    """A workspace with the models `frozen` and `tuned`, which are also exported to directories of their names."""
    sentmill = Sentmill(tmp_path_factory.mktemp("trust"), shared_cache)
    sentmill.environment[CORE_LIMIT_VARIABLE] = "1"
    sentmill.write("train.csv", [("text", "label"), *generate_rows(1200, 0)])
    sentmill.write("valid.csv", [("text", "label"), *generate_rows(1000, 1)])
    sentmill.write("test.csv", [("text", "label"), *TEST_ROWS])
    base = tiny_models.base()
    options = {"frozen": ["--frozen"], "tuned": ["--fine-tune", "--epochs", 3, "--learning-rate", 0.003]}
    for name, arguments in options.items():
        sentmill("train", "topics", "train.csv", "--valid", "valid.csv", "--name", name, "--model", base, *arguments)
        sentmill.run_in_process("models", "export", name, name)
    return sentmill


def load_scorer(directory, cache_directory, **options):
    model = Model(directory, cache_directory / f"trust-{directory.name}", CPU)
    return TopicScorer(TopicsSpec(model=str(directory), **options), model, {})


def score_rows(scorer, rows):
    return scorer.score([(text,) for text, _ in rows], "fp32", None)


def measure_auroc(scorer):
    novelty = score_rows(scorer, TEST_ROWS[:300] + NOVEL_ROWS)["novelty"]
    return roc_auc_score([0] * 300 + [1] * len(NOVEL_ROWS), novelty)


def render_job_report(sentmill, job, directory):
    sentmill.run_in_process("jobs", "report", job["id"], "-o", directory / "report.html")
    return render_report((directory / "report.html").read_text(), directory)


@pytest.mark.parametrize("name", ["frozen", "tuned"])
def test_answered_rows_reach_the_promised_accuracy(workspace, name):
    command = ("score", "topics", "test.csv", "--model", name, "-o", f"{name}.csv")
    metrics = workspace.run_json(*command, "--accuracy", "95%", "--novelty")["metrics"]
    rows = workspace.read(f"{name}.csv")
    assert [*rows[0]] == ["text", "label", "topic", "topic_score", "novelty", "truncated", "error"]
    answered = [row for row in rows if row["topic"]]
    assert np.mean([row["topic"] == row["label"] for row in answered]) == pytest.approx(0.955, abs=0.02)
    assert metrics["abstention"]["coverage"] == round(len(answered) / len(rows), 4)
    assert 0.7 < metrics["abstention"]["coverage"] < 0.9
    assert all(bool(row["topic"]) == (float(row["topic_score"]) >= metrics["abstention"]["min_score"]) for row in rows)
    # Novelty is a quantile of held-out rows, so it is uniform on more rows of their kind.
    novelty = [float(row["novelty"]) for row in rows]
    assert np.quantile(novelty, [0.1, 0.5, 0.95]) == pytest.approx([0.1, 0.5, 0.95], abs=0.05)
    assert metrics["drift"].keys() == {"drifted", "confidence", "novelty", "topics"}
    assert not metrics["drift"]["drifted"]


def test_evaluate_measures_the_thresholds_of_the_model(workspace, tmp_path):
    job = workspace.run_json("evaluate", "frozen", "test.csv")
    coverage, model_config = (
        job["metrics"]["accuracy_by_coverage"],
        read_model_config(workspace.directory / "frozen", ""),
    )
    promise = coverage["promises"]["0.95"]
    assert promise["min_score"] == TopicsSpec(accuracy=0.95).get_min_score(model_config)
    assert promise["accuracy"] == pytest.approx(0.955, abs=0.02)
    assert coverage["diagnostics"]["curve"][-1] == [1, round(job["metrics"]["accuracy"], 4)]
    assert f"0.95               {promise['min_score']}" in format_metrics(job["metrics"])
    page = render_job_report(workspace, job, tmp_path)
    assert "polyline" in {mark["tag"] for mark in page["Accuracy against coverage"]["marks"]}
    assert ["0.95", str(promise["min_score"])] in [row[:2] for row in page["Thresholds"]["rows"]]


def test_a_drifted_job_says_so_everywhere(workspace, tmp_path):
    workspace.write("night.csv", [("text", "label"), *generate_rows(400, 5, ["first"]), *NOVEL_ROWS, ("", "first")])
    command = ("score", "topics", "night.csv", "--text", "text", "--model", "./frozen", "-o", "night.jsonl")
    result = workspace(*command, "--novelty", "--top-k", 2, "--min-score", 0.5, "--shard-rows", 200, "--json")
    job = json.loads(result.stdout)
    drift = job["metrics"]["drift"]
    assert drift["drifted"]
    assert drift["novelty"]["drifted"]
    novelty = [row["novelty"] for row in workspace.read_lines("night.jsonl")]
    assert novelty[-1] is None
    assert drift["novelty"]["job"] == round(np.mean(np.array(novelty[:-1]) >= 0.95), 4)
    assert {*TOPICS} <= {*drift["topics"]["drifted_topics"]}
    assert "Drift from the validation rows." in result.stderr
    page = render_job_report(workspace, job, tmp_path)
    assert "The mix of topics has changed" in page["Drift"]["text"]
    assert ["a novelty of 0.95 or more", "5.0%", f"{drift['novelty']['job']:.1%}", "drifted"] in page["Drift"]["rows"]
    assert [mark["tag"] for mark in page["Novelty against validation"]["marks"]].count("polyline") == 2


@pytest.mark.parametrize("name", ["frozen", "tuned"])
def test_novelty_ranks_unseen_words_first_and_reads_long_texts(workspace, shared_cache, name):
    scorer = load_scorer(workspace.directory / name, shared_cache, novelty=True)
    assert measure_auroc(scorer) > 0.9
    assert not scorer.spec.allows_draft(scorer.model.model_config)
    familiar, novel = (" ".join(text for text, _ in rows) for rows in (generate_rows(6, 0, ["first"]), NOVEL_ROWS[:24]))
    rows = [(familiar, ""), (f"{familiar} {novel}", ""), ("🙂🙂", "")]
    scores = score_rows(scorer, rows)
    assert scores["novelty"][0] < scores["novelty"][1] <= 1
    assert np.isnan(scores["novelty"][2])
    plain_scores = score_rows(load_scorer(workspace.directory / name, shared_cache), rows)
    np.testing.assert_allclose(scores["score"], plain_scores["score"], atol=1e-5)


@pytest.mark.parametrize("family", ["distilbert", "roberta", "modernbert"])
def test_every_engine_gives_the_input_of_the_output_layer(tmp_path, family):
    directory = save_transformer(tmp_path / "model", family, [*TOPICS])
    model, inputs = Model(directory, tmp_path / "cache", CPU), [("the dog runs",), ("a cat " * 60,)]
    config, architecture = model.model_config, get_engine_architecture(model.model_config)
    weight, bias = Weights(directory).read_layer(architecture.head[-1][0])
    expected = model.run(inputs, "fp32", "chunks").values
    assert model.backend.engine("fp32").name == "openvino-fp32"
    torch_backends = build_packed_backend(config, architecture, CPU), create_torch_backend(config, model.tokenizer, CPU)
    for backend in (model.backend, *torch_backends):
        model.backend = backend
        values = model.run(inputs, "fp32", "chunks", feature_layer=lambda features: features @ weight.T + bias).values
        np.testing.assert_allclose(values, np.tile(expected, 2), atol=1e-4)
        assert model.run(inputs, "fp32", "chunks").values.shape == expected.shape


def test_a_student_has_its_own_profile_and_surgery_keeps_it(workspace, shared_cache, tiny_models):
    options = ("--student", "static", "--base", tiny_models.base(), "--epochs", 3, "--valid-share", 0.5)
    workspace("distill", "tuned", "--texts", "test.csv", "--name", "student", *options)
    (workspace.directory / "edits.toml").write_text('[[edit]]\nword = "zebra"\nblend = { the = 1 }\n')
    workspace("surgery", "student", "--edits", "edits.toml", "--name", "edited")
    workspace.run_in_process("models", "export", "edited", "edited")
    scorer = load_scorer(workspace.directory / "edited", shared_cache, novelty=True, accuracy=0.95)
    assert measure_auroc(scorer) > 0.9
    rows = generate_rows(2000, 9)
    scores = score_rows(scorer, rows)
    is_correct = np.array([*TOPICS])[scores["ranked"][:, 0]] == [label for _, label in rows]
    assert is_correct[scores["is_selected"][:, 0]].mean() > 0.94 > is_correct.mean()
    novelty = score_rows(scorer, [("zebra a my our card", ""), ("the a my our card", "")])["novelty"]
    assert novelty[0] == pytest.approx(novelty[1], abs=0.05)


def test_no_prototype_is_the_embedding_of_one_text(tmp_path, tiny_models):
    """Neither a text that is repeated nor a class of one text may be stored."""
    texts = [*(f"text {index}" for index in range(90)), *["Secret!", "secret"] * 40, "single"]
    vectors = normalize_vectors(np.random.default_rng(0).standard_normal((92, 256), np.float32))
    features, classes = vectors[[*range(90), *[90] * 80, 91]], np.array([0] * 90 + [1] * 80 + [2])
    rows = select_training_rows([(text,) for text in texts], classes)
    model_config = replace(read_model_config(tiny_models.classifier(), ""), directory=tmp_path)
    no_rows = np.zeros((0, 3), bool), np.zeros((0, 3)), None
    folds = split_frozen_features(features[rows], classes[rows])
    profile = write_profile(model_config, features[rows], classes[rows], *no_rows, PROGRESS, folds)
    assert len(profile.prototypes) > 1
    assert (normalize_vectors(profile.prototypes) @ vectors.T).max() < 0.8
    assert len(profile.distances) == 92  # Without validation rows, the scale is cross-validated.


def test_a_sample_of_long_training_rows_keeps_the_rare_class():
    inputs, classes = [(f"{index} {'x' * 100_000}",) for index in range(220)], np.repeat([0, 1], [210, 10])
    assert np.bincount(classes[select_training_rows(inputs, classes)]).tolist() == [189, 10]


def test_bad_options_are_refused_at_submission(workspace, shared_cache, tiny_models, tmp_path):
    profile = ValidationProfile.load(workspace.directory / "frozen")
    earlier, small, damaged = (shutil.copytree(workspace.directory / "frozen", tmp_path / name) for name in "abc")
    (earlier / PROFILE_FILE).unlink()
    replace(profile, promised_accuracies=np.zeros(0), distances=profile.distances[:5]).save(small)
    (damaged / PROFILE_FILE).write_text("damaged")
    cases = [
        (["frozen", "--accuracy", 0.9999], "held-out rows support at most 0.99"),
        (["frozen", "--accuracy", 1], "above 0 and below 1"),
        (["frozen", "--accuracy", 95], "--accuracy cannot be"),
        (["frozen", "--accuracy", 0.9, "--top-k", 2], "Leave out --top-k"),
        (["frozen", "--accuracy", 0.9, "--min-score", 0.5], "Leave out --min-score"),
        ([tiny_models.encoder(), "--topics", "a,b", "--novelty"], "--novelty needs the held-out rows"),
        ([tiny_models.encoder(), "--topics", "a,b", "--accuracy", 0.9], "--accuracy needs the held-out rows"),
        ([tiny_models.tagger(), "--accuracy", 0.9], "is a multi-label model"),
        ([tiny_models.classifier(), "--novelty"], "is not from `train topics`"),
        ([earlier, "--accuracy", 0.9], "by an earlier release. Train it again, or run `sentmill evaluate"),
        ([small, "--accuracy", 0.9], "needs 100 or more labeled held-out rows"),
        ([small, "--novelty"], "needs 20 or more held-out rows"),
        ([damaged], "validation.safetensors is damaged"),
    ]
    job_count = len(workspace.open_workspace().ledger.jobs.list_newest())
    for arguments, expected in cases:
        command = ("score", "topics", "test.csv", "-o", "refused.csv", "--model", *arguments)
        assert expected in workspace.run_in_process(*command, status=2)
    assert len(workspace.open_workspace().ledger.jobs.list_newest()) == job_count
    with pytest.raises(InputError, match="support at most"):  # As for a model that was in training at submission.
        load_scorer(workspace.directory / "frozen", shared_cache, accuracy=0.9999)


def test_a_worker_trains_a_multi_label_model_and_then_scores_with_novelty(sentmill, redis, tiny_models):
    def generate_tag_rows(count, seed):
        pairs = zip(generate_rows(count, seed), generate_rows(count, seed + 1), strict=True)
        return [(f"{first[0]} {second[0]}", "|".join(sorted({first[1], second[1]}))) for first, second in pairs]

    sentmill.write("train.csv", [("text", "label"), *generate_tag_rows(400, 0)])
    sentmill.write("night.csv", [("text", "label"), *generate_tag_rows(200, 2)])
    options = ("--frozen", "--model", tiny_models.base(), "--label-separator", "|")
    sentmill("train", "topics", "train.csv", "--name", "tags", *options, "--detach")
    command = ("score", "topics", "night.csv", "--text", "text", "--model", "tags", "-o", "out.jsonl", "--detach")
    assert "multi-label" in sentmill.run_in_process(*command, "--accuracy", 0.9, status=2)
    job_id = sentmill(*command, "--novelty").stdout.strip()
    sentmill.start_worker()
    drift = sentmill.run_json("jobs", "watch", job_id)["metrics"]["drift"]
    assert drift.keys() == {"drifted", "novelty", "topics"}
    assert not drift["drifted"]
    assert np.median([row["novelty"] for row in sentmill.read_lines("out.jsonl")]) == pytest.approx(0.5, abs=0.15)
