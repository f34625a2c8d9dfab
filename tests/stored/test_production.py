"""An archived evening pipeline (see make_production.py) completes with the archived promotions and results."""

import json

import pytest

from tests.stored.make import restore_home
from tests.stored.make_production import CORPUS_JOBS, read_results
from tests.stored.make_unfinished import wait_for_all_jobs


@pytest.mark.parametrize("archive", ["production", "corpus-jobs"])
def test_an_archived_pipeline_promotes_and_scores(sentmill, redis, archive):
    assert restore_home(sentmill, archive) == "0003"
    archived = json.loads((sentmill.home / "expected.json").read_text())
    sentmill.start_worker()
    wait_for_all_jobs(sentmill)

    results, expected = read_results(sentmill, archived["job_ids"]), archived["results"]
    assert results.pop("history") == expected.pop("history")
    assert [results[name]["job"][0] for name in ("queued reused", "night")] == ["topics:1", "topics:3"]
    # The current code trains version 3, so its scores must equal those of a new job, and its topics the archived ones.
    for name in ("gate", "night"):
        rows = expected[name]["rows"]
        sentmill.write("texts.csv", [("text",), *((row.get("text") or row["a"],) for row in rows)])
        command = f"score topics texts.csv --header --model topics:3 --precision fp32 -o new-{name}.jsonl"
        sentmill.run_in_process(*command.split())
        for row, new_row in zip(rows, sentmill.read_lines(f"new-{name}.jsonl"), strict=True):
            row["topic_score"] = new_row["topic_score"]
    for name, result in results.items():
        assert result["job"] == expected[name]["job"], name
        for row, expected_row in zip(result["rows"], expected[name]["rows"], strict=True):
            if name.startswith("queued ") and name.removeprefix("queued ") in CORPUS_JOBS:
                # Ranks and clusters from a random model's near-equal vectors differ between processors.
                assert (row.keys(), row["error"]) == (expected_row.keys(), None), name
                continue
            assert row == {column: pytest.approx(value, abs=1e-3) for column, value in expected_row.items()}, name
