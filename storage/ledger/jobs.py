"""Jobs and their logs. Only this module changes a job's state.

Every change to a job or its steps locks the job's row first, so that none can deadlock.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from sqlalchemy import delete, func, select, update
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from sentmill.storage.errors import InputError, redact_passwords
from sentmill.storage.ledger.database import Database
from sentmill.storage.ledger.schema import (
    RUNNABLE,
    UNFINISHED,
    UNSUCCESSFUL,
    Event,
    Job,
    JobState,
    Now,
    Step,
    StepState,
)
from sentmill.storage.payloads import Artifact, ModelReference, Plan, Progress
from sentmill.storage.records import Json, to_json


class UnknownJobError(InputError):
    def __init__(self, job_id: str) -> None:
        super().__init__(f"There is no job {job_id!r}. `sentmill jobs list` shows the ids.")


class JobRecords:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, job: Job) -> Job:
        try:
            with self._database.begin_write() as session:
                job.state = JobState.STAGING
                session.add(job)
        except IntegrityError:
            raise InputError(f"Another job has the key {job.key!r}. Submit this one again.") from None
        return self.get(job.id)

    def find_by_key(self, key: str) -> Job | None:
        with self._database.begin_read() as session:
            return session.scalar(select(Job).where(Job.key == key))

    def list_pending_cleanup(self) -> Sequence[Job]:
        with self._database.begin_read() as session:
            return session.scalars(select(Job).where(Job.needs_cleanup)).all()

    def list_unannounced(self) -> Sequence[Job]:
        with self._database.begin_read() as session:
            return session.scalars(select(Job).where(Job.needs_announcement, Job.state.in_(UNSUCCESSFUL))).all()

    def mark_cleaned_up(self, job: Job) -> None:
        """Clear `needs_cleanup`, unless the output was delivered after `job` was read and needs more cleanup."""
        with self._database.begin_write() as session:
            unchanged = Job.id == job.id, Job.delivered == job.delivered
            session.execute(update(Job).where(*unchanged).values(needs_cleanup=False))

    def take_over(self, job: Job, client: str) -> bool:
        """Set the job's client to `client`. Return False if another client took over after `job` was read."""
        with self._database.begin_write() as session:
            current = lock_job(session, job.id)
            if current.client == job.client:
                current.client = client
            return current.client == client

    def get(self, job_id: str) -> Job:
        with self._database.begin_read() as session:
            if job := session.get(Job, job_id):
                return job
        raise UnknownJobError(job_id)

    def get_state(self, job_id: str) -> str | None:
        with self._database.begin_read() as session:
            return session.scalar(select(Job.state).where(Job.id == job_id))

    def list_newest(
        self, limit: int | None = None, states: Sequence[str] = (), kind: str | None = None
    ) -> Sequence[Job]:
        query = select(Job).order_by(Job.created_at.desc()).limit(limit)
        if kind:
            query = query.where(Job.kind == kind)
        with self._database.begin_read() as session:
            return session.scalars(query.where(Job.state.in_(states)) if states else query).all()

    def update(self, job_id: str, **values: Any) -> None:
        with self._database.begin_write() as session:
            session.execute(update(Job).where(Job.id == job_id).values(**values))

    def enqueue(
        self,
        job_id: str,
        steps: Sequence[Step],
        plan: Plan,
        rows_read: int,
        notes: Sequence[str] = (),
        is_waiting: bool = False,
    ) -> None:
        """End staging and record all `steps` atomically. A job cancelled during staging stays cancelled."""
        with self._database.begin_write() as session:
            job = lock_job(session, job_id)
            if job.state != JobState.STAGING:
                return
            for step in steps:
                step.job_id = job_id
            session.add_all(steps)
            job.state = JobState.WAITING if is_waiting else JobState.QUEUED
            job.plan_json, job.rows_read = to_json(plan), rows_read
            for note in notes:
                log_event(session, job, note, notable=True)
            advance_job(session, job)

    def record_restaged(
        self, job_id: str, files: dict[str, Artifact], inputs: Mapping[int, dict[str, Artifact]]
    ) -> None:
        """Record the checksums of a job that was staged again. `inputs` is keyed by step id."""
        with self._database.begin_write() as session:
            job = lock_job(session, job_id)
            job.plan_json = job.plan_json | to_json(Plan(files=job.plan.files | files))
            for step_id, step_input in inputs.items():
                session.execute(update(Step).where(Step.id == step_id).values(input=step_input))

    def restart(self, job_id: str, steps: Sequence[Step], plan: Plan, rows_read: int, note: str) -> None:
        """Replace the steps and the plan of a failed job, and discard its progress. `reopen` then makes it runnable."""
        with self._database.begin_write() as session:
            job = lock_job(session, job_id)
            if job.state != JobState.FAILED:
                return
            session.execute(delete(Step).where(Step.job_id == job_id))
            for step in steps:
                step.job_id = job_id
            session.add_all(steps)
            job.plan_json, job.metrics, job.stage, job.rows_read, job.rows_done = to_json(plan), {}, 0, rows_read, 0
            log_event(session, job, note, notable=True)

    def release(self, job_id: str, model: ModelReference | None, note: str) -> None:
        """Queue a waiting job, and record its resolved `model`."""
        with self._database.begin_write() as session:
            job = lock_job(session, job_id)
            if job.state == JobState.WAITING:
                job.state, job.model = JobState.QUEUED, model
                log_event(session, job, note, notable=True)

    def end(self, job_id: str, state: JobState, error: str | None = None) -> bool:
        """Set the job's `state` to cancelled or failed. Return False if it has already ended."""
        with self._database.begin_write() as session:
            job = lock_job(session, job_id)
            if job.state not in UNFINISHED:
                return False
            end_job(session, job, state, error)
            return True

    def reopen(self, job_id: str, on_cluster: bool, is_waiting: bool = False) -> Job:
        """Make the job's unfinished steps runnable again, and reset their attempt counts."""
        with self._database.begin_write() as session:
            job = lock_job(session, job_id)
            any_step_id = session.scalar(select(Step.id).where(Step.job_id == job_id).limit(1))
            pending = session.scalars(
                update(Step)
                .where(Step.job_id == job_id, Step.state == StepState.PENDING)
                .values(attempts=0, not_before=0, pool=None, published_at=None)
                .returning(Step.id)
            ).all()
            if pending or not any_step_id or job.state in RUNNABLE:
                job.state = (JobState.WAITING if is_waiting else JobState.QUEUED) if any_step_id else JobState.STAGING
                job.on_cluster, job.error, job.finished_at = on_cluster, None, None
            return job

    def record_delivery(self, job_id: str, checksum: str, metrics: Json) -> None:
        with self._database.begin_write() as session:
            job = lock_job(session, job_id)
            job.delivered, job.metrics, job.needs_cleanup = checksum, job.metrics | metrics, True
            if job.state == JobState.UNDELIVERED:
                job.state = JobState.DONE
                log_event(session, job, "Job done.")

    def requeue_deliveries(self, live_runner_ids: Collection[str]) -> None:
        """Requeue the last step of each job whose client died before delivery, so that a worker delivers."""
        ended = (Job.on_cluster, Job.state.not_in(UNFINISHED), Job.delivered.is_(None), Job.client.is_not(None))
        abandoned = (*ended, Job.client.not_in(live_runner_ids))
        with self._database.begin_read() as session:
            job_ids = session.scalars(select(Job.id).where(*abandoned)).all()
        for job_id in job_ids:
            with self._database.begin_write() as session:
                job = session.scalar(select(Job).where(Job.id == job_id, *abandoned).with_for_update())
                if job is None:
                    continue
                job.client = None
                last_step = session.scalar(
                    select(Step).where(Step.job_id == job_id).order_by(Step.stage.desc()).limit(1)
                )
                if job.destination and last_step and last_step.state == StepState.DONE:
                    last_step.state, last_step.pool, last_step.published_at = StepState.PENDING, None, None
                    job.state, job.stage, job.error, job.finished_at = JobState.RUNNING, last_step.stage, None, None

    def remove(self, job_id: str) -> None:
        with self._database.begin_write() as session:
            session.delete(lock_job(session, job_id))

    def log(self, job_id: str, message: str, notable: bool = False) -> None:
        with self._database.begin_write() as session:
            log_event(session, lock_job(session, job_id), message, notable)

    def log_once(self, job_id: str, message: str) -> None:
        """Log `message` as a notable event, unless it is the job's latest event."""
        with self._database.begin_write() as session:
            job = lock_job(session, job_id)
            latest = select(Event.message).where(Event.job_id == job_id).order_by(Event.id.desc()).limit(1)
            if session.scalar(latest) != _sanitize_text(message):
                log_event(session, job, message, notable=True)

    def list_events(self, job_id: str, after: int = 0) -> Sequence[Event]:
        with self._database.begin_read() as session:
            query = select(Event).where(Event.job_id == job_id, Event.id > after).order_by(Event.id)
            return session.scalars(query).all()


def lock_job(session: Session, job_id: str) -> Job:
    if job := session.get(Job, job_id, with_for_update=True):
        return job
    raise UnknownJobError(job_id)


def log_event(session: Session, job: Job, message: str, notable: bool = False) -> None:
    session.add(Event(job_id=job.id, message=_sanitize_text(message), notable=notable))


def get_first_unfinished_stage(session: Session, job: Job) -> int | None:
    return session.scalar(select(func.min(Step.stage)).where(Step.job_id == job.id, Step.state != StepState.DONE))


def start_job(job: Job, started_at: float | None) -> None:
    job.state, job.started_at = JobState.RUNNING, job.started_at or started_at


def advance_job(session: Session, job: Job) -> None:
    """Advance `job` to its lowest unfinished stage, or end it."""
    stage = get_first_unfinished_stage(session, job)
    if stage is None:
        end_job(session, job, JobState.UNDELIVERED if job.destination and not job.delivered else JobState.DONE)
    else:
        job.stage = stage


def end_job(session: Session, job: Job, state: JobState, error: str | None = None) -> None:
    job.state, job.error = state, error and _sanitize_text(error)
    job.finished_at = session.scalar(select(Now()))
    job.needs_announcement = job.on_cluster and state in UNSUCCESSFUL
    # Without their tokens, running attempts cannot commit, and stop at their next heartbeat.
    session.execute(
        update(Step)
        .where(Step.job_id == job.id, Step.state == StepState.RUNNING)
        .values(state=StepState.PENDING, token=None, progress=Progress())
    )
    log_event(session, job, f"Job {state}: {error}" if error else f"Job {state}.")


def _sanitize_text(message: str) -> str:
    """Redact passwords, and replace NUL and lone surrogates, which PostgreSQL cannot store."""
    return redact_passwords(message).encode(errors="replace").decode().replace("\0", "?")
