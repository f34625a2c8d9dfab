"""Runner registration: a lease in the ledger for other hosts, and a file lock for the local host."""

import fcntl
import logging
import os
import secrets
import shutil
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from tempfile import TemporaryDirectory

from sentmill.storage.errors import summarize_error
from sentmill.storage.ledger.schema import RunnerRecord, Step
from sentmill.storage.liveness import probe_local_runners
from sentmill.storage.permissions import create_directory
from sentmill.storage.workspace import Workspace

logger = logging.getLogger("sentmill")


@contextmanager
def run_periodically(action: Callable[[], object], seconds: float) -> Iterator[None]:
    """Call `action` every `seconds` in a thread while the block runs. Its exceptions are only logged."""
    stopped = threading.Event()

    def repeat() -> None:
        while not stopped.wait(seconds):
            try:
                action()
            except Exception as error:
                logger.warning("Will try again: %s", summarize_error(error))

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()


class WorkerRegistration:
    def __init__(self, workspace: Workspace, pool: str | None, slots: int) -> None:
        self.workspace = workspace
        self.id = secrets.token_hex(6)
        self.pool = pool
        # Private to this process, and removed with it.
        self.directory = workspace.run_directory / self.id
        self.record = RunnerRecord(id=self.id, host=socket.gethostname(), pid=os.getpid(), pool=pool, slots=slots)

    def create_scratch_directory(self, step: Step) -> TemporaryDirectory[str]:
        """Return the scratch directory of an attempt at `step`. Its existence shows that the attempt is running."""
        return TemporaryDirectory(prefix=f"attempt-{step.token}-", dir=self.directory)


@contextmanager
def register_worker(workspace: Workspace, pool: str | None = None, slots: int = 0) -> Iterator[WorkerRegistration]:
    registration = WorkerRegistration(workspace, pool, slots)
    runners = workspace.ledger.runners
    create_directory(workspace.run_directory)
    # Lock before the rename, so that no other process finds the directory unlocked and reaps it.
    temporary_directory = registration.directory.with_name(f".{registration.id}")
    temporary_directory.mkdir(mode=0o700)
    with (temporary_directory / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        temporary_directory.rename(registration.directory)
        try:
            reap_dead_runners(workspace)
            runners.renew(registration.record)
            with run_periodically(lambda: runners.renew(registration.record), workspace.settings.lease_seconds / 6):
                yield registration
        finally:
            with suppress(Exception):  # If the database is unreachable, the lease expires instead.
                runners.remove([registration.id])
            shutil.rmtree(registration.directory, ignore_errors=True)


def reap_dead_runners(workspace: Workspace) -> None:
    """Recover the steps of dead runners: immediately for local runners, and on lease expiry for others."""
    dead_ids = probe_local_runners(workspace).dead_ids
    workspace.ledger.steps.recover(dead_ids, _list_active_tokens(workspace))
    if dead_ids:
        workspace.ledger.runners.remove(dead_ids)
    for runner_id in dead_ids:
        shutil.rmtree(workspace.run_directory / runner_id, ignore_errors=True)


def _list_active_tokens(workspace: Workspace) -> list[str]:
    """Return the tokens of this host's attempts that have a scratch directory."""
    with suppress(OSError):  # A runner may remove its directory during the scan.
        return [path.name.split("-")[1] for path in workspace.run_directory.glob("*/attempt-*")]
    return []


def list_live_workers(workspace: Workspace) -> list[RunnerRecord]:
    dead_ids = probe_local_runners(workspace).dead_ids
    return [runner for runner in workspace.ledger.runners.list_alive() if runner.pool and runner.id not in dead_ids]
