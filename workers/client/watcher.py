"""Wait for a job, and verify that its output is delivered."""

import time
from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from contextlib import ExitStack
from typing import Protocol, Self

from sqlalchemy.exc import OperationalError

from sentmill.jobs.lifecycle import delivery
from sentmill.jobs.lifecycle.cleanup import clean_up_finished_jobs
from sentmill.jobs.lifecycle.dependencies import resolve_dependencies
from sentmill.storage.errors import SentmillError
from sentmill.storage.ledger.schema import UNFINISHED, Job, JobState, Step, StepState
from sentmill.storage.liveness import find_responsive_runner_ids
from sentmill.storage.workspace import Workspace
from sentmill.workers.client.status import get_blocking_reason, needs_client, needs_resuming
from sentmill.workers.execution.heartbeat import register_worker
from sentmill.workers.execution.runner import Runner

POLL_SECONDS = 0.2
# The interval starts short and grows with the wait, so that polling delays a short job by only a small fraction.
_MIN_POLL_SECONDS, _POLL_FRACTION = 0.01, 0.02
_DATABASE_TIMEOUT_SECONDS = 300


class JobObserver(Protocol):
    def on_started(self, job: Job) -> None: ...
    def on_staging(self, rows: int) -> None: ...
    def on_progress(self, job: Job, running: Sequence[Step]) -> None: ...
    def on_note(self, message: str) -> None: ...


class JobWatcher(ExitStack):
    """A context manager. `job_id` is set from the moment the job exists."""

    def __init__(self, workspace: Workspace, observer: JobObserver, timeout: float | None) -> None:
        super().__init__()
        self.job_id: str | None = None
        self._workspace = workspace
        self._jobs = workspace.ledger.jobs
        self._observer = observer
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._runner: Runner | None = None
        self._last_event_id = 0

    def __enter__(self) -> Self:
        self._registration = self.enter_context(register_worker(self._workspace))
        return self

    def watch(self, job_id: str) -> None:
        job = self._jobs.get(job_id)
        self.job_id = job.id
        self._observer.on_started(job)
        self._verify_outcome(self._wait(job.id))

    def _wait(self, job_id: str, futures: Sequence[Future[None]] = ()) -> Job:
        last_reason, is_polled = None, False
        start_time = last_poll_time = time.monotonic()
        while True:
            try:
                if is_polled and not futures:
                    self._wait_for_end(job_id, start_time)
                is_polled = True
                job, reason = self._poll_job(job_id)
                last_poll_time = time.monotonic()
            except OperationalError:
                if time.monotonic() - last_poll_time > _DATABASE_TIMEOUT_SECONDS:
                    raise
                time.sleep(1)
                continue
            if job.state not in UNFINISHED and not self._is_being_delivered(job):
                return job
            if reason and job.client != self._registration.id and needs_resuming(self._workspace, job):
                if self._jobs.get(job_id).state in UNFINISHED:  # Its client may just have finished it.
                    raise SentmillError(reason)
            elif reason and reason != last_reason:
                self._observer.on_note(reason)
            last_reason = reason
            self._check_deadline(job)
            if futures:
                for future in wait(futures, POLL_SECONDS, FIRST_EXCEPTION).done:
                    future.result()

    def _wait_for_end(self, job_id: str, start_time: float) -> None:
        """Return when the job has ended, or after `POLL_SECONDS`. One small query leaves the cores to the worker."""
        deadline = time.monotonic() + POLL_SECONDS
        while time.monotonic() < deadline:
            time.sleep(min(POLL_SECONDS, max(_MIN_POLL_SECONDS, _POLL_FRACTION * (time.monotonic() - start_time))))
            if self._jobs.get_state(job_id) not in UNFINISHED:
                return

    def _poll_job(self, job_id: str) -> tuple[Job, str | None]:
        job = self._jobs.get(job_id)
        if job.state == JobState.WAITING:
            resolve_dependencies(self._workspace)
        self._emit_events(job_id)
        self._observer.on_progress(job, self._workspace.ledger.steps.list_for_job(job_id, StepState.RUNNING))
        if self._runner and self._runner.slots.lacks_gpu and job.state == JobState.QUEUED:
            return job, f"Job {job.id} is waiting: other commands or workers of this host hold its GPUs."
        return job, get_blocking_reason(self._workspace, job)

    def _is_being_delivered(self, job: Job) -> bool:
        """Return whether another responsive client is delivering the output of `job`."""
        if not job.destination or job.delivered or job.client == self._registration.id:
            return False
        return job.client in find_responsive_runner_ids(self._workspace)

    def _emit_events(self, job_id: str) -> None:
        for event in self._jobs.list_events(job_id, self._last_event_id):
            self._last_event_id = event.id
            if event.notable:
                self._observer.on_note(event.message)

    def _verify_outcome(self, job: Job) -> None:
        """Ensure that the output is delivered. Raise `SentmillError` if `job` failed or was cancelled."""
        steps = self._workspace.ledger.steps.list_for_job(job.id)
        is_complete = {step.state for step in steps} == {StepState.DONE}
        # Skip the checksum if this process has just delivered the output.
        if is_complete and job.destination and not (job.delivered and steps[-1].runner_id == self._registration.id):
            delivery.ensure_delivered(self._workspace, job)
        delivery.clean_up_destination(job)
        clean_up_finished_jobs(self._workspace)
        if job.state == JobState.CANCELLED:
            raise SentmillError(f"Job {job.id} was cancelled. `sentmill jobs resume {job.id}` continues it.")
        if job.state == JobState.FAILED:
            raise SentmillError(f"Job {job.id} failed: {job.error}")

    def _is_overdue(self) -> bool:
        return self._deadline is not None and time.monotonic() > self._deadline

    def _check_deadline(self, job: Job) -> None:
        if self._is_overdue():
            raise SentmillError(f"Job {job.id} passed its --timeout. {self.format_resume_hint()}")

    def format_resume_hint(self) -> str:
        job = self._jobs.get(self.job_id or "")
        if job.client == self._registration.id and needs_client(job):
            return f"It has stopped, and nothing is lost: `sentmill jobs resume {job.id}` continues it."
        return f"It continues: `sentmill jobs watch {job.id}` follows it, and `sentmill jobs cancel {job.id}` stops it."

    def _skip_past_events(self, job_id: str) -> None:
        self._last_event_id = max((event.id for event in self._jobs.list_events(job_id)), default=0)
