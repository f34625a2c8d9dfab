"""The evening pipeline, priorities and the morning check, with real background processes and workers."""

import json
import os
import random
import re
from datetime import timedelta
from unittest.mock import patch
from urllib.request import urlopen

import pytest

import sentmill as api
from sentmill.storage.ledger.schema import UNFINISHED, StepState
from tests.acceptance.test_cluster import render_page
from tests.faults.controls import Controls
from tests.support.labeled import generate_topic_rows
from tests.support.services import find_free_port, is_listening, wait_until


def submit_job(sentmill, *arguments):
    return sentmill.run_in_process(*arguments, "--detach").strip()


def wait_for_jobs(sentmill):
    jobs = sentmill.open_workspace().ledger.jobs
    wait_until(lambda: not jobs.list_newest(states=UNFINISHED), 240)


@pytest.mark.parametrize("mode", ["embedded", "cluster"])
def test_the_night_is_scored_with_the_new_version_only_if_its_gate_passes(sentmill, tiny_models, request, mode):
    header, *rows = generate_topic_rows(150)
    sentmill.write("train.csv", [header, *rows[:100]])
    sentmill.write("test.csv", [header, *rows[100:]])
    sentmill.write("inbox.csv", [["text"], ["the dog runs"]])
    if mode == "cluster":
        request.getfixturevalue("redis")
        sentmill.start_worker()

    def run_night(output, requirement):
        training = submit_job(
            sentmill, "train", "topics", "train.csv", "--name", "t", "--model", tiny_models.encoder(), "--frozen"
        )
        gate = submit_job(sentmill, "evaluate", "t", "test.csv", "--require", requirement, "--promote", "prod")
        scoring = submit_job(
            sentmill, "score", "topics", "inbox.csv", "--model", "t@prod", "--after", gate, "-o", output
        )
        wait_for_jobs(sentmill)
        assert [row["text"] for row in sentmill.read(output)] == ["the dog runs"]
        jobs = [json.loads(sentmill.run_in_process("jobs", "show", job, "--json")) for job in (training, gate, scoring)]
        return [job["state"] for job in jobs], jobs[-1]["model"]

    assert run_night("first.csv", "accuracy>=0.1") == (["done", "done", "done"], "t:1")
    assert run_night("second.csv", "accuracy<=0.01") == (["done", "failed", "done"], "t:1")
    if mode == "cluster":
        assert run_night("third.csv", "accuracy>=0.1") == (["done", "done", "done"], "t:3")
        labels = random.Random(0).sample([row[1] for row in rows], 100)
        sentmill.write("train.csv", [header, *((row[0], label) for row, label in zip(rows, labels, strict=False))])
        (training_state, _, scoring_state), model = run_night("fourth.csv", "accuracy>=0.1")
        assert (training_state, scoring_state, model) == ("failed", "done", "t:3")
    assert "accuracy<=0.01" in sentmill.run_in_process("jobs", "list", "--state", "failed", "--since", "12h")


def test_a_high_priority_job_overtakes_shards_and_flower_shows_what_failed(
    sentmill, long_job, redis, tiny_models, tmp_path
):
    port, ledger = find_free_port(), sentmill.open_workspace().ledger
    sentmill.start("flower", "--port", port)
    Controls(sentmill).set_delay(0.3)
    big_job_ids = [submit_job(sentmill, *long_job.command[:-1], name) for name in ("a.csv", "b.csv")]
    low_job_id = submit_job(sentmill, *long_job.command[:-1], "c.csv", "--priority", "low")
    wait_until(lambda: is_listening(port))
    sentmill.start_worker()
    wait_until(lambda: all(len(ledger.steps.list_for_job(job_id, StepState.DONE)) > 1 for job_id in big_job_ids))

    sentmill.write("small.csv", [["id", "text"], [1, "the dog runs"], [2, ""], [3, ""], [4, "rain today"]])
    embed = ("embed", "small.csv", "--model", tiny_models.encoder(), "--max-errors", 0.1)
    small_job_id = submit_job(sentmill, *embed, "-o", "small.jsonl", "--priority", "high")
    wait_until(lambda: ledger.jobs.get(small_job_id).state == "failed")
    first_step, *_, last_step = ledger.steps.list_for_job(small_job_id)
    start_times = [step.started_at or 0 for job_id in big_job_ids for step in ledger.steps.list_for_job(job_id)]
    # The worker may fetch one message before the first step's arrives.
    assert sum(first_step.published_at < time < first_step.started_at for time in start_times) <= 1
    assert not any(first_step.started_at < time < last_step.started_at for time in start_times)
    assert ledger.jobs.get(low_job_id).started_at is None

    for job_id in (low_job_id, *big_job_ids):
        sentmill.run_in_process("jobs", "cancel", job_id)

    def count_job_tasks():
        with urlopen(f"http://127.0.0.1:{port}/metrics") as response:
            pattern = r'flower_events_total\{task="[^"]*: job",type="task-(?:failed|revoked)".*\} (\d+)'
            return sum(map(int, re.findall(pattern, response.read().decode())))

    wait_until(lambda: count_job_tasks() == 4)
    page = render_page(f"http://127.0.0.1:{port}/tasks", tmp_path / "browser")
    rows = [re.sub(r"(<[^>]*>)+", "|", row) for row in re.findall(r"<tr.*?</tr>", page, re.DOTALL)]
    for fragments in (
        ("embed: merge", f"job {small_job_id}", "FAILURE", "2 of 4 rows were rejected"),
        ("embed: job", f"job {small_job_id}", "FAILURE", "2 of 4 rows were rejected"),
        ("score relatedness: job", f"job {low_job_id}", "REVOKED", "The job was cancelled"),
    ):
        assert any(all(fragment in row for fragment in fragments) for row in rows), rows


def test_the_python_api_orders_jobs_and_moves_aliases(sentmill, tiny_models, redis, monkeypatch):
    monkeypatch.chdir(sentmill.directory)
    sentmill.write("in.csv", [["text"], ["the dog runs"]])
    with patch.dict(os.environ, sentmill.environment, clear=True):
        for _ in range(2):
            api.promote_model(api.add_model(tiny_models.encoder(), name="m")["model"], alias="live")
        options = {"model": "m@live", "detach": True, "progress": False}
        first = api.embed_texts("in.csv", output="a.npy", priority="low", **options)
        second = api.embed_texts("in.csv", output="b.npy", after=first, **options)
        with pytest.raises(api.InputError, match="one of low, normal, high"):
            api.embed_texts("in.csv", output="c.npy", priority=9, **options)
        assert api.list_jobs(state="waiting", since=timedelta(hours=1)) == [second]
        assert api.rollback_model("m", alias="live") == api.list_promotions("m")[0]
        api.cancel_job(first)
        assert (first.model, second.model, second.state) == ("m:2", "m:1", "queued")
        assert (first.to_dict()["priority"], second.to_dict()["after"]) == ("low", [first.id])
