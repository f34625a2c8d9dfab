"""The ledger's tables. Times are Unix seconds on the database's clock, so host clocks may differ."""

from enum import StrEnum
from typing import Any, ClassVar

from sqlalchemy import JSON, BigInteger, Double, ForeignKey, Index, Text, TypeDecorator, UniqueConstraint, false
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column
from sqlalchemy.sql.functions import FunctionElement

from sentmill.storage.payloads import (
    Artifact,
    Destination,
    ModelFiles,
    ModelReference,
    Plan,
    Progress,
    RowCounts,
    Sources,
    StepOutput,
)
from sentmill.storage.records import Json, from_json, to_json


class RecordType(TypeDecorator[Any]):
    """A JSON column that is validated as `record_type` when loaded. With `is_optional`, None is stored as {}."""

    impl = JSON
    cache_ok = True

    def __init__(self, record_type: Any, is_optional: bool = False) -> None:
        super().__init__()
        self.record_type, self.is_optional = record_type, is_optional

    def process_bind_param(self, value: Any, _: Any) -> Any:
        return {} if value is None else to_json(value)

    def process_result_value(self, value: Any, _: Any) -> Any:
        return from_json(value, self.record_type) if value or not self.is_optional else None


class Now(FunctionElement[float]):
    type = Double()
    inherit_cache = True


@compiles(Now, "sqlite")
def _compile_sqlite_now(*_: Any, **__: Any) -> str:
    return "((julianday('now') - 2440587.5) * 86400.0)"


@compiles(Now, "postgresql")
def _compile_postgresql_now(*_: Any, **__: Any) -> str:
    return "CAST(EXTRACT(EPOCH FROM clock_timestamp()) AS DOUBLE PRECISION)"


class JobState(StrEnum):
    STAGING = "staging"
    # Staged, but an upstream job has not ended yet.
    WAITING = "waiting"
    QUEUED = "queued"
    RUNNING = "running"
    # Every step is done, but the output is not at its destination.
    UNDELIVERED = "undelivered"
    DONE = "done"
    FAILED = "failed"
    CANCELLED = "cancelled"


RUNNABLE = (JobState.QUEUED, JobState.RUNNING)
UNFINISHED = (JobState.STAGING, JobState.WAITING, *RUNNABLE)
SUCCEEDED = (JobState.UNDELIVERED, JobState.DONE)
UNSUCCESSFUL = (JobState.FAILED, JobState.CANCELLED)


# The state of an unfinished job whose client has exited. It is derived from the runners' leases, and never stored.
INTERRUPTED = "interrupted"


class Priority(StrEnum):
    LOW = "low"
    NORMAL = "normal"
    HIGH = "high"


class StepState(StrEnum):
    PENDING = "pending"
    RUNNING = "running"
    DONE = "done"


class AliasAction(StrEnum):
    PROMOTE = "promote"
    ROLLBACK = "rollback"
    UNALIAS = "unalias"


class Base(DeclarativeBase):
    type_annotation_map: ClassVar = {str: Text, float: Double, Json: JSON, list[str]: JSON}


class Job(Base):
    __tablename__ = "jobs"

    id: Mapped[str] = mapped_column(primary_key=True)
    kind: Mapped[str]
    # The user's idempotency key.
    key: Mapped[str | None] = mapped_column(unique=True, index=True)
    state: Mapped[str] = mapped_column(index=True)
    spec: Mapped[Json]
    model: Mapped[ModelReference | None] = mapped_column(RecordType(ModelReference, True), nullable=False)
    # The input files and their fingerprints at submission.
    sources: Mapped[Sources] = mapped_column(RecordType(Sources))
    # None for a job that writes no file.
    destination: Mapped[Destination | None] = mapped_column(RecordType(Destination, True), nullable=False)
    # A subclass of `Plan`, which `Workflow.parse_plan` returns. The `plan` property has the fields of all kinds.
    plan_json: Mapped[Json] = mapped_column("plan", default=dict)
    metrics: Mapped[Json] = mapped_column(default=dict)
    # True if workers receive its steps from the broker; False if its client runs them.
    on_cluster: Mapped[bool]
    pools: Mapped[list[str]]
    priority: Mapped[str] = mapped_column(server_default=Priority.NORMAL)
    # The jobs that must end, in any state, before this one starts.
    after_job_ids: Mapped[list[str]] = mapped_column(server_default="[]")
    # The runner of the command that is staging, running or waiting for the job.
    client: Mapped[str | None] = mapped_column("attendant")
    # The lowest stage with an unfinished step. Only steps of this stage may run.
    stage: Mapped[int] = mapped_column(default=0)
    rows_read: Mapped[int] = mapped_column(BigInteger, default=0)
    rows_done: Mapped[int] = mapped_column(BigInteger, default=0)
    # The checksum of the output, once it is at its destination.
    delivered: Mapped[str | None]
    error: Mapped[str | None]
    # True from the end of its last step until its staged input is removed.
    needs_cleanup: Mapped[bool] = mapped_column("needs_tidying", server_default=false())
    # True from its failure or cancellation on a cluster until a worker has sent that event to Flower.
    needs_announcement: Mapped[bool] = mapped_column(server_default=false())
    created_at: Mapped[float] = mapped_column(default=Now(), index=True)
    started_at: Mapped[float | None]
    finished_at: Mapped[float | None]

    @property
    def plan(self) -> Plan:
        return from_json(self.plan_json, Plan)

    @property
    def counts(self) -> RowCounts:
        return from_json(self.metrics.get("counts", {}), RowCounts)

    @property
    def model_name(self) -> str:
        """The name of the model that the job produces; empty if it produces none."""
        return self.spec.get("name", "")

    @property
    def promoted_alias(self) -> str | None:
        """The alias that the job points at its model if it succeeds."""
        return self.spec.get("promote")


class Step(Base):
    __tablename__ = "steps"
    # Ids are never reused, because a message that names one may outlive its job.
    __table_args__ = (Index("ix_steps_job_state", "job_id", "state", "stage"), {"sqlite_autoincrement": True})

    id: Mapped[int] = mapped_column(primary_key=True)
    job_id: Mapped[str] = mapped_column(ForeignKey("jobs.id", ondelete="CASCADE"))
    name: Mapped[str]
    stage: Mapped[int]
    position: Mapped[int] = mapped_column(default=0)
    rows: Mapped[int] = mapped_column(default=0)
    input: Mapped[dict[str, Artifact]] = mapped_column(RecordType(dict[str, Artifact]), default=dict)
    output: Mapped[StepOutput] = mapped_column(RecordType(StepOutput), default=dict)
    progress: Mapped[Progress] = mapped_column(RecordType(Progress), default=dict)
    state: Mapped[str] = mapped_column(default=StepState.PENDING, index=True)
    # The queue that its message went to, or whose worker claimed it.
    pool: Mapped[str | None]
    published_at: Mapped[float | None]
    # The number of worker slots that it holds while running.
    slots: Mapped[int] = mapped_column(server_default="1")
    attempts: Mapped[int] = mapped_column(default=0)
    # The earliest time of the next attempt after a failure.
    not_before: Mapped[float] = mapped_column(default=0)
    token: Mapped[str | None]
    runner_id: Mapped[str | None]
    # The host, process and device of its last attempt.
    worker_label: Mapped[str | None] = mapped_column("place")
    lease_until: Mapped[float | None]
    started_at: Mapped[float | None]
    finished_at: Mapped[float | None]

    @property
    def label(self) -> str:
        return f"{self.name} {self.position}" if self.position else self.name


class Event(Base):
    __tablename__ = "events"

    id: Mapped[int] = mapped_column(primary_key=True)
    job_id: Mapped[str] = mapped_column(ForeignKey("jobs.id", ondelete="CASCADE"), index=True)
    created_at: Mapped[float] = mapped_column("at", default=Now())
    message: Mapped[str]
    # Whether a waiting client prints it. `jobs logs` prints every event.
    notable: Mapped[bool]


class RunnerRecord(Base):
    """A live process that runs steps or waits for a job."""

    __tablename__ = "runners"

    id: Mapped[str] = mapped_column(primary_key=True)
    host: Mapped[str]
    pid: Mapped[int]
    # Set for Celery workers only.
    pool: Mapped[str | None]
    slots: Mapped[int]
    lease_until: Mapped[float]


class ModelRecord(Base):
    __tablename__ = "models"
    __table_args__ = (UniqueConstraint("name", "version"),)

    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str]
    version: Mapped[int]
    # The store prefix, and each file's checksum.
    files: Mapped[ModelFiles] = mapped_column(RecordType(ModelFiles))
    # Model metadata and provenance.
    card: Mapped[Json]
    created_at: Mapped[float] = mapped_column(default=Now())
    # A removed version keeps its row, so that its number is never reused.
    removed: Mapped[bool] = mapped_column(default=False)

    @property
    def label(self) -> str:
        return f"{self.name}:{self.version}"

    @property
    def submitted_at(self) -> float:
        """The submission time of its job, or else its registration time."""
        return float(self.card.get("submitted_at", self.created_at))


class Alias(Base):
    __tablename__ = "model_aliases"

    name: Mapped[str] = mapped_column(primary_key=True)
    alias: Mapped[str] = mapped_column(primary_key=True)
    version: Mapped[int]


class Promotion(Base):
    """One change of an alias. Rows are append-only, and outlive their jobs and versions."""

    __tablename__ = "model_promotions"

    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(index=True)
    alias: Mapped[str]
    action: Mapped[str]
    # None if the alias did not exist after the change, or before it.
    version: Mapped[int | None]
    previous_version: Mapped[int | None]
    # None for a change by `sentmill models`.
    job_id: Mapped[str | None]
    created_at: Mapped[float] = mapped_column(default=Now())
