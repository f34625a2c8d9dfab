"""Jobs that name a model which another job has not yet produced."""

import psutil
import pytest

from tests.support.commands import list_child_processes
from tests.support.labeled import generate_topic_rows
from tests.support.services import wait_until


@pytest.mark.parametrize("mode", ["embedded", "cluster"])
def test_detached_commands_make_a_pipeline(sentmill, tiny_models, mode, request):
    sentmill.write("train.csv", generate_topic_rows(120))
    sentmill.write("test.csv", generate_topic_rows(40, seed=1))
    if mode == "cluster":
        request.getfixturevalue("redis")
    ledger = sentmill.open_workspace().ledger
    train = ("train", "topics", "train.csv", "--model", tiny_models.encoder(), "--frozen")
    train += ("--skip-baseline-check", "--detach", "--name")
    first = sentmill(*train, "old").stdout.strip()
    if mode == "embedded":  # Block the job, as the lack of a worker does on a cluster.
        command = get_client_process(ledger, first)
        [child] = wait_until(lambda: list_child_processes(command))
        child.suspend()
    against = sentmill("evaluate", tiny_models.classifier(), "test.csv", "--against", "old", "--detach", status=2)
    assert "knows none of the labels" in against.stderr
    assert "is a topic model" in sentmill("embed", "test.csv", "--model", "old", "-o", "x.npy", status=2).stderr
    evaluation = sentmill("evaluate", "old", "test.csv", "--against", "old", "--detach").stdout.strip()
    scoring = sentmill("score", "topics", "test.csv", "--model", "old", "-o", "out.csv", "--detach")
    assert f"is waiting for job {first} to make old" in scoring.stderr
    report = sentmill.run_json("jobs", "show", evaluation)
    assert (report["state"], report["waits_for"]) == ("waiting", [first])
    (sentmill.directory / "test.csv").unlink()

    if mode == "embedded":
        wait_until(lambda: not list_child_processes(get_client_process(ledger, evaluation)))
        child.resume()
    else:
        sentmill.start_worker()
    report = sentmill.run_json("jobs", "watch", evaluation)
    assert (report["model"], report["metrics"]["against"]["fixed"]) == ("old:1", 0)
    sentmill("jobs", "watch", scoring.stdout.strip())
    is_correct = [row["topic"] == row["label"] for row in sentmill.read("out.csv")]
    assert sum(is_correct) / 40 == report["metrics"]["accuracy"]


def get_client_process(ledger, job_id):
    client = ledger.jobs.get(job_id).client
    return psutil.Process(next(runner.pid for runner in ledger.runners.list_alive() if runner.id == client))
