"""Submit or resume a job, then run it or wait for it."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, closing, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from sentmill.jobs.inference.device import Device
from sentmill.jobs.lifecycle import transitions
from sentmill.jobs.lifecycle.dependencies import resolve_dependencies
from sentmill.jobs.lifecycle.resubmission import require_same_submission
from sentmill.jobs.models.references import StillStagingError
from sentmill.storage.errors import InputError, SentmillError
from sentmill.storage.ledger.jobs import UnknownJobError
from sentmill.storage.ledger.schema import UNFINISHED, Job, JobState, Priority
from sentmill.storage.liveness import find_live_runner_ids
from sentmill.storage.remote.locations import Location
from sentmill.workers.client import embedded
from sentmill.workers.client.status import get_blocking_reason, is_interrupted, needs_client, needs_resuming
from sentmill.workers.client.watcher import POLL_SECONDS, JobWatcher
from sentmill.workers.execution.hardware import allocate_local_devices
from sentmill.workers.execution.runner import Runner

if TYPE_CHECKING:
    from sentmill.jobs.core.spec import JobSpec
    from sentmill.storage.remote.connector import Snapshot
    from sentmill.workers.cluster.broker import Broker

Result = TypeVar("Result")


@dataclass(frozen=True)
class Submission:
    kind: str
    spec: "JobSpec"
    inputs: Sequence[Path]
    output: Path | Location | None
    overwrite: bool
    pools: list[str]
    key: str | None
    # The local copy of each remote input, by URL.
    snapshots: "Mapping[str, Snapshot] | None" = None
    priority: str = Priority.NORMAL
    after_job_ids: Sequence[str] = ()


class JobClient(JobWatcher):
    def submit(self, submission: Submission, detach: bool) -> None:
        self._prepare_execution(submission.pools, detach)
        try:
            create_job = partial(
                transitions.create_job, self._workspace, **vars(submission), client=self._registration.id
            )
            job = self._retry_while_staging(create_job)
        except InputError:
            # Any `InputError` may be caused by a job that a concurrent command has just created with this key.
            if submission.key and (job_with_key := self._jobs.find_by_key(submission.key)):
                return self._join(job_with_key, submission, detach)
            raise
        self.job_id = job.id
        try:
            job = self._stage(job)
        except InputError:
            transitions.remove_job(self._workspace, job)
            self.job_id = None
            raise
        return self._run(job, detach)

    def resume(self, job_id: str, pools: list[str] | None, detach: bool, from_client: str | None = None) -> None:
        job = self._jobs.get(job_id)
        if from_client and job.on_cluster and self._on_cluster and self._jobs.take_over(job, self._registration.id):
            return self.watch(job.id)
        if self._workspace.ledger.steps.are_all_done(job.id):
            return self.watch(job.id)
        pools = pools or job.pools
        self._prepare_execution(pools, detach)
        has_live_client = needs_client(job) and job.client in find_live_runner_ids(self._workspace) - {from_client}
        if has_live_client or not self._jobs.take_over(job, self._registration.id):
            raise InputError(f"Job {job.id} is still running. Follow it with `sentmill jobs watch {job.id}`.")
        return self._continue_job(job, pools, detach)

    def _join(self, job: Job, submission: Submission, detach: bool) -> None:
        """Watch the job that has the submission's key, and resume it if it was interrupted or failed."""
        submitted = submission.kind, submission.spec, submission.inputs, submission.output
        self._retry_while_staging(lambda: require_same_submission(self._workspace, job, *submitted))
        self._observer.on_note(f"Job {job.id} already has the key {job.key!r}, so no other is started.")
        job = self._jobs.get(job.id)
        has_failed = job.state == JobState.FAILED and not self._workspace.ledger.steps.are_all_done(job.id)
        is_stopped = has_failed or is_interrupted(job, find_live_runner_ids(self._workspace))
        if is_stopped and self._jobs.take_over(job, self._registration.id):
            return self._continue_job(job, submission.pools, detach)
        if self._runner:
            self._runner.slots.children[0].stop()
        self.job_id = job.id
        return None if detach and job.state in UNFINISHED else self.watch(job.id)

    def _continue_job(self, job: Job, pools: list[str], detach: bool) -> None:
        self._skip_past_events(job.id)
        job = transitions.reopen_job(
            self._workspace, job, pools, self._registration.directory, self._observer.on_staging
        )
        self.job_id = job.id
        return self._run(self._stage(job) if job.state == JobState.STAGING else job, detach)

    @property
    def _on_cluster(self) -> bool:
        return self._workspace.settings.broker_url is not None

    @cached_property
    def _broker(self) -> "Broker":
        from sentmill.workers.cluster.broker import Broker  # Deferred: an embedded job needs no Celery.

        return Broker(self._workspace)

    def _prepare_execution(self, pools: list[str], detach: bool) -> None:
        if self._on_cluster:
            self._broker.check()
            return
        devices = allocate_local_devices(pools)
        if not detach:
            self._runner = self.enter_context(self._open_runner(devices))
            self._runner.slots.children[0].start()  # It loads its libraries while the input is read.

    def _open_runner(self, devices: Sequence[Device]) -> AbstractContextManager[Runner]:
        return closing(Runner(self._registration, devices))

    def _retry_while_staging(self, action: Callable[[], Result]) -> Result:
        """Return `action()`, and retry it after waiting for any upstream job that is still staging."""
        while True:
            try:
                return action()
            except StillStagingError as reason:
                self._observer.on_note(str(reason))
                self._wait_for_staging(reason.upstream_job_id)

    def _wait_for_staging(self, upstream_job_id: str) -> None:
        with suppress(UnknownJobError):
            while (upstream_job := self._jobs.get(upstream_job_id)).state == JobState.STAGING:
                if needs_resuming(self._workspace, upstream_job):
                    raise InputError(
                        f"{get_blocking_reason(self._workspace, upstream_job)} Do so, or cancel it, "
                        f"and submit this again."
                    )
                if self._is_overdue():
                    raise SentmillError(
                        f"The --timeout passed while job {upstream_job_id} was reading. No job was created."
                    )
                time.sleep(POLL_SECONDS)
            if upstream_job.state not in (JobState.FAILED, JobState.CANCELLED):
                return
        raise InputError(f"Job {upstream_job_id} ended without making its model. No job was created.")

    def _stage(self, job: Job) -> Job:
        def report_progress(rows: int) -> None:
            self._observer.on_staging(rows)
            self._check_deadline(job)
            if self._jobs.get(job.id).state == JobState.CANCELLED:
                raise SentmillError(f"Job {job.id} was cancelled.")

        return transitions.stage_job(self._workspace, job, self._registration.directory, report_progress)

    def _run(self, job: Job, detach: bool) -> None:
        if job.state == JobState.WAITING:
            resolve_dependencies(self._workspace)
            job = self._jobs.get(job.id)
        self._observer.on_started(job)
        self._emit_events(job.id)
        if self._on_cluster:
            self._broker.dispatch(job.id)
        # A remote output needs the submitter's credentials, which only a background process of this user has.
        if detach and self._on_cluster and not (job.destination and job.destination.remote):
            self._jobs.update(job.id, client=None)
            if reason := get_blocking_reason(self._workspace, job):
                self._observer.on_note(reason)
        elif detach:
            if reason := get_blocking_reason(self._workspace, job):
                self._observer.on_note(reason)
            embedded.detach_job(self._workspace, job.id, self._registration.id)
        elif self._runner:
            if job.state == JobState.WAITING:
                self._runner.slots.children[0].stop()  # Free its memory: the wait may last hours.
            with embedded.run_embedded(self._runner, job.id) as threads:
                job = self._wait(job.id, threads)
            self._verify_outcome(job)
        else:
            self._verify_outcome(self._wait(job.id))
