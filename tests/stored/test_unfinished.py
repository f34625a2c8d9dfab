"""Jobs that an earlier release left unfinished (see make_unfinished.py) complete with that release's results."""

import json

import pytest
from sentence_transformers import SentenceTransformer

from sentmill.jobs.registry import JOB_KINDS
from sentmill.storage.ledger.schema import UNFINISHED, JobState, StepState
from tests.stored.make import restore_home
from tests.stored.make_unfinished import CHECKPOINTED, QUEUED, WAITING, read_result, wait_for_all_jobs
from tests.support.relatedness import compute_expected_relatedness


def get_finish_times(ledger, job_id):
    return {step.id: step.finished_at for step in ledger.steps.list_for_job(job_id, StepState.DONE)}


def test_unfinished_jobs_of_every_kind_complete(sentmill, redis):
    assert restore_home(sentmill, "unfinished-jobs") == "0002"
    expected = json.loads((sentmill.home / "expected.json").read_text())
    ledger = sentmill.open_workspace().ledger
    states = {job.id: job.state for job in ledger.jobs.list_newest(states=UNFINISHED)}
    assert states == {
        job["id"]: JobState.WAITING if name in WAITING else JobState.QUEUED for name, job in expected.items()
    }
    assert len({expected[name]["kind"] for name in QUEUED} & JOB_KINDS.keys()) == 12
    finish_times = get_finish_times(ledger, expected["half-scored"]["id"])
    assert len(finish_times) == 12

    sentmill.start_worker()
    wait_for_all_jobs(sentmill)

    assert finish_times.items() < get_finish_times(ledger, expected["half-scored"]["id"]).items()
    results = {name: read_result(sentmill, job["id"]) for name, job in expected.items()}
    models = {model["model"] for model in json.loads(sentmill.run_in_process("models", "list", "--json"))}
    # The archived scores are on the uncalibrated scale, and this job had scored no row.
    sentmill.run_in_process("models", "export", "added", "exported")
    rows = expected["relatedness-scores"]["output_rows"]
    encoder = SentenceTransformer(str(sentmill.directory / "exported"))
    scores = compute_expected_relatedness(encoder, [row["a"] for row in rows], [row["b"] for row in rows])
    for row, score in zip(rows, scores.tolist(), strict=True):
        row["relatedness"] = score
    for name, job in expected.items():
        result = results[name]
        assert job["rows"].items() <= result["rows"].items(), name
        assert job["metrics"].keys() <= result["metrics"].keys(), name
        if job["output_rows"]:
            for row, expected_row in zip(result["output_rows"], job["output_rows"], strict=True):
                assert row == {column: pytest.approx(value, abs=1e-4) for column, value in expected_row.items()}, name
        elif job["kind"] != "evaluate":
            assert result["outputs"] == [f"{name}:1"] and f"{name}:1" in models
    for metric in ("accuracy", "precision", "recall", "macro_f1"):
        expected_value = expected["evaluation"]["metrics"][metric]
        assert results["evaluation"]["metrics"][metric] == pytest.approx(expected_value, abs=1e-4)
    for name in CHECKPOINTED:
        assert "Resuming from the checkpoint at step 2" in sentmill.run_in_process("jobs", "logs", expected[name]["id"])
        history, expected_history = results[name]["metrics"]["history"], expected[name]["metrics"]["history"]
        assert history[0] == expected_history[0], name
        # Dropout and negative sampling may differ between releases; the steps before the checkpoint must count.
        assert history[1]["loss"] == pytest.approx(expected_history[1]["loss"], rel=0.03), name
