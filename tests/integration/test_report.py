"""Reports of jobs whose metrics are known, from a real ledger and store."""

import tracemalloc

import numpy as np
import pyarrow as pa
import pytest

from sentmill.jobs.data.shards import write_shard
from sentmill.jobs.kinds.relatedness.spec import RelatednessSpec
from sentmill.jobs.kinds.topics.spec import TopicsSpec
from sentmill.jobs.registry import JOB_KINDS
from sentmill.jobs.report.charts import Axis
from sentmill.jobs.report.page import render_page
from sentmill.jobs.report.result_statistics import Histogram, ResultStatistics
from sentmill.reports import build_job_report
from sentmill.storage.ledger.schema import Job, Step
from sentmill.storage.payloads import RegisteredModel, Sources, StepOutput
from tests.support.pages import render_report

MARKUP = '</td></title><b>"&amp;</b><img src=x>{{ 7 * 7 }}'


@pytest.fixture
def store_job(sentmill, tmp_path):
    workspace = sentmill.open_workspace()

    def store_job(results=(), times=(), **fields):
        """Store a job and return a function that renders its report. A None result is a pending 10-row shard."""
        model = RegisteredModel(name="m", version=1, digest="")
        job = {
            "kind": "score topics",
            "state": "done",
            "spec": {"text": [MARKUP]},
            "sources": Sources({MARKUP: ""}, {}),
        }
        steps = []
        for position, result in enumerate(results):
            step = Step(job_id="job", name="shard", stage=1, position=position, rows=10)
            if result is not None:
                table = pa.table(result | {"error": pa.array(result["error"], pa.string())})
                artifact = workspace.store.put(write_shard(table, tmp_path / "shard"), f"results/{position}")
                step.state, step.rows, step.output, step.worker_label = (
                    "done",
                    len(table),
                    StepOutput(result=artifact),
                    "here",
                )
                step.started_at, step.finished_at = times[position] if times else (0, 1)
            steps.append(step)
        with workspace.ledger.database.begin_write() as session:
            session.add(Job(id="job", on_cluster=False, pools=[], **job | {"model": model} | fields))
            session.flush()
            session.add_all(steps)
        return render_job

    def render_job(width=1200):
        job = workspace.ledger.jobs.get("job")
        return render_report(
            render_page(workspace, job, JOB_KINDS[job.kind], build_job_report(workspace, job)), tmp_path, width
        )

    return store_job


def get_titles(section):
    return [mark["title"] for mark in section["marks"]]


def test_scores_topics_rejections_and_throughput(store_job):
    first = {"topic": [MARKUP, "post", None], "topic_score": [0.0, 1.0, None], "error": [None, None, "line 4 is bad"]}
    second = {
        "topic": ["post", None, None, None, "post", None],
        "topic_score": [0.99, None, None, None, 0.99, None],
        "error": [None, "line 1,200 is bad", MARKUP, None, None, "line 9 is bad"],
    }
    page = store_job([first, second], times=[(100, 101), (102, 103)])()
    assert get_titles(page["Scores"]) == ["0 to 0.05: 1 rows", "0.95 to 1: 3 rows"]
    low, high = page["Scores"]["marks"]
    assert high["height"] == pytest.approx(3 * low["height"], rel=0.02)
    assert low["right"] < high["left"]
    assert [row[:3] for row in page["Topics"]["rows"]] == [["post", "3", "60.0%"], [MARKUP, "1", "20.0%"]]
    assert "without a topic: 1." in page["Topics"]["text"]
    assert page["Rejected rows"]["rows"][1:] == [["the line is bad", "3", "3, 5, 9"], [MARKUP, "1", "6"]]
    rates = [title.split(": ")[1] for title in get_titles(page["Throughput"])]
    assert rates == ["3 rows a second"] * 16 + ["6 rows a second"] * 16  # The pause between them has no columns.
    assert "Partial results" not in page


def test_a_failed_job_shows_what_it_has_even_if_some_is_damaged(store_job, sentmill):
    result = {"relevance": [0.2, 0.9, None], "relevant": [False, True, None], "error": [None, None, "empty text in a"]}
    render_job = store_job([result, None, result], kind="score relevance", state="failed", error=MARKUP)
    (sentmill.home / "store/results/0").write_bytes(b"damaged")
    page = render_job(width=380)
    assert "failed" in page[""]
    assert MARKUP in page[""]
    assert "covers 3 of 16 rows. The stored results of 3 rows are missing" in page["Partial results"]["text"]
    assert page["Rejected rows"]["rows"][1:] == [["empty text in a", "1", "16"]]
    assert [row[:2] for row in page["Decisions"]["rows"]] == [["not relevant", "1"], ["relevant", "1"]]


def test_a_job_without_a_model_that_never_started_says_how_to_resume(store_job):
    page = store_job(state="staging", kind="train skipthought", model=None, rows_read=9)()
    assert "job job\n" in page[""] and "sentences\n9" in page[""] and "rows" not in page[""]
    assert "sentmill jobs resume job" in page[""]
    assert set(page) == {"", "Run", "Parameters"}


def test_training_charts_show_the_recorded_metrics(store_job):
    history = [{"epoch": 1, "loss": 2.0, "valid_f1": 0.5}, {"epoch": 2, "loss": 1.0, "valid_f1": float("nan")}]
    history[0]["valid_mse"] = 400.0
    diagnostics = {
        "pr_curve": [[0, 1], [0.5, 0.8], [1, 0.2]],
        "scatter": [[1.0, 5.0], [5.0, 1.0]],
        "confusion": {"labels": [MARKUP, "post"], "cells": [[0, 0, 9], [0, 1, 2]]},
        "mistakes": [{"texts": [MARKUP, "x" * 5000], "true": MARKUP, "predicted": "post", "confidence": 0.75}],
    }
    metrics = {"f1": 0.5, "majority_baseline": {"f1": 0.25}, "history": history, "diagnostics": diagnostics}
    page = store_job(kind="train topics", metrics=metrics | {"fit": {"pairs": 1200}}, rows_read=7)()
    assert "rows used" in page[""] and "scored" not in page[""]
    assert get_titles(page["Squared error"])[1:] == ["epoch 1: 400.0"]
    assert page["Quality"]["rows"] == [["Measure", "This model", "Majority baseline"], ["f1", "0.5000", "0.2500"]]
    line, start, end = page["Loss"]["marks"]
    assert (line["tag"], start["title"], end["title"]) == ("polyline", "epoch 1: 2.0000", "epoch 2: 1.0000")
    assert get_titles(page["Validation"])[1:] == ["epoch 1: 0.5000"]
    for marks in ([start, end], page["Predicted against true"]["marks"], page["Precision and recall"]["marks"][2:]):
        assert marks[0]["x"] < marks[1]["x"]
        assert marks[0]["y"] < marks[1]["y"]
    diagonal_cell, error_cell = page["Confusion matrix"]["marks"]
    assert (error_cell["title"], error_cell["y"], error_cell["left"]) == (
        f"{MARKUP} → post: 2",
        diagonal_cell["y"],
        diagonal_cell["right"],
    )
    assert page["Most confident mistakes"]["rows"][1] == [MARKUP, "x" * 599 + "…", MARKUP, "post", "0.7500"]
    assert page["Fit"]["rows"] == [["pairs", "1,200"]]


@pytest.mark.parametrize("scale", [(1, 5), (0, 1), (-1, 1), (0, 100), (-3e6, 1e9), (0.5, 0.5), (0.99991, 0.99999)])
def test_the_histogram_is_exact_on_any_scale(scale):
    scores = np.sort(np.append(np.random.default_rng(0).uniform(*scale, 3000).round(6), scale))
    histogram = Histogram()
    for batch in np.array_split(np.append(scores, np.nan), 50):
        histogram.add(batch)
    edges, counts = histogram.compute_bins()
    assert counts == np.histogram(scores, edges)[0].tolist()
    assert sum(counts) == len(scores)
    assert len(counts) <= 41
    ticks = Axis.from_values("", edges).ticks
    assert ticks[0] <= edges[0] < edges[-1] <= ticks[-1]


def test_lists_of_topics_are_counted_with_their_best_score(tmp_path):
    lists = {"topics": [["a", "b"], [], ["b"], None], "topic_scores": [[0.9, 0.6], [], [0.7], None]}
    statistics = ResultStatistics(TopicsSpec.report_columns)
    statistics.add(write_shard(pa.table(lists | {"error": [None, None, None, "empty"]}), tmp_path / "shard"), 0)
    assert (statistics.labels, statistics.unlabeled_count) == ({"a": 1, "b": 2}, 1)
    assert (statistics.scores.count, statistics.scores.low, statistics.scores.high) == (2, 0.7, 0.9)


def test_the_statistics_do_not_grow_with_the_rows(tmp_path):
    statistics, sizes = ResultStatistics(RelatednessSpec.report_columns), []
    tracemalloc.start()
    for shard in range(12):
        errors = [f"unique {shard} {row}" if row < 200 else None for row in range(20_000)]
        table = pa.table({"relatedness": np.random.default_rng(shard).uniform(1, 5, 20_000), "error": errors})
        statistics.add(write_shard(table, tmp_path / "shard"), 0)
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[-1] - sizes[2] < 100_000
    assert sum(rejection.count for rejection in statistics.rejections.values()) == 2400
