import json

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file
from sentence_transformers import SentenceTransformer
from transformers import pipeline

from sentmill.storage.ledger.schema import StepState
from tests.support.commands import has_exited, list_child_processes
from tests.support.labeled import KEYWORDS, generate_pair_rows, generate_tag_rows, generate_topic_rows
from tests.support.services import wait_until

FAST_OPTIONS = ("--learning-rate", 0.005, "--epochs", 6)


def load_weights(sentmill, name):
    [model] = sentmill.open_workspace().ledger.models.list_versions(name)
    return load_file(sentmill.home / "store" / model.files.artifacts["model.safetensors"].key)


def get_checkpoint_step(sentmill, job_id):
    return sentmill.open_workspace().ledger.steps.list_for_job(job_id)[-1].output.checkpoint_step


def test_topics_are_learned_scored_by_name_and_exported(sentmill, tiny_models):
    sentmill.write("train.csv", [*generate_topic_rows(500), ("my old song", "music")])
    sentmill.write("test.csv", generate_topic_rows(100, seed=1))
    trained = sentmill("train", "topics", "train.csv", "--name", "m", "--model", tiny_models.base(), *FAST_OPTIONS)
    assert "(one or two): music" in trained.stderr
    assert "Epoch 1 of 6" in trained.stderr
    head = sentmill.run_json(
        "train",
        "topics",
        "train.csv",
        "--name",
        "m",
        "--model",
        tiny_models.encoder(),
        "--frozen",
        "--skip-baseline-check",
    )
    assert head["outputs"] == ["m:2"]
    metrics = sentmill.run_json("evaluate", "m:1", "test.csv", "--against", "m")["metrics"]
    assert metrics["accuracy"] > 0.95 > metrics["against"]["accuracy"] > metrics["majority_baseline"]["accuracy"]
    assert metrics["against"]["fixed"] - metrics["against"]["broken"] == round(
        100 * metrics["against"]["accuracy_difference"]
    )

    texts = [text for text, _ in generate_topic_rows(100, seed=1)[1:]]
    for version in (1, 2):
        sentmill("score", "topics", "test.csv", "--model", f"m:{version}", "-o", f"{version}.csv")
        sentmill("models", "export", f"m:{version}", f"m{version}")
    rows, expected = sentmill.read("1.csv"), pipeline("text-classification", str(sentmill.directory / "m1"))(texts)
    assert np.mean([row["topic"] == row["label"] for row in rows]) == metrics["accuracy"]
    assert [row["topic"] for row in rows] == [best["label"] for best in expected]
    assert [float(row["topic_score"]) for row in rows] == pytest.approx([best["score"] for best in expected], abs=1e-4)
    best = (
        SentenceTransformer(str(sentmill.directory / "m2"))
        .encode(texts, convert_to_tensor=True)
        .softmax(1)
        .max(1)
        .values
    )
    assert [float(row["topic_score"]) for row in sentmill.read("2.csv")] == pytest.approx(best.tolist(), abs=1e-4)

    record = sentmill.run_json("models", "show", "m:1")
    assert record["parents"] == [record["base"]]
    assert (record["parameters"]["epochs"], len(record["data"]["sha256"]["train.csv"])) == (6, 64)
    assert f"| accuracy | {record['metrics']['accuracy']:.4f} |" in (sentmill.directory / "m1/README.md").read_text()


def test_multi_label_topics_get_names_and_a_threshold_each(sentmill, tiny_models):
    sentmill.write("train.csv", generate_tag_rows(600))
    sentmill.write("test.csv", generate_tag_rows(100, seed=1))
    (sentmill.directory / "names.txt").write_text("\n".join(KEYWORDS))
    command = (
        "train",
        "topics",
        "train.csv",
        "--no-header",
        "--name",
        "m",
        "--model",
        tiny_models.base(),
        *FAST_OPTIONS,
    )
    assert "--label-separator ','" in sentmill(*command, status=2).stderr
    sentmill(*command, "--label-separator", ",", "--label-names", "names.txt")
    assert len(sentmill.run_json("models", "show", "m")["thresholds"]) == 3
    metrics = sentmill.run_json("evaluate", "m", "test.csv", "--no-header")["metrics"]
    assert metrics["macro_f1"] > 0.95
    sentmill("score", "topics", "test.csv", "--no-header", "--model", "m", "-o", "out.csv")
    rows = sentmill.read("out.csv")
    true_labels = [{list(KEYWORDS)[int(number)] for number in row["column_2"].split(",")} for row in rows]
    assert (
        np.mean([set(json.loads(row["topics"])) == labels for row, labels in zip(rows, true_labels, strict=True)])
        == metrics["accuracy"]
    )


def test_relevance_is_learned_ranked_and_explained(sentmill, tiny_models):
    sentmill.write("train.csv", generate_pair_rows(800))
    sentmill.write("valid.csv", [*generate_pair_rows(200, seed=2), *generate_pair_rows(800)[1:4]])
    sentmill.write("test.csv", generate_pair_rows(200, seed=1))
    options = ("--positive", "match", "--valid", "valid.csv", "--model", tiny_models.base(), *FAST_OPTIONS)
    report = sentmill.run_json("train", "relevance", "train.csv", "--name", "m", *options)
    assert (report["metrics"]["data"]["overlap_with_valid"], report["metrics"]["data"]["valid_rows"]) == (3, 200)
    metrics = sentmill.run_json("evaluate", "m", "test.csv")["metrics"]
    assert min(metrics[name] for name in ("f1", "average_precision", "map", "mrr")) > 0.95
    assert "overestimate" in sentmill("evaluate", "m", "train.csv").stderr

    sentmill("score", "relevance", "test.csv", "--model", "m", "--explain", "-o", "out.parquet")
    rows = pq.read_table(sentmill.directory / "out.parquet").to_pylist()
    [threshold] = sentmill.run_json("models", "show", "m")["thresholds"]
    assert [row["relevant"] for row in rows] == [row["relevance"] >= threshold for row in rows]
    decisive = [(row["second_words"][0], row["relevant"]) for row in rows if abs(row["second_words"][0]["weight"]) > 2]
    assert len(decisive) > 30
    for best, relevant in decisive:
        assert any(best["word"] in keywords for keywords in KEYWORDS.values())
        assert (best["weight"] > 0) == relevant


def test_two_processes_match_one_on_the_same_batches(sentmill, tiny_models):
    # The last batch has one row, so one process is left without any.
    sentmill.write("train.csv", generate_topic_rows(97))
    sentmill.write("valid.csv", generate_topic_rows(150, seed=1))
    command = ("train", "topics", "train.csv", "--model", tiny_models.base_without_dropout(), "--valid", "valid.csv")
    command += ("--head-dropout", 0, "--precision", "fp32", "--epochs", 2, "--learning-rate", 0.001)
    command += ("--skip-baseline-check",)
    reports = [sentmill.run_json(*command, "--name", "m1", "--processes", 1)["metrics"]]
    sentmill.use_fresh_interpreters()  # Gives each rank its own hash seed.
    reports.append(sentmill.run_json(*command, "--name", "m2", "--processes", 2)["metrics"])
    assert [report["training"]["processes"] for report in reports] == [1, 2]
    assert reports[1]["history"] == [pytest.approx(epoch, abs=1e-4) for epoch in reports[0]["history"]]
    one, two = load_weights(sentmill, "m1"), load_weights(sentmill, "m2")
    # Attention ignores the keys' bias, so its gradient is rounding noise, which Adam scales up.
    compared = [name for name in one if "k_lin.bias" not in name]
    torch.testing.assert_close(
        *({name: weights[name] for name in compared} for weights in (one, two)), atol=1e-4, rtol=0
    )


def test_a_killed_worker_leaves_no_rank_and_its_run_resumes_to_the_same_weights(sentmill, tiny_models, redis):
    sentmill.write("train.csv", generate_topic_rows(500))
    command = (
        "train",
        "topics",
        "train.csv",
        "--model",
        tiny_models.base(),
        "--processes",
        2,
        "--epochs",
        2,
        "--skip-baseline-check",
        "--batch-size",
        4,
    )
    killed_worker = sentmill.start_worker()
    job_id = sentmill(*command, "--name", "resumed", "--checkpoint-seconds", 0.2, "--detach").stdout.strip()
    assert f"Job {job_id} has yet to make resumed" in sentmill("models", "export", "resumed", "x", status=2).stderr
    wait_until(lambda: get_checkpoint_step(sentmill, job_id))
    ranks = list_child_processes(killed_worker)
    killed_worker.kill()
    assert len(ranks) == 2
    wait_until(lambda: all(map(has_exited, ranks)), timeout=10)
    step = get_checkpoint_step(sentmill, job_id)

    sentmill.start_worker()
    assert f"Resuming from the checkpoint at step {step}." in sentmill("jobs", "watch", job_id).stderr
    sentmill(*command, "--name", "uninterrupted")
    torch.testing.assert_close(
        load_weights(sentmill, "resumed"), load_weights(sentmill, "uninterrupted"), atol=0, rtol=0
    )
    assert not list(sentmill.home.glob("store/jobs/*/staged"))


def test_an_adaptation_that_is_stopped_resumes_to_the_same_weights(sentmill, tiny_models, redis):
    sentmill.write("train.csv", generate_topic_rows(40))
    options = ("--model", tiny_models.encoder(), "--adapt", "--learning-rate", 0.005, "--epochs", 12, "--batch-size", 4)
    command = ("train", "topics", "train.csv", *options, "--skip-baseline-check")
    killed_worker = sentmill.start_worker()
    job_id = sentmill(*command, "--name", "resumed", "--checkpoint-seconds", 0, "--detach").stdout.strip()
    wait_until(lambda: get_checkpoint_step(sentmill, job_id))
    killed_worker.kill()

    sentmill.start_worker()
    assert "Resuming from the checkpoint" in sentmill("jobs", "watch", job_id).stderr
    assert sentmill.run_json(*command, "--name", "uninterrupted")["metrics"]["training"]["adapted"]
    torch.testing.assert_close(
        load_weights(sentmill, "resumed"), load_weights(sentmill, "uninterrupted"), atol=0, rtol=0
    )


def test_two_trainings_share_a_host_and_open_no_port(sentmill, tiny_models):
    sentmill.write("train.csv", generate_topic_rows(300))
    command = (
        "train",
        "topics",
        "train.csv",
        "--name",
        "m",
        "--model",
        tiny_models.base(),
        "--skip-baseline-check",
        "--batch-size",
        2,
        "--epochs",
        3,
    )
    runs = [sentmill.start(*command) for _ in range(2)]
    wait_until(lambda: "Epoch 1" in runs[0].log.read_text())
    assert not [c for rank in list_child_processes(runs[0]) for c in rank.net_connections() if c.status == "LISTEN"]
    assert [run.wait() for run in runs] == [0, 0]
    assert not any("failed" in run.log.read_text() for run in runs)
    assert [model["model"] for model in sentmill.run_json("models", "list")] == ["m:2", "m:1"]


def test_a_nan_loss_is_explained_and_the_last_checkpoint_kept(sentmill, tiny_models):
    sentmill.write("train.csv", generate_topic_rows(200))
    options = ("--model", tiny_models.base(), "--learning-rate", 1e30, "--checkpoint-seconds", 0)
    report = sentmill.run_json("train", "topics", "train.csv", "--name", "m", *options, status=1)
    assert "NaN" in report["error"]
    assert "--learning-rate" in report["error"]
    [step] = sentmill.open_workspace().ledger.steps.list_for_job(report["id"], StepState.PENDING)
    checkpoint = load_file(sentmill.home / "store" / step.output.checkpoint.key)
    assert all(tensor.isfinite().all() for tensor in checkpoint.values())
    assert sentmill.run_json("models", "list") == []
