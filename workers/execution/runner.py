"""Run a step, for a Celery worker or an embedded client."""

import errno
import os
import threading
import traceback
from collections.abc import Sequence
from contextlib import suppress
from enum import Enum, auto
from typing import NamedTuple

from sentmill.jobs.core.progress import ChildCrashError
from sentmill.jobs.core.workflow import RedoStepsError
from sentmill.jobs.inference.device import Device
from sentmill.jobs.lifecycle import cleanup
from sentmill.jobs.lifecycle.delivery import clean_up_destination
from sentmill.jobs.lifecycle.dependencies import resolve_dependencies
from sentmill.jobs.registry import get_workflow
from sentmill.storage.errors import SentmillError, summarize_error
from sentmill.storage.ledger.jobs import UnknownJobError
from sentmill.storage.ledger.schema import RUNNABLE, Job, JobState, Step
from sentmill.storage.ledger.steps import MAX_ATTEMPTS, LostStepError
from sentmill.workers.execution.attempt import Attempt, StoppingError
from sentmill.workers.execution.heartbeat import WorkerRegistration
from sentmill.workers.execution.slots import Slots
from sentmill.workers.execution.supervisor import ChildProcess


class AttemptStatus(Enum):
    DONE = auto()
    # The attempt failed the job.
    FAILED = auto()
    RETRY = auto()
    ABANDONED = auto()


class AttemptResult(NamedTuple):
    job_id: str
    status: AttemptStatus
    message: str


class Runner:
    """Runs one concurrent step per device, each in its own child process."""

    def __init__(self, registration: WorkerRegistration, devices: Sequence[Device]) -> None:
        self.registration = registration
        self.workspace = registration.workspace
        self.stopping = threading.Event()
        self.slots = Slots(devices, registration.directory)

    def run_step(self, step_id: int) -> AttemptResult | None:
        """Return the attempt's result, or None if the step could not be claimed."""
        try:
            acquired_slots = self.slots.acquire(1, self._check_running)
        except StoppingError:
            return None
        try:
            record = self.registration.record
            worker_label = f"{record.host} (pid {record.pid}, {acquired_slots[0].device.name})"
            claimed = self.workspace.ledger.steps.claim(step_id, record.id, record.pool, worker_label)
            if claimed is None:
                return None
            job, step = claimed
            result = AttemptStatus.ABANDONED, "The job was cancelled or failed, or another worker took the step."
            with suppress(LostStepError, UnknownJobError):
                result = self._run_attempt(job, step, acquired_slots)
            self._clean_up(job)
            return AttemptResult(job.id, *result)
        finally:
            self.slots.release(acquired_slots)

    def close(self) -> None:
        self.slots.close()

    def _check_running(self) -> None:
        if self.stopping.is_set():
            raise StoppingError

    def _run_attempt(self, job: Job, step: Step, acquired_slots: list[ChildProcess]) -> tuple[AttemptStatus, str]:
        ledger = self.workspace.ledger
        try:
            workflow = get_workflow(job.kind)
            with Attempt(self.registration, self.slots, acquired_slots, self.stopping, job, step).run(
                workflow
            ) as context:
                outcome = workflow.run_step(context)
        except (LostStepError, UnknownJobError):
            raise
        except StoppingError:
            ledger.steps.requeue_step(step, "its runner is stopping")
            return AttemptStatus.RETRY, "The worker is stopping."
        except RedoStepsError as error:
            ledger.steps.requeue_step(step, "earlier results must be recomputed", error.step_ids)
            return AttemptStatus.RETRY, "Earlier results must be recomputed."
        except SentmillError as error:
            ledger.steps.fail(step, str(error))
            return AttemptStatus.FAILED, summarize_error(error)
        except Exception as error:
            details = error.details if isinstance(error, ChildCrashError) else traceback.format_exc()
            # Match the message, because a child's error arrives as text, and libraries wrap the OSError.
            is_disk_full = os.strerror(errno.ENOSPC) in str(error)
            ledger.jobs.log(job.id, f"{step.label}: {details.strip() or summarize_error(error)}")
            ledger.steps.retry(step, "the disk is full" if is_disk_full else summarize_error(error))
            # The message of a child's error starts with the name of its type.
            cause = summarize_error(error) if isinstance(error, ChildCrashError) else type(error).__name__
            status = AttemptStatus.FAILED if step.attempts >= MAX_ATTEMPTS else AttemptStatus.RETRY
            return status, "The disk is full." if is_disk_full else cause
        failure = ledger.steps.finish(step, outcome)
        return (AttemptStatus.FAILED, failure) if failure else (AttemptStatus.DONE, outcome.summary)

    def _clean_up(self, job: Job) -> None:
        """Clean up after `job` if it has ended: a late attempt may have written files after an earlier cleanup."""
        ledger = self.workspace.ledger
        try:
            job = ledger.jobs.get(job.id)
        except UnknownJobError:
            cleanup.remove_stored_files(self.workspace, job.id)
            return
        if job.state in RUNNABLE:
            return
        resolve_dependencies(self.workspace)
        if ledger.steps.are_all_done(job.id):
            cleanup.clean_up_job(self.workspace, job)
        elif job.state == JobState.FAILED:
            clean_up_destination(job)
