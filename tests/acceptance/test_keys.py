"""Concurrent commands with --key, as cron starts them."""

from tests.support.long_job import FIRST


def test_twenty_commands_at_once_on_sqlite_start_one_job_for_each_key(sentmill, tiny_models, redis):
    sentmill.write("in.csv", [["text"], ["the dog runs"]])
    command = ("embed", "in.csv", "--model", tiny_models.encoder(), "--detach")
    processes = [sentmill.start(*command, "--key", run % 4, "-o", f"{run % 4}.npy") for run in range(12)]
    processes += [sentmill.start("jobs", "list") for _ in range(8)]
    assert [(process.wait(), "locked" in process.log.read_text()) for process in processes] == [(0, False)] * 20
    ids = {job.key: job.id for job in sentmill.open_workspace().ledger.jobs.list_newest()}
    assert [process.log.read_text().split()[-1] for process in processes[:12]] == [ids[key] for key in "0123" * 3]
    assert len([*sentmill.directory.glob(".sentmill-*")]) == len(ids) == 4


def test_a_key_joins_resumes_or_confirms_its_job_and_refuses_other_work(sentmill, long_job):
    command = (*long_job.command, "--key", "nightly")
    job_id = sentmill.run_json(*command, "--timeout", 0, status=1)["id"]
    overlapping = [sentmill.start(*command) for _ in range(2)]
    assert [process.wait() for process in overlapping] == [0, 0]
    long_job.assert_output_is_correct()
    assert sentmill.run_json(*command)["id"] == job_id
    [job] = sentmill.run_json("jobs", "list")
    assert job["rows"]["scored"] == len(FIRST)

    assert "other options" in sentmill.run_in_process(*command, "--long", "chunks", status=2)
    assert "another output" in sentmill.run_in_process(*command, "-o", "other.csv", status=2)
    sentmill.write("in.csv", [("a", "b"), ("the dog runs", "a cat eats")])
    assert "files that have changed" in sentmill.run_in_process(*command, "--overwrite", status=2)
