"""Submission, delivery and fetching with a real ledger and store. Result shards are stored without running a model."""

import hashlib
import json
import os
import shutil
import time
from pathlib import Path

import openpyxl
import pyarrow as pa
import pytest

from sentmill.jobs.data import shards
from sentmill.jobs.lifecycle import delivery, transitions
from sentmill.jobs.registry import get_spec_class
from sentmill.storage.errors import InputError, SentmillError
from sentmill.storage.ledger.steps import StepOutcome
from sentmill.storage.payloads import Destination, StepOutput

ROWS = [["id", "text"], ["1", "the dog runs"], ["2", "a cat eats"]]


class Jobs:
    def __init__(self, sentmill, model):
        self.workspace, self.model, self.scratch = sentmill.open_workspace(), model, sentmill.home

    def submit(self, inputs, output, overwrite=True, kind="score topics", **options):
        defaults = {"model": str(self.model)} | ({"topics": "dog,cat"} if kind == "score topics" else {})
        spec, paths = get_spec_class(kind).parse(defaults | options), [*map(Path, inputs.split())]
        job = transitions.create_job(self.workspace, kind, spec, paths, Path(output), overwrite, ["cpu"], None, "test")
        return transitions.stage_job(self.workspace, job, self.scratch, lambda _: None)

    def store_results(self, job, topic="dog"):
        """Finish every step of `job` with `topic` for each row, and leave the output undelivered."""
        ledger, store = self.workspace.ledger, self.workspace.store
        while step_id := ledger.steps.get_next_ready(job.id):
            _, step = ledger.steps.claim(step_id, "test", None, "test")
            output = StepOutput()
            if step.name == "shard":
                staged = shards.read_shard(store.get(step.input["shard"], self.scratch))
                cells = staged.select(shards.list_columns_with_prefix(shards.CELL, staged))
                result = cells.append_column("topic", pa.repeat(topic, len(staged)))
                path = shards.write_shard(result, self.scratch / "result")
                output.result = store.move_in(path, f"jobs/{job.id}/results/{step.position}")
            ledger.steps.finish(step, StepOutcome("done.", output))
        return ledger.jobs.get(job.id)

    def deliver(self, job, topic="dog"):
        delivery.ensure_delivered(self.workspace, self.store_results(job, topic))
        return self.workspace.ledger.jobs.get(job.id)

    def add_without_identity(self, inputs, output):
        """Store a job as earlier versions did: with no check of `output`, and with `overwrite` alone."""
        job = self.submit(inputs, "unused.csv")
        destination = Destination(str(Path(output).resolve()), output, True, job.destination.host)
        self.workspace.ledger.jobs.update(job.id, destination=destination, created_at=time.time())
        time.sleep(0.02)  # File timestamps come from a coarser clock.
        return job


@pytest.fixture
def jobs(sentmill, tiny_models, monkeypatch):
    monkeypatch.chdir(sentmill.directory)
    Path("in").mkdir()
    for name in ("a.csv", "in/b.csv", "in/c.csv"):
        sentmill.write(name, ROWS)
    return Jobs(sentmill, tiny_models.encoder())


def append_row(name):
    with Path(name).open("a") as file:
        file.write("3,a late row\n")


def replace_with_same_size_and_mtime(name):
    Path("copy").write_bytes(Path(name).read_bytes().swapcase())
    shutil.copystat(name, "copy")
    Path("copy").replace(name)


def test_overwrite_replaces_the_file_that_was_there_and_keeps_its_mode(jobs, sentmill):
    Path("out.csv").touch(0o600)
    jobs.deliver(jobs.submit("a.csv", "out.csv"))
    assert [row["topic"] for row in sentmill.read("out.csv")] == ["dog", "dog"]
    assert Path("out.csv").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("existed", [False, True])
def test_older_job_does_not_replace_the_output_of_a_newer_job(jobs, sentmill, existed):
    if existed:
        Path("out.csv").write_text("old")
    older = jobs.submit("a.csv", "out.csv")
    jobs.deliver(jobs.submit("a.csv", "out.csv"), "newer")
    with pytest.raises(SentmillError, match=f"jobs fetch {older.id}"):
        jobs.deliver(older, "older")
    assert "left alone" in sentmill.run_in_process("jobs", "fetch", older.id, status=1)
    assert sentmill.read("out.csv")[0]["topic"] == "newer"
    sentmill.run_in_process("jobs", "fetch", older.id, "--overwrite")
    assert sentmill.read("out.csv")[0]["topic"] == "older"
    assert not [*Path().glob(".sentmill*")]


@pytest.mark.parametrize("modify", [append_row, replace_with_same_size_and_mtime])
def test_file_modified_after_submission_is_not_replaced(jobs, modify):
    shutil.copy("a.csv", "out.csv")
    job = jobs.submit("a.csv", "out.csv")
    modify("out.csv")
    expected = Path("out.csv").read_bytes()
    with pytest.raises(SentmillError, match="left alone"):
        jobs.deliver(job)
    assert Path("out.csv").read_bytes() == expected


def test_scoring_in_place_keeps_rows_appended_meanwhile(jobs, sentmill):
    job = jobs.submit("a.csv", "a.csv")
    append_row("a.csv")
    with pytest.raises(SentmillError, match="left alone"):
        jobs.deliver(job)
    assert "has changed since" in sentmill.run_in_process("jobs", "fetch", job.id, "--overwrite", status=2)
    job = jobs.deliver(jobs.submit("a.csv", "a.csv"))
    sentmill.run_in_process("jobs", "fetch", job.id, "--overwrite")
    assert [(row["id"], row["topic"]) for row in sentmill.read("a.csv")] == [("1", "dog"), ("2", "dog"), ("3", "dog")]


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
@pytest.mark.parametrize(
    ("inputs", "target", "options", "cause"),
    [
        ("in", "in/b.csv", {}, "input"),
        ("in a.csv", "a.csv", {}, "input files"),
        ("in/b.csv in/c.csv", "in/c.csv", {}, "input files"),
        ("a.csv", "topics.csv", {"topics": "topics.csv"}, "other inputs"),
        ("a.csv", "model/config.json", {"model": "./model"}, "model's files"),
        ("book.xlsx", "book.xlsx", {}, "other sheets"),
        ("titled.csv", "titled.csv", {"skip_rows": 1}, "before its header"),
        ("titled.csv", "titled.csv", {"text": ["text"]}, "before its header"),
    ],
)
def test_output_onto_an_input_that_it_would_destroy_is_refused(jobs, sentmill, link, inputs, target, options, cause):
    sentmill.write("topics.csv", [["topic", "text"], ["dog", "dogs"], ["cat", "cats"]])
    sentmill.write("titled.csv", [["Survey"], *ROWS])
    shutil.copytree(jobs.model, "model")
    book = openpyxl.Workbook()
    for row in ROWS:
        book.active.append(row)
    book.create_sheet("budget")
    book.save("book.xlsx")
    output = f"link{Path(target).suffix}" if link else target
    if link:
        link(target, output)
    with pytest.raises(InputError, match=f"would replace .*{cause}"):
        jobs.submit(inputs, output, **options)
    assert jobs.workspace.ledger.jobs.list_newest() == []


def test_link_to_the_input_cannot_change_its_format(jobs):
    Path("link.npy").symlink_to("a.csv")
    with pytest.raises(InputError, match="another format"):
        jobs.submit("a.csv", "link.npy", kind="embed")


@pytest.mark.parametrize("is_sha256", [False, True])
def test_earlier_output_in_the_input_directory_is_replaced_only_while_unmodified(jobs, sentmill, is_sha256):
    job = jobs.deliver(jobs.submit("in", "in/out.csv"), "first")
    if is_sha256:
        jobs.workspace.ledger.jobs.update(job.id, delivered=hashlib.sha256(Path("in/out.csv").read_bytes()).hexdigest())
    jobs.deliver(jobs.submit("in", "in/out.csv"), "second")
    assert [row["topic"] for row in sentmill.read("in/out.csv")] == ["second"] * 4
    append_row("in/out.csv")
    with pytest.raises(InputError, match="input directory"):
        jobs.submit("in", "in/out.csv")


def test_file_scored_in_place_is_not_an_earlier_output(jobs):
    jobs.deliver(jobs.submit("in/b.csv", "in/b.csv"))
    with pytest.raises(InputError, match="input directory"):
        jobs.submit("in", "in/b.csv")


def test_fetch_and_report_do_not_replace_inputs_or_devices(jobs, sentmill):
    job = jobs.deliver(jobs.submit("in", "out.csv"))
    expected = Path("in/b.csv").read_bytes()
    Path("link.html").symlink_to("in/b.csv")
    os.mkfifo("pipe.html")
    assert "would replace" in sentmill.run_in_process(
        "jobs", "fetch", job.id, "-o", "in/b.csv", "--overwrite", status=2
    )
    for output, cause in (("link.html", "would replace"), ("pipe.html", "a pipe")):
        with pytest.raises(InputError, match=cause):
            delivery.write_report(jobs.workspace, job, Path(output), True, lambda: "page")
    assert Path("in/b.csv").read_bytes() == expected


def test_report_does_not_replace_a_file_created_while_it_was_rendered(jobs):
    job, path = jobs.submit("a.csv", "out.csv"), Path("report.html")
    with pytest.raises(SentmillError, match="while the report"):
        delivery.write_report(jobs.workspace, job, path, True, lambda: str(path.write_text("mine")))
    assert path.read_text() == "mine"
    assert delivery.write_report(jobs.workspace, job, path, True, lambda: "page").read_text() == "page"


def test_job_stored_without_identity_replaces_only_an_older_file_that_is_not_its_input(jobs, sentmill):
    Path("older.csv").write_text("old")
    Path("in/mine.csv").write_text("text\nmy only copy\n")
    older = jobs.add_without_identity("a.csv", "older.csv")
    later = jobs.add_without_identity("a.csv", "later.csv")
    in_directory = jobs.add_without_identity("in/b.csv in/c.csv", "in/mine.csv")
    onto_input = jobs.add_without_identity("a.csv in/b.csv", "a.csv")
    shutil.copy2("in/b.csv", "later.csv")
    jobs.deliver(older)
    assert len(sentmill.read("older.csv")) == 2
    for job in (later, in_directory, onto_input):
        with pytest.raises(SentmillError, match="left alone"):
            jobs.deliver(job)


def test_escaped_cells_are_counted_and_raw_cells_keeps_them(jobs, sentmill):
    sentmill.write("a.csv", [*ROWS, ["=NOW()", "the dog eats"]])
    job = jobs.deliver(jobs.submit("a.csv", "out.csv"))
    assert (sentmill.read("out.csv")[2]["id"], job.metrics["escaped_cells"]) == ("'=NOW()", 1)
    for flags, expected in (((), ("'=NOW()", 1)), (("--raw-cells",), ("=NOW()", 0))):
        report = json.loads(
            sentmill.run_in_process("jobs", "fetch", job.id, "-o", "b.csv", "--overwrite", "--json", *flags)
        )
        assert (sentmill.read("b.csv")[2]["id"], report["metrics"]["escaped_cells"]) == expected
    job = jobs.deliver(jobs.submit("a.csv", "raw.csv", raw_cells=True))
    assert (sentmill.read("raw.csv")[2]["id"], job.metrics["escaped_cells"]) == ("=NOW()", 0)


def test_sheet_limits_are_checked_before_scoring(jobs, sentmill):
    sentmill.write("long_name.csv", [["n" * 32_768, "text"], ["1", "the dog runs"]])
    with pytest.raises(InputError, match="the name of column"):
        jobs.submit("long_name.csv", "out.xlsx", text=["text"], header=True)
    job = jobs.deliver(jobs.submit("long_name.csv", "out.csv", text=["text"], header=True))
    assert f"jobs fetch {job.id}" in sentmill.run_in_process("jobs", "fetch", job.id, "-o", "out.xlsx", status=1)


def test_added_cells_too_long_for_a_sheet_are_refused_before_scoring(jobs):
    topics = ",".join(f"{index}{'a' * 1000}" for index in range(40))
    jobs.submit("a.csv", "out.xlsx", topics=topics, top_k=30)
    with pytest.raises(InputError, match="added column 'topics'"):
        jobs.submit("a.csv", "out.xlsx", topics=topics, top_k=40)
