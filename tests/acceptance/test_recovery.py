"""Recovery of embedded jobs from signals, cancellation and damaged files."""

import signal

import pytest

from tests.support.commands import has_exited, list_child_processes
from tests.support.long_job import SHARDS
from tests.support.services import wait_until


@pytest.mark.parametrize("stop_signal", [signal.SIGKILL, signal.SIGTERM])
def test_resume_redoes_only_unfinished_shards(sentmill, long_job, stop_signal):
    command = sentmill.start(*long_job.command)
    job_id = sentmill.wait_for_shards(5)
    children = list_child_processes(command)
    command.send_signal(stop_signal)
    assert command.wait() == (1 if stop_signal == signal.SIGTERM else -stop_signal)
    wait_until(lambda: all(map(has_exited, children)))
    before = long_job.get_finished_steps(job_id)
    assert len(before) < SHARDS
    assert not (sentmill.directory / "out.csv").exists()
    assert sentmill.run_json("jobs", "list")[0]["state"] == "interrupted"
    assert f"jobs resume {job_id}" in sentmill("jobs", "watch", job_id, status=1).stderr

    sentmill("jobs", "resume", job_id)
    long_job.assert_output_is_correct()
    assert before.items() <= long_job.get_finished_steps(job_id).items()
    assert not any(sentmill.home.glob("run/*/*"))


@pytest.mark.parametrize("is_edited", [False, True])
def test_a_job_stopped_while_reading_resumes_if_its_input_is_unchanged(sentmill, long_job, is_edited):
    job_id = sentmill.run_json(*long_job.quick_command, "--timeout", 0, status=1)["id"]
    if is_edited:
        sentmill.write("in.csv", [("a", "b"), ("the dog", "a cat")])
        assert "Submit the job again" in sentmill("jobs", "resume", job_id, status=2).stderr
    else:
        sentmill("jobs", "resume", job_id)
        long_job.assert_output_is_correct()


def test_a_killed_child_is_replaced(sentmill, long_job):
    command = sentmill.start(*long_job.command)
    sentmill.wait_for_shards(2)
    list_child_processes(command)[0].kill()
    assert command.wait() == 0
    long_job.assert_output_is_correct()


def test_cancel_stops_a_step_and_a_damaged_result_is_recomputed(sentmill, long_job):
    command = sentmill.start(*long_job.command)
    job_id = sentmill.wait_for_shards(2)
    list_child_processes(command)[0].suspend()
    assert "still running" in sentmill("jobs", "resume", job_id, status=2).stderr
    assert "jobs cancel" in sentmill("jobs", "rm", job_id, status=2).stderr
    assert f"Job {job_id} is going to write" in sentmill(*long_job.command, status=2).stderr
    sentmill("jobs", "cancel", job_id)
    assert command.wait() == 1
    assert "has not scored all" in sentmill("jobs", "fetch", job_id, status=1).stderr

    next(sentmill.home.glob(f"store/jobs/{job_id}/results/shard-1-*")).write_bytes(b"rot")
    report = sentmill.run_json("jobs", "resume", job_id)
    assert report["rows"]["scored"] == report["rows"]["read"]
    long_job.assert_output_is_correct()


def test_a_file_that_appears_meanwhile_is_not_overwritten(sentmill, long_job):
    command = sentmill.start(*long_job.command)
    job_id = sentmill.wait_for_shards(1)
    (sentmill.directory / "out.csv").write_text("mine")
    assert command.wait() == 1
    assert (sentmill.directory / "out.csv").read_text() == "mine"
    sentmill("jobs", "fetch", job_id, "--overwrite")
    long_job.assert_output_is_correct()


def test_commands_that_race_to_create_the_ledger_all_succeed(sentmill):
    commands = [sentmill.start("jobs", "list") for _ in range(8)]
    assert [command.wait() for command in commands] == [0] * 8
