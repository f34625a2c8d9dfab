"""The short form of `benchmarks/faults.py`, and the faults whose outcome has more to check."""

import random
from collections import deque

import pytest

from tests.faults.campaign import Campaign
from tests.faults.cluster import Cluster
from tests.faults.controls import Controls
from tests.faults.rounds import ScoringRound, TrainingRound
from tests.support.commands import list_child_processes
from tests.support.labeled import generate_topic_rows
from tests.support.models import generate_sentences
from tests.support.services import wait_until


def test_scoring_and_training_match_a_fault_free_run(sentmill, tiny_models):
    with Cluster(sentmill, random.Random(0), lease_seconds=4) as cluster:
        campaign = Campaign(cluster, tiny_models)
        scoring = deque(["freeze worker", "corrupt a result", "restart PostgreSQL", "corrupt an input shard"])
        scoring += ["restart Redis", "duplicate messages", *["fill the disk"] * cluster.can_fill_disk]
        while scoring:
            campaign.run_round(
                ScoringRound, "submitter before adding the job", scoring, "worker after renaming the output"
            )
        training = deque(["corrupt the checkpoint"])
        campaign.run_round(
            TrainingRound, "submitter before adding the steps", training, "worker before finishing train"
        )
        assert not training
        cluster.stop_workers()
        cluster.wait_until(lambda: not cluster.controls.list_live_processes(), 20)


def test_rows_that_crash_or_hang_the_child_are_marked_and_the_rest_scored(sentmill, tiny_models):
    texts = list(dict.fromkeys(generate_sentences(40)))
    sentmill.write("in.csv", [["text"], *([text] for text in texts)])
    # int8 is checked on a sample first, which also includes the poison rows.
    command = ("embed", "in.csv", "--model", tiny_models.encoder(), "--precision", "int8", "--max-errors", "10%")
    sentmill(*command, "-o", "baseline.jsonl")
    controls = Controls(sentmill)
    controls.set_poison([([texts[30]], "crash")])
    report = sentmill.run_json(*command, "-o", "crashed.jsonl")
    assert report["rows"]["rejected"] == 1
    controls.set_poison([([texts[7]], "hang")])
    sentmill.environment["SENTMILL_HANG_SECONDS"] = "2"
    sentmill(*command, "--precision", "fp32", "-o", "hung.jsonl")

    baseline_rows = sentmill.read_lines("baseline.jsonl")
    for name, poison_indices, reason in (("crashed", {30}, "signal 11"), ("hung", {7}, "no heartbeat for 2 s")):
        rows = sentmill.read_lines(f"{name}.jsonl")
        assert [row["text"] for row in rows] == texts
        for index, (row, expected) in enumerate(zip(rows, baseline_rows, strict=True)):
            if index in poison_indices:
                assert reason in row["error"]
                assert row["embedding"] is None
            else:
                assert row["embedding"] == pytest.approx(expected["embedding"], abs=1e-4 if name == "crashed" else 0.1)
    assert not controls.list_live_processes()


def test_no_row_is_rejected_when_every_text_crashes_the_child(sentmill, tiny_models):
    sentmill.write("in.csv", [["text"], ["the dog runs"]])
    Controls(sentmill).set_poison([(["the dog runs"], "crash"), (["The train leaves at nine."], "crash")])
    command = sentmill.start("embed", "in.csv", "--model", tiny_models.encoder(), "-o", "out.jsonl")
    wait_until(lambda: "attempt 2 failed" in command.log.read_text())
    assert "left out" not in command.log.read_text()


def test_a_training_halves_an_oversized_batch_and_sigterm_saves_a_checkpoint(sentmill, tiny_models, redis):
    controls = Controls(sentmill)
    controls.set_delay(0.2)
    controls.set_max_batch_rows(3)
    sentmill.write("train.csv", generate_topic_rows(3000))
    worker = sentmill.start_worker()
    options = (
        "--model",
        tiny_models.base(),
        "--batch-size",
        9,
        "--processes",
        2,
        "--checkpoint-seconds",
        3600,
        "--detach",
    )
    job_id = sentmill("train", "topics", "train.csv", "--name", "m", *options).stdout.strip()
    ledger = sentmill.open_workspace().ledger
    reached = wait_until(lambda: ledger.steps.list_for_job(job_id)[-1].progress.step, 300)
    assert ledger.jobs.get(job_id).metrics["rows_at_once"] == 2
    for process in (*list_child_processes(worker), worker):  # As systemd does.
        process.terminate()
    assert worker.wait() == 0
    step = ledger.steps.list_for_job(job_id)[-1]
    assert (step.state, step.attempts) == ("pending", 0)
    assert step.output.checkpoint_step >= reached
    assert sentmill.open_workspace().store.is_intact(step.output.checkpoint)
    assert not controls.list_live_processes()
