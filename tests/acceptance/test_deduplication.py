"""`sentmill dedupe`, from the command line, on Celery workers and from Python."""

import csv
import os
from pathlib import Path
from unittest.mock import patch

import pandas as pd
import pytest

import sentmill as api
from sentmill.storage.ledger.schema import StepState
from sentmill.workers.client import warm_runner
from tests.support.commands import list_child_processes
from tests.support.pages import render_report
from tests.support.services import wait_until

EXAMPLE = Path(__file__).parents[2] / "examples" / "duplicates.csv"


def test_the_example_is_marked_and_reported(sentmill, tmp_path):
    with EXAMPLE.open(newline="") as file:
        rows = list(csv.reader(file))
    unreadable = [("10", "😀😀"), ("11", "😡😡"), ("12", "😀😀"), ("13", "สวัสดีครับ"), ("14", "สวัสดีครับ!")]
    sentmill.write("in.csv", [*rows, *unreadable, ("15", ""), ("16", "")])
    job = sentmill.run_json("dedupe", "in.csv", "--text", "message", "--max-errors", "20%", "-o", "out.csv")
    output = sentmill.read("out.csv")
    assert list(output[0]) == ["id", "message", "duplicate_of", "duplicate_score", "truncated", "error"]
    duplicates = {row["id"]: row["duplicate_of"] for row in output if row["duplicate_of"]}
    assert duplicates == {"3": "1", "6": "4", "9": "1", "12": "10", "14": "13"}
    assert [row["id"] for row in output if row["duplicate_score"] == "1.0"] == ["9", "12"]
    assert [row["id"] for row in output if row["error"]] == ["15", "16"]

    sentmill.run_in_process("jobs", "report", job["id"], "-o", "report.html")
    sections = render_report((sentmill.directory / "report.html").read_text(), tmp_path)
    assert sections["Borderline: merged"]["rows"][1][:4] == ["6", rows[6][1], "4", rows[4][1]]
    reasons = {(row[0], row[2]): row[4] for row in sections["Similar but different"]["rows"]}
    assert (reasons["2", "1"], reasons["5", "4"]) == ("negation", "different numbers")
    assert sections["Largest groups"]["rows"][1] == ["1", rows[1][1], "2"]


def test_drop_keeps_rejected_rows_and_the_index_of_a_data_frame(sentmill, tiny_models):
    frame = pd.DataFrame({"text": ["a b", None, "A  b", "a b!", None, "c"]}, index=list("uvwxyz"))
    with patch.dict(os.environ, sentmill.environment, clear=True):
        result = api.dedupe_texts(frame, model=tiny_models.encoder(), threshold=1, drop=True, max_errors=1)
    warm_runner.slots_pool.close_idle_slots()
    assert list(result.index) == list("uvxyz")
    assert list(result["error"].notna()) == [False, True, False, True, False]


def test_the_row_of_the_first_given_file_is_kept(sentmill, tiny_models):
    sentmill.write("master.csv", [("id", "text"), ("old", "a b")])
    sentmill.write("additions.csv", [("id", "text"), ("copy", "A b"), ("new", "c")])
    flags = ("--text", "text", "--threshold", 1, "--model", tiny_models.encoder())
    sentmill("dedupe", "master.csv", "additions.csv", "master.csv", *flags, "--drop", "-o", "out.csv")
    assert [row["id"] for row in sentmill.read("out.csv")] == ["old", "new"]


@pytest.mark.parametrize("texts", [[], ["", ""], ["a b"]])
def test_an_input_with_nothing_to_compare_is_written_unchanged(sentmill, tiny_models, texts):
    sentmill.write("in.csv", [("id", "text"), *enumerate(texts)])
    flags = ("--text", "text", "--header", "--max-errors", 1, "--model", tiny_models.encoder())
    sentmill("dedupe", "in.csv", *flags, "--drop", "-o", "out.csv")
    assert [row["text"] for row in sentmill.read("out.csv")] == texts


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--threshold", "80", "-o", "out.csv"], "less than or equal to 1"),
        (["--drop", "--overwrite", "-o", "in.csv"], "whose duplicates --drop would delete"),
    ],
)
def test_invalid_options_are_refused(sentmill, tiny_models, arguments, message):
    sentmill.write("in.csv", [("text",), ("a b",), ("a b",)])
    assert message in sentmill.run_in_process(
        "dedupe", "in.csv", "--model", tiny_models.encoder(), *arguments, status=2
    )
    assert len(sentmill.read("in.csv")) == 2


def test_workers_share_the_comparison_and_recover_from_a_kill(sentmill, tiny_models, redis):
    sentmill.environment["SENTMILL_LEASE_SECONDS"] = "5"
    texts = [f"Your order {1000 + row} has been shipped." for row in range(1500)]
    copies = [text.replace(" has", ", has") for text in texts[:1000]] + [text.upper() for text in texts[1000:]]
    sentmill.write("in.csv", [("text",), *((text,) for text in texts + copies)])
    workers, ledger = [sentmill.start_worker(), sentmill.start_worker()], sentmill.open_workspace().ledger
    command = sentmill.start("dedupe", "in.csv", "--model", tiny_models.encoder(), "--shard-rows", 150, "-o", "out.csv")
    job_id = wait_until(ledger.jobs.list_newest)[0].id

    def list_compare_steps(state):
        return [step for step in ledger.steps.list_for_job(job_id, state) if step.name == "compare"]

    wait_until(lambda: len({step.worker_label for step in list_compare_steps(StepState.DONE)}) == 2)
    finished = {step.id: step.finished_at for step in list_compare_steps(StepState.DONE)}
    for process in [*list_child_processes(workers[0]), workers[0]]:
        process.kill()
    assert command.wait() == 0, command.log.read_text()
    assert [row["duplicate_of"] for row in sentmill.read("out.csv")] == [""] * 1500 + [*map(str, range(1, 1501))]
    steps = list_compare_steps(StepState.DONE)
    assert len(steps) == 20
    assert finished.items() <= {step.id: step.finished_at for step in steps}.items()
