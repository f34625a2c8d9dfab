"""Real Celery workers on a real Redis."""

import os
import re
import signal
import socket
import sqlite3
import subprocess
import time
from contextlib import closing, suppress
from urllib.error import HTTPError
from urllib.request import urlopen

from psutil import NoSuchProcess
from redis import Redis

from sentmill.storage.ledger.schema import StepState
from sentmill.workers.cluster.broker import TASK_NAME, Broker
from tests.faults.controls import Controls
from tests.support.commands import has_exited, list_child_processes
from tests.support.long_job import SHARDS
from tests.support.services import find_free_port, find_program, is_listening, wait_until


def render_page(url, profile):
    """Return the page's DOM after its scripts have run."""
    flags = "--headless --disable-gpu --no-first-run --disable-background-networking --disable-component-update"
    flags += " --disable-quic --disable-sync --virtual-time-budget=4000 --dump-dom"
    flags += " --no-sandbox" if os.geteuid() == 0 else ""
    command = [find_program("chromium"), *flags.split(), f"--user-data-dir={profile}", url]
    return subprocess.run(command, capture_output=True, text=True, timeout=90, check=True).stdout


def fetch_page_source(url):
    """Return the page, or None: Flower has no page for a worker until that has replied to its inspect commands."""
    with suppress(HTTPError), urlopen(url) as response:
        return response.read().decode()


def test_two_workers_share_a_job_on_postgresql_and_recover_from_a_kill(
    sentmill, long_job, redis, new_postgres_database
):
    sentmill.environment |= {"SENTMILL_DATABASE_URL": new_postgres_database(), "SENTMILL_LEASE_SECONDS": "5"}
    surviving_worker = sentmill.start_worker()
    # With a separate home, as on another host, its exit is detected only when its lease expires.
    other_home = {"SENTMILL_HOME": str(sentmill.home / "other"), "SENTMILL_STORAGE_URL": str(sentmill.home / "store")}
    default_environment, sentmill.environment = sentmill.environment, sentmill.environment | other_home
    killed_worker = sentmill.start_worker()
    sentmill.environment = default_environment
    [child] = list_child_processes(killed_worker)
    child.suspend()
    command = sentmill.start(*long_job.command)
    ledger = sentmill.open_workspace().ledger
    job_id = wait_until(ledger.jobs.list_newest)[0].id
    wait_until(
        lambda: any(
            f"pid {killed_worker.pid}" in s.worker_label for s in ledger.steps.list_for_job(job_id, StepState.RUNNING)
        )
    )
    before = long_job.get_finished_steps(job_id)
    killed_worker.kill()
    with suppress(NoSuchProcess):
        child.resume()
    assert command.wait() == 0
    long_job.assert_output_is_correct()
    assert before.items() <= long_job.get_finished_steps(job_id).items()
    assert sum(step.attempts for step in ledger.steps.list_for_job(job_id)) == SHARDS + 2 + 1
    assert has_exited(child)
    assert "hunter2" not in surviving_worker.log.read_text() + sentmill("jobs", "logs", job_id).stdout


def test_a_detached_job_reports_that_it_waits_and_survives_an_emptied_broker(sentmill, long_job, redis):
    submitted = sentmill(*long_job.command, "--detach")
    job_id = submitted.stdout.strip()
    assert "pool has no worker" in submitted.stderr
    assert "pool has no worker" in sentmill("jobs", "watch", job_id, "--timeout", 1, status=1).stderr
    (controls := Controls(sentmill)).set_delay(0.5)
    workers, workspace = [sentmill.start_worker() for _ in range(2)], sentmill.open_workspace()
    wait_until(
        lambda: len({step.worker_label for step in workspace.ledger.steps.list_for_job(job_id, StepState.DONE)}) == 2
    )
    redis.stop()
    redis.start()
    controls.set_delay(0)
    for step in workspace.ledger.steps.list_for_job(job_id)[: SHARDS // 2] * 2:
        Broker(workspace).app.send_task(TASK_NAME, [step.id], queue="cpu")
    wait_until(lambda: workspace.ledger.jobs.get(job_id).delivered)
    long_job.assert_output_is_correct()
    assert {step.attempts for step in workspace.ledger.steps.list_for_job(job_id)} == {1}
    assert len(sentmill.run_json("jobs", "show", job_id)["ran_on"]["workers"]) == len(workers)


def test_a_worker_that_cannot_see_the_directory_leaves_the_output_to_fetch(sentmill, long_job, redis):
    job_id = sentmill(*long_job.quick_command, "--detach").stdout.strip()
    next(sentmill.directory.glob(".sentmill-*")).unlink()
    Broker(sentmill.open_workspace()).app.send_task(TASK_NAME, [1], queue="cpu", serializer="pickle")
    worker = sentmill.start_worker()
    wait_until(lambda: sentmill.open_workspace().ledger.jobs.get(job_id).state == "undelivered")
    assert "Refusing to deserialize" in worker.log.read_text()
    assert not (sentmill.directory / "out.csv").exists()
    assert f"jobs fetch {job_id}" in sentmill.run_json("jobs", "show", job_id)["advice"]
    sentmill("jobs", "fetch", job_id)
    long_job.assert_output_is_correct()


def test_a_worker_writes_the_output_of_a_waiting_command_that_died(sentmill, long_job, redis):
    sentmill.environment["SENTMILL_LEASE_SECONDS"] = "600"
    command = sentmill.start(*long_job.quick_command)
    jobs = sentmill.open_workspace().ledger.jobs
    job_id = wait_until(lambda: jobs.list_newest(states=["queued"]))[0].id
    wait_until(lambda: "no worker" in command.log.read_text())
    with closing(sqlite3.connect(sentmill.home / "ledger.db", timeout=30)) as ledger:
        ledger.execute("BEGIN EXCLUSIVE")  # So that the command is not frozen while it holds a lock.
        command.send_signal(signal.SIGSTOP)
    sentmill.start_worker()
    wait_until(lambda: jobs.get(job_id).state == "undelivered")
    assert "undelivered" in sentmill("jobs", "list").stdout
    command.kill()
    wait_until(lambda: jobs.get(job_id).delivered)
    long_job.assert_output_is_correct()


def test_a_long_step_keeps_its_lease_and_its_worker_online_in_flower(sentmill, long_job, redis, tmp_path):
    sentmill.environment["SENTMILL_LEASE_SECONDS"] = "4"
    Controls(sentmill)  # Makes the broker's visibility timeout one second.
    port = find_free_port()
    sentmill.start("flower", "--port", port)
    wait_until(lambda: is_listening(port))
    worker = sentmill.start_worker("--name", "steady")
    [child] = list_child_processes(worker)
    child.suspend()
    job_id = sentmill(*long_job.command, "--detach").stdout.strip()
    steps = sentmill.open_workspace().ledger.steps
    wait_until(lambda: steps.list_for_job(job_id, StepState.RUNNING))
    time.sleep(12)  # Celery redelivers unacknowledged messages every ten seconds.
    workers, tasks = (
        render_page(f"http://127.0.0.1:{port}/{name}", tmp_path / "browser") for name in ("workers", "tasks")
    )
    assert re.search(r"steady@.{0,400}Online", workers, re.DOTALL)
    assert "score relatedness: prepare" in tasks
    assert f"job {job_id}, prepare" in tasks
    assert "hunter2" not in render_page(f"http://127.0.0.1:{port}/broker", tmp_path / "browser")
    configuration = wait_until(
        lambda: fetch_page_source(f"http://127.0.0.1:{port}/worker/steady@{socket.gethostname()}")
    )
    assert "broker_read_url" in configuration
    assert "hunter2" not in configuration + workers + tasks
    assert not Redis.from_url(redis.url).keys("cpu*") + Redis.from_url(redis.url).keys("unacked")
    assert [(step.state, step.attempts) for step in steps.list_for_job(job_id)[:1]] == [("running", 1)]

    worker.send_signal(signal.SIGTERM)
    assert worker.wait() == 0
    assert [(step.state, step.attempts) for step in steps.list_for_job(job_id)[:1]] == [("pending", 0)]
    assert has_exited(child)


def test_a_small_job_and_a_new_worker_do_not_wait_for_a_big_job(sentmill, long_job, redis, tiny_models):
    controls = Controls(sentmill)
    controls.set_delay(1)
    ledger = sentmill.open_workspace().ledger
    sentmill.start_worker()
    big_job_id = sentmill(*long_job.command, "--detach").stdout.strip()
    sentmill.wait_for_shards(1)
    (sentmill.home / "small.csv").write_text("text\nthe dog runs\n")
    small_job = sentmill.run_json(
        "embed", sentmill.home / "small.csv", "--model", tiny_models.encoder(), "-o", sentmill.home / "small.npy"
    )
    steps = ledger.steps.list_for_job(small_job["id"])
    for step in steps:
        earlier_steps = [
            s
            for s in ledger.steps.list_for_job(big_job_id)
            if step.published_at < (s.started_at or 0) < step.started_at
        ]
        assert len(earlier_steps) <= 1

    late_worker = sentmill.start_worker()
    wait_until(
        lambda: any(
            f"pid {late_worker.pid}," in step.worker_label
            for step in ledger.steps.list_for_job(big_job_id, StepState.DONE)
        )
    )
    controls.set_delay(0)
    sentmill("jobs", "watch", big_job_id)
    long_job.assert_output_is_correct()
    assert {step.attempts for step in ledger.steps.list_for_job(big_job_id)} == {1}


def test_up_starts_everything_and_stops_it_again(sentmill, long_job):
    find_program("redis-server")
    sentmill.use_fresh_interpreters()
    flower_port = find_free_port()
    up = sentmill.start("up", "--redis-port", find_free_port(), "--flower-port", flower_port)
    match = wait_until(lambda: re.search(r"export SENTMILL_BROKER_URL=(\S+)\n", up.log.read_text()))
    sentmill.environment["SENTMILL_BROKER_URL"] = match[1]
    sentmill("doctor")
    assert sentmill.run_json(*long_job.quick_command)["ran_on"]["mode"] == "cluster"
    long_job.assert_output_is_correct()
    services = list_child_processes(up)
    listening = [c.laddr for service in services for c in service.net_connections() if c.status == "LISTEN"]
    assert [address.ip for address in listening] == ["127.0.0.1"] * 2
    up.terminate()
    assert up.wait() == 0
    assert all(map(has_exited, services))
