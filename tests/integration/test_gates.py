"""The baseline check of a training, and the requirements and output rows of an evaluation."""

import json
import os
from collections import Counter
from contextlib import chdir
from unittest.mock import patch

import numpy as np
import pyarrow.parquet as pq
import pytest

import sentmill as api
from sentmill.jobs.evaluation import staging
from sentmill.jobs.scoring.shard_sizing import ShardLimits
from sentmill.workers.client import warm_runner
from tests.support.labeled import generate_pair_rows, generate_tag_rows, generate_topic_rows
from tests.support.models import generate_sentences, save_transformer
from tests.support.skipthought import generate_rated_rows


@pytest.fixture(autouse=True)
def api_home(sentmill):
    with chdir(sentmill.directory), patch.dict(os.environ, sentmill.environment, clear=True):
        yield
    warm_runner.slots_pool.close_idle_slots()


def shift_labels(rows):
    return [(*row[:-1], previous[-1]) for row, previous in zip(rows, [rows[-1], *rows], strict=False)]


def list_versions():
    return [model["model"] for model in api.list_models()]


def test_shifted_labels_are_neither_registered_nor_promoted(sentmill, tiny_models):
    header, *rows = generate_topic_rows(600)
    sentmill.write("train.csv", [header, *rows])
    sentmill.write("shifted.csv", [header, *shift_labels(rows)])
    options = {"name": "m", "model": tiny_models.base(), "frozen": True}
    api.train_topics("train.csv", **options)
    with pytest.raises(api.JobFailedError, match=r"does not beat the baseline.*--skip-baseline-check") as caught:
        api.train_topics("shifted.csv", **options)
    assert not isinstance(caught.value, api.RejectedRowsError)
    assert api.get_job(caught.value.job_id).metrics["accuracy"] < 0.5
    assert list_versions() == ["m:1"]
    assert api.train_topics("shifted.csv", skip_baseline_check=True, **options).outputs == ["m:2"]

    sentmill.write("test.csv", [*generate_topic_rows(90, seed=1), *rows[:5], ("", "travel"), ("the dog", "")])
    api.evaluate_model("m:1", "test.csv", require=["accuracy>=50%", "recall:travel>0.3"], promote="prod")
    assert api.get_model("m@prod")["model"] == "m:1"
    gate = ("--against", "m@prod", "--require", "accuracy>=0", "--require", "accuracy_difference>=0")
    report = sentmill.run_json("evaluate", "m:2", "test.csv", *gate, "--promote", "prod", "-o", "out.csv", status=1)
    assert "accuracy_difference>=0 is not met" in report["error"]
    assert api.get_model("m@prod")["model"] == "m:1"
    metrics = report["metrics"]
    assert ([entry["is_met"] for entry in metrics["requirements"]], metrics["against"]["model"]) == (
        [True, False],
        "m:1",
    )

    results = sentmill.read("out.csv")
    assert [row["text"] for row in results] == [row["text"] for row in sentmill.read("test.csv")]
    measured, overlapping, rejected = results[:90], results[90:95], results[95:]
    changes = {(True, False): "fixed", (False, True): "broken"}
    for row in measured:
        is_correct = row["topic"] == row["label"], row["against_topic"] == row["label"]
        assert (row["correct"], row["change"]) == (str(is_correct[0]).lower(), changes.get(is_correct, ""))
    counts = Counter(row["change"] for row in results)
    assert (counts["fixed"], counts["broken"]) == (metrics["against"]["fixed"], metrics["against"]["broken"])
    assert all(row["topic"] and (row["overlap"], row["correct"]) == ("true", "") for row in overlapping)
    assert [(row["topic"], row["error"]) for row in rejected] == [
        ("", "empty text in text"),
        ("", "missing label in label"),
    ]

    with pytest.raises(api.JobFailedError, match="Every row is a training or validation row"):
        api.evaluate_model("m:2", "shifted.csv", require="accuracy>=0", promote="prod")
    sentmill.write("leaked.csv", [*generate_topic_rows(2, seed=1), *rows])
    with pytest.raises(api.JobFailedError, match="only 2 others remain"):
        api.evaluate_model("m:2", "leaked.csv", require="accuracy>=0", promote="prod")
    assert api.get_model("m@prod")["model"] == "m:1"


def test_shifted_ratings_fail(sentmill, tiny_models):
    header, *rows = generate_rated_rows(300)
    sentmill.write("shifted.csv", [header, *shift_labels(rows)])
    with pytest.raises(api.JobFailedError, match="does not beat the baseline"):
        api.train_relatedness("shifted.csv", name="m", model=tiny_models.encoder(), epochs=3)
    assert list_versions() == []


def test_results_do_not_depend_on_shard_boundaries(sentmill, tiny_models, monkeypatch):
    header, *rows = generate_pair_rows(120)
    rows[20:27] = [(query, passage, "") for query, passage, _ in rows[20:27]]
    sentmill.write("first.csv", [header, *rows[:50]])
    sentmill.write("second.csv", [header, *rows[50:]])
    options = {"positive": "Match", "max_errors": 0.1}
    inputs = tiny_models.cross_encoder(), ["first.csv", "second.csv"]
    expected = api.evaluate_model(*inputs, **options).metrics
    monkeypatch.setattr(staging, "_SHARD_LIMITS", ShardLimits(3, 3))
    job = api.evaluate_model(*inputs, output="out.parquet", **options)
    for name in ("accuracy", "map", "ndcg_at_10", "queries", "measured_rows"):
        assert job.metrics[name] == pytest.approx(expected[name], abs=1e-4)
    assert job.metrics["diagnostics"]["mistakes"]
    for mistake in job.metrics["diagnostics"]["mistakes"]:
        assert (*mistake["texts"], "Match" if mistake["true"] == "relevant" else "other") in rows
    results = pq.read_table("out.parquet").to_pylist()
    assert [row["source"] for row in results] == ["first.csv"] * 50 + ["second.csv"] * 70
    scored = api.score_relevance([row[:2] for row in rows], model=tiny_models.cross_encoder())
    expected_scores = [row["relevance"] if label else None for row, (*_, label) in zip(scored, rows, strict=True)]
    assert [row["relevance"] for row in results] == pytest.approx(expected_scores, abs=1e-4)
    api.fetch_results(job.id, output="fetched.jsonl")
    assert [row["correct"] for row in sentmill.read_lines("fetched.jsonl")] == [row["correct"] for row in results]


def test_a_worker_writes_multi_label_and_rated_rows(sentmill, tiny_models, redis):
    tagger = save_transformer(sentmill.directory / "tags", labels=[*"012"], problem_type="multi_label_classification")
    sentmill.write("tags.csv", [("text", "label"), *generate_tag_rows(40)])
    sentmill.write(
        "rated.csv",
        [("a", "b", "score"), *zip(generate_sentences(30), generate_sentences(30, 1), [1, 3, 5] * 10, strict=True)],
    )
    commands = [
        (tagger, "tags.csv", "--label-separator", ",", "-o", "tags.jsonl"),
        (tiny_models.encoder(), "rated.csv", "--require", "pearson>=0.99", "-o", "rated.jsonl"),
    ]
    jobs = [sentmill.run_in_process("evaluate", *command, "--detach").strip() for command in commands]
    sentmill.start_worker()
    sentmill.run_in_process("jobs", "watch", jobs[0])
    assert "pearson>=0.99 is not met" in sentmill.run_in_process("jobs", "watch", jobs[1], status=1)
    rows = sentmill.read_lines("tags.jsonl")
    assert [row["correct"] for row in rows] == [sorted(row["topics"]) == row["label"].split(",") for row in rows]
    scores = [(row["relatedness"], float(row["score"])) for row in sentmill.read_lines("rated.jsonl")]
    metrics = json.loads(sentmill.run_in_process("jobs", "show", jobs[1], "--json"))["metrics"]
    # The output has six decimals, and the tiny model's scores vary little.
    assert np.corrcoef(np.transpose(scores))[0, 1] == pytest.approx(metrics["pearson"], abs=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--require", "pearson>0.5"), "no metric 'pearson'"),
        (("--require", "recall:music>0.5"), "no row has the label 'music'"),
        (("--promote", "prod"), "regist"),
        (("-o", "out.npy"), "cannot write out.npy"),
        (("-o", "test.csv", "--overwrite"), "one of the labeled files"),
    ],
)
def test_invalid_options_create_no_job(sentmill, tiny_models, options, message):
    sentmill.write("test.csv", [("text", "label"), ("the team wins", "sport"), ("the bank", "money")])
    assert message in sentmill.run_in_process("evaluate", tiny_models.classifier(), "test.csv", *options, status=2)
    assert api.list_jobs() == []


def test_standard_output_holds_only_the_rows(sentmill, tiny_models):
    sentmill.write("test.csv", [("text", "label"), ("the team wins", "sport"), ("the bank", "money")])
    lines = sentmill("evaluate", tiny_models.classifier(), "test.csv", "-o", "-").stdout.splitlines()
    assert [line.split(",")[0] for line in lines] == ["text", "the team wins", "the bank"]
