"""A Celery worker for one pool.

Its threads only supervise children, so it keeps sending heartbeats, and stays online in Flower, during any step.
"""

import os
import signal
import socket
from collections.abc import Sequence
from contextlib import closing
from typing import Any

from celery import bootsteps, signals
from celery.exceptions import Ignore

from sentmill.jobs.inference.device import Device
from sentmill.storage.workspace import Workspace
from sentmill.workers.cluster.broker import TASK_NAME, Broker
from sentmill.workers.cluster.events import EVENT_TYPES, announce_ended_jobs, format_public_reason
from sentmill.workers.execution.heartbeat import register_worker, run_periodically
from sentmill.workers.execution.runner import AttemptStatus, Runner

_RECONCILE_SECONDS = 2


class _ImmediateFetch(bootsteps.StartStopStep):
    """Wakes the event loop often. Without prefetch, Celery fetches only when it wakes, up to a second late."""

    requires = ("celery.worker.components:Timer",)

    def start(self, worker: Any) -> None:
        worker.timer.call_repeatedly(0.02, lambda: None)


def run_worker(workspace: Workspace, pool: str, devices: Sequence[Device], name: str | None, log_level: str) -> int:
    broker = Broker(workspace).check()
    with (
        register_worker(workspace, pool, len(devices)) as registration,
        closing(Runner(registration, devices)) as runner,
    ):
        os.chdir(registration.directory)  # Celery imports from the working directory, where a user may keep a jobs.py.

        hostname = f"{name or f'{pool}-{os.getpid()}'}@{socket.gethostname()}"

        @broker.app.task(name=TASK_NAME, bind=True)
        def run_step(task: Any, step_id: int) -> str:
            attempt = runner.run_step(step_id)
            if attempt is None:
                status, reason = AttemptStatus.ABANDONED, "Not run: the job has ended, or the message is a duplicate."
            else:
                broker.dispatch(attempt.job_id)
                if attempt.status == AttemptStatus.DONE:
                    return attempt.message
                status = attempt.status
                reason = f"{format_public_reason(attempt.message)}. See `sentmill jobs logs {attempt.job_id}`."
            task.send_event(EVENT_TYPES[status], exception=reason, retry=False)
            raise Ignore  # Celery then sends no event of its own.

        def reconcile() -> None:
            broker.reconcile()
            announce_ended_jobs(workspace, broker.app, hostname)

        signals.worker_shutting_down.connect(lambda **_: runner.stopping.set(), weak=False)
        # Celery would restart itself on SIGHUP, from a deleted directory. Under nohup it is ignored.
        is_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN

        def install_sighup_handler(**_: Any) -> None:
            signal.signal(signal.SIGHUP, signal.SIG_IGN if is_nohup else signal.getsignal(signal.SIGTERM))

        signals.worker_ready.connect(install_sighup_handler, weak=False)
        broker.app.steps["worker"].add(_ImmediateFetch)
        runner.slots.children[0].start()
        worker = broker.app.Worker(
            hostname=hostname,
            queues=[pool],
            pool="threads",
            concurrency=len(devices),
            without_mingle=True,
            without_gossip=True,
            loglevel=log_level,
            quiet=True,
        )
        with run_periodically(reconcile, _RECONCILE_SECONDS):
            try:
                worker.start()
            finally:
                runner.stopping.set()
        return worker.exitcode or 0
