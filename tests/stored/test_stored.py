"""Homes that earlier releases wrote (see make.py) open without loss, and their models give the archived scores."""

import json

import pytest

from sentmill.storage.ledger.schema import SUCCEEDED, UNFINISHED
from tests.stored.make import QUEUED, RECIPES, restore_home
from tests.support.services import wait_until


@pytest.mark.parametrize(
    ("name", "revision"), [("first-release", "0001"), ("skip-thought-and-surgery", "0002"), ("students", "0002")]
)
def test_a_stored_home_opens_without_loss(sentmill, redis, name, revision):
    run = sentmill.run_in_process
    assert restore_home(sentmill, name) == revision
    sentmill.start_worker()

    assert {model["name"] for model in json.loads(run("models", "list", "--json"))} >= {*RECIPES[name]}
    for scoring in json.loads((sentmill.home / "scorings.json").read_text()):
        run("jobs", "fetch", scoring["job"], "-o", "out.jsonl", "--overwrite")
        assert sentmill.read_lines("out.jsonl") == scoring["rows"]
        run(*scoring["command"], "-o", "out.jsonl", "--overwrite")
        for row, expected_row in zip(sentmill.read_lines("out.jsonl"), scoring["rows"], strict=True):
            assert row == {column: pytest.approx(value, abs=1e-4) for column, value in expected_row.items()}

    records = sentmill.open_workspace().ledger.jobs
    wait_until(lambda: not records.list_newest(states=UNFINISHED) and not records.list_pending_cleanup(), 240)
    jobs = records.list_newest()
    assert [job.error for job in jobs if job.state not in SUCCEEDED] == []
    model_job_count = sum(bool(command) for command, _ in RECIPES[name].values())
    assert len(jobs) == model_job_count + 2 * len(RECIPES[name]) + len(QUEUED.get(name, ()))
    for job in jobs:
        assert job.id in run("jobs", "show", job.id)
        run("jobs", "report", job.id)
    run("jobs", "rm", *(job.id for job in jobs))
    for model in json.loads(run("models", "list", "--json")):
        run("models", "export", model["model"], model["name"])
        run("models", "rm", model["model"])
    assert [path for path in (sentmill.home / "store").rglob("*") if path.is_file()] == []
