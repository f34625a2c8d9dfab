"""Run a job in the client process, without a broker."""

import json
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress

from sqlalchemy.exc import OperationalError

from sentmill.storage.errors import SentmillError, summarize_error
from sentmill.storage.ledger.schema import RUNNABLE, SUCCEEDED, UNFINISHED, StepState
from sentmill.storage.remote.locations import secrets_by_url
from sentmill.storage.workspace import Workspace
from sentmill.workers.execution.heartbeat import reap_dead_runners
from sentmill.workers.execution.runner import Runner


@contextmanager
def run_embedded(runner: Runner, job_id: str) -> Iterator[list[Future[None]]]:
    """Run the job in background threads. Leaving the block early requeues the unfinished steps."""
    workspace = runner.workspace

    def run_next_step() -> bool:
        if (state := workspace.ledger.jobs.get(job_id).state) not in UNFINISHED:
            if state in SUCCEEDED:
                runner.stopping.set()  # Wakes the idle threads.
            return False
        if (step_id := workspace.ledger.steps.get_next_ready(job_id)) is not None:
            runner.run_step(step_id)
        elif not runner.stopping.wait(0.1):
            reap_dead_runners(workspace)
        return True

    def run_steps() -> None:
        try:
            while not runner.stopping.is_set():
                # A database restart aborts the open transaction.
                try:
                    if not run_next_step():
                        return
                except OperationalError as error:
                    if not error.connection_invalidated:
                        raise
        except Exception as error:
            with suppress(Exception):  # A detached job can report the error only in its log.
                workspace.ledger.jobs.log(
                    job_id, f"The command that ran the job stopped: {summarize_error(error)}", True
                )
            raise

    if workspace.ledger.jobs.get(job_id).state in RUNNABLE:
        # Start enough children for the largest stage, so that their imports overlap the first step.
        step_counts = Counter(step.stage for step in workspace.ledger.steps.list_for_job(job_id, StepState.PENDING))
        for child in runner.slots.children[: max(step_counts.values(), default=0)]:
            child.start()
    # The extra thread starts the next step while a step that has released its child stores its result.
    thread_count = len(runner.slots.children) + 1
    with ThreadPoolExecutor(thread_count) as executor:
        try:
            yield [executor.submit(run_steps) for _ in range(thread_count)]
        finally:
            runner.stopping.set()


def detach_job(workspace: Workspace, job_id: str, client: str) -> None:
    """Transfer the job from `client` to a background process that outlives this process and its terminal."""
    process = subprocess.Popen(
        [sys.executable, "-m", "sentmill", "jobs", "resume", job_id, "--from-client", client],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd=workspace.settings.home,
        env=workspace.settings.build_environment(),
        start_new_session=True,
    )
    # Passwords go through a pipe, because `ps` shows the arguments and the environment.
    destination = workspace.ledger.jobs.get(job_id).destination
    url = destination.remote.url if destination and destination.remote else ""
    secrets = json.dumps({url: secrets_by_url.get(url, {})}).encode()
    # The thread also reaps the process: a Python caller may outlive it.
    threading.Thread(target=process.communicate, args=[secrets], daemon=True).start()
    while True:
        has_exited = process.returncode is not None
        if workspace.ledger.jobs.get(job_id).client != client:
            return
        if has_exited:
            raise SentmillError(f"Job {job_id} did not start in the background. Run `sentmill jobs resume {job_id}`.")
        time.sleep(0.05)
