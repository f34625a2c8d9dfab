"""Steps: claimed once, held by a lease, and committed only by the attempt that holds the token."""

import secrets
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from sqlalchemy import ColumnElement, or_, select, update
from sqlalchemy.orm import Session

from sentmill.storage.errors import InputError
from sentmill.storage.ledger.aliases import promote_job_model
from sentmill.storage.ledger.database import Database
from sentmill.storage.ledger.jobs import (
    advance_job,
    end_job,
    get_first_unfinished_stage,
    lock_job,
    log_event,
    start_job,
)
from sentmill.storage.ledger.models import add_version, find_default_version
from sentmill.storage.ledger.schema import RUNNABLE, Job, JobState, Now, Step, StepState
from sentmill.storage.payloads import ModelFiles, Plan, Progress, StepOutput
from sentmill.storage.records import Json, to_json

MAX_ATTEMPTS = 5
# The delay after each failed attempt, so that a short outage does not exhaust `MAX_ATTEMPTS`.
_BACKOFF_SECONDS = (0, 5, 30, 120, 0)


class LostStepError(Exception):
    """The attempt no longer holds its step: the lease expired, or the job ended."""


@dataclass(frozen=True)
class NewModel:
    name: str
    files: ModelFiles
    card: Json


@dataclass
class StepOutcome:
    """What a finished step adds to the ledger, all in one transaction."""

    summary: str
    # Its `counts` are summed over the job's steps, into the job's metrics.
    output: StepOutput = field(default_factory=StepOutput)
    # The job's plan, if the step changed it.
    plan: Plan | None = None
    metrics: Json = field(default_factory=dict)
    # The checksum of the output, if the step delivered it.
    delivered: str | None = None
    model: NewModel | None = None
    # The alias to point at the job's model, unless `failure` is set.
    promote: str | None = None
    notable: bool = False
    # The job's error, if the job must fail although the step completed.
    failure: str | None = None


class StepRecords:
    def __init__(self, database: Database, lease_seconds: float) -> None:
        self._database = database
        self._lease_seconds = lease_seconds

    def list_for_job(self, job_id: str, state: StepState | None = None) -> Sequence[Step]:
        query = select(Step).where(Step.job_id == job_id).order_by(Step.stage, Step.position)
        with self._database.begin_read() as session:
            return session.scalars(query.where(Step.state == state) if state else query).all()

    def are_all_done(self, job_id: str) -> bool:
        with self._database.begin_read() as session:
            states = session.scalars(select(Step.state).where(Step.job_id == job_id).distinct()).all()
        return list(states) == [StepState.DONE]

    def get_next_ready(self, job_id: str) -> int | None:
        query = select(Step.id).join(Job).where(Job.id == job_id, *is_ready()).order_by(*LARGEST_FIRST).limit(1)
        with self._database.begin_read() as session:
            return session.scalar(query)

    def claim(self, step_id: int, runner_id: str, pool: str | None, worker_label: str) -> tuple[Job, Step] | None:
        """Start an attempt. Return None if the step is not claimable, so a duplicate message is a no-op."""
        with self._database.begin_write() as session:
            job_id = select(Step.job_id).where(Step.id == step_id).scalar_subquery()
            job = session.scalar(select(Job).where(Job.id == job_id).with_for_update())
            if job is None or job.state not in RUNNABLE or job.on_cluster != (pool is not None):
                return None
            step = session.scalar(
                update(Step)
                .where(
                    Step.id == step_id, Step.state == StepState.PENDING, Step.stage == job.stage, _is_backoff_elapsed()
                )
                .values(
                    state=StepState.RUNNING,
                    token=secrets.token_hex(8),
                    attempts=Step.attempts + 1,
                    runner_id=runner_id,
                    worker_label=worker_label,
                    pool=pool,
                    slots=1,
                    started_at=Now(),
                    lease_until=Now() + self._lease_seconds,
                )
                .returning(Step)
            )
            if step is None:
                return None
            start_job(job, step.started_at)
            log_event(session, job, f"{step.label}: attempt {step.attempts} started on {worker_label}.")
            return job, step

    def renew(self, attempt: Step, progress: Progress, slots: int = 1) -> bool:
        with self._database.begin_write() as session:
            renewal = update(Step).where(*_is_current_attempt(attempt)).returning(Step.id)
            renewal = renewal.values(lease_until=Now() + self._lease_seconds, progress=progress, slots=slots)
            return bool(session.scalar(renewal))

    def record(self, attempt: Step, note: str | None, output: StepOutput | None, metrics: Json | None) -> None:
        """Record intermediate results. A later attempt can resume from `output`."""
        with self._lock_attempt(attempt) as (session, job, step):
            job.metrics = _merge_dicts(job.metrics, metrics or {})
            if note:
                log_event(session, job, note, notable=True)
            if output:
                # The step made progress, so reset its attempt count.
                step.output, step.attempts = output, 1

    def finish(self, attempt: Step, outcome: StepOutcome) -> str | None:
        """Commit `outcome`. Return the job's error if it failed."""
        with self._lock_attempt(attempt) as (session, job, step):
            step.state, step.token, step.progress = StepState.DONE, None, Progress()
            step.output = outcome.output
            step.finished_at = session.scalar(select(Now()))
            job.plan_json = _merge_dicts(job.plan_json, to_json(outcome.plan or {}))
            job.metrics = _merge_dicts(job.metrics, outcome.metrics)
            job.delivered = outcome.delivered or job.delivered
            if outcome.model:
                _register_model(session, job, outcome.model)
            _add_counts(job, step, +1)
            log_event(session, job, f"{step.label}: {outcome.summary}", outcome.notable)
            failure = outcome.failure
            if outcome.promote and not failure:
                try:
                    log_event(session, job, promote_job_model(session, job, outcome.promote), notable=True)
                except InputError as error:
                    failure = str(error)
            if failure:
                end_job(session, job, JobState.FAILED, failure)
            else:
                advance_job(session, job)
            job.needs_cleanup = get_first_unfinished_stage(session, job) is None
            return job.error

    def retry(self, attempt: Step, reason: str) -> None:
        """Schedule another attempt, or fail the job after `MAX_ATTEMPTS`."""
        with self._lock_attempt(attempt) as (session, job, step):
            step.not_before = session.scalars(select(Now())).one() + _BACKOFF_SECONDS[step.attempts - 1]
            _retry_step(session, job, step, reason)

    def fail(self, attempt: Step, error: str) -> None:
        with self._lock_attempt(attempt) as (session, job, _):
            end_job(session, job, JobState.FAILED, error)

    def requeue_step(self, attempt: Step, reason: str, redo: Collection[int] = ()) -> None:
        """Requeue the step without counting the attempt, along with the finished steps in `redo`."""
        with self._lock_attempt(attempt) as (session, job, step):
            for earlier_step in session.scalars(select(Step).where(Step.id.in_(redo))).all():
                _add_counts(job, earlier_step, -1)
                _retry_step(session, job, earlier_step, "its result was damaged")
            step.attempts -= 1
            _release_step(step)
            log_event(session, job, f"{step.label}: requeued, because {reason}.")
            advance_job(session, job)

    def recover(self, dead_runners: Collection[str] = (), active_tokens: Collection[str] = ()) -> None:
        """Retry the steps whose lease expired, or whose runner is in `dead_runners`.

        An embedded attempt in `active_tokens` keeps its expired lease, because no other runner could take its step.
        """
        is_expired = (Step.lease_until < Now()) & or_(Step.pool.is_not(None), Step.token.not_in(active_tokens))
        orphaned = (Step.state == StepState.RUNNING, or_(is_expired, Step.runner_id.in_(dead_runners)))
        with self._database.begin_read() as session:
            orphaned_ids = session.execute(select(Step.job_id, Step.id).where(*orphaned)).all()
        for job_id, step_id in orphaned_ids:
            with self._database.begin_write() as session:
                job = session.get(Job, job_id, with_for_update=True)
                step = session.scalar(select(Step).where(Step.id == step_id, *orphaned).with_for_update())
                if job and step:
                    _retry_step(session, job, step, "the process that ran it was lost")

    @contextmanager
    def _lock_attempt(self, attempt: Step) -> Iterator[tuple[Session, Job, Step]]:
        with self._database.begin_write() as session:
            job = lock_job(session, attempt.job_id)
            step = session.scalar(select(Step).where(*_is_current_attempt(attempt)))
            if step is None:
                raise LostStepError
            yield session, job, step


# The small shards come last, so that the workers finish together.
LARGEST_FIRST = Step.rows.desc(), Step.position


def is_ready() -> tuple[ColumnElement[bool], ...]:
    return Job.state.in_(RUNNABLE), Step.stage == Job.stage, Step.state == StepState.PENDING, _is_backoff_elapsed()


def _register_model(session: Session, job: Job, new_model: NewModel) -> None:
    model = add_version(session, new_model.name, new_model.files, new_model.card | {"submitted_at": job.created_at})
    job.plan_json = job.plan_json | to_json(Plan(registered_model=model.label))
    if (default := find_default_version(session, model.name)) and default is not model:
        message = f"{model.name} still means {default.label}, which was submitted later. This model is {model.label}."
        log_event(session, job, message, notable=True)


def _is_backoff_elapsed() -> ColumnElement[bool]:
    return Step.not_before <= Now()


def _is_current_attempt(attempt: Step) -> tuple[ColumnElement[bool], ...]:
    return Step.id == attempt.id, Step.state == StepState.RUNNING, Step.token == attempt.token


def _release_step(step: Step) -> None:
    step.state, step.token, step.pool, step.published_at, step.progress = (
        StepState.PENDING,
        None,
        None,
        None,
        Progress(),
    )


def _retry_step(session: Session, job: Job, step: Step, reason: str) -> None:
    _release_step(step)
    log_event(session, job, f"{step.label}: attempt {step.attempts} failed: {reason}.", notable=True)
    if step.attempts >= MAX_ATTEMPTS:
        hint = f"See `sentmill jobs logs {job.id}`, fix the cause, then run `sentmill jobs resume {job.id}`."
        end_job(session, job, JobState.FAILED, f"{step.label} failed {step.attempts} times: {reason}. {hint}")


def _add_counts(job: Job, step: Step, sign: int) -> None:
    totals = to_json(job.counts)
    totals |= {name: totals.get(name, 0) + sign * count for name, count in to_json(step.output.counts).items()}
    job.metrics = job.metrics | {"counts": totals}
    job.rows_done += sign * step.rows


def _merge_dicts(old: Json, new: Json) -> Json:
    """Merge one level deep, so that steps on different workers can each add to the same mapping."""
    return old | {key: old.get(key, {}) | value if isinstance(value, dict) else value for key, value in new.items()}
