"""The interface between a job kind and the code that submits and runs its jobs."""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Generic, Protocol, TypeVar

from sentmill.jobs.core.calls import ChildFunction, RequestT, ResultT
from sentmill.jobs.core.progress import Event
from sentmill.storage.ledger.schema import Job, Step
from sentmill.storage.ledger.steps import StepOutcome
from sentmill.storage.payloads import Artifact, Destination, ModelReference, Plan, Sources, StepOutput
from sentmill.storage.records import Json, from_json
from sentmill.storage.workspace import Workspace

if TYPE_CHECKING:
    from sentmill.jobs.core.spec import JobSpec
    from sentmill.storage.remote.connector import Results

SpecT = TypeVar("SpecT", bound="JobSpec")
SpecT_co = TypeVar("SpecT_co", bound="JobSpec", covariant=True)
PlanT = TypeVar("PlanT", bound=Plan)
CheckedInputs = tuple[ModelReference | None, Sources]


@dataclass(frozen=True)
class StagingContext(Generic[SpecT_co]):
    workspace: Workspace
    job: Job
    spec: SpecT_co
    # Where staged files go in the store.
    prefix: str
    scratch: Path
    # Takes the number of rows read so far, and raises if the job was cancelled.
    report_progress: Callable[[int], None]

    def store_file(self, path: Path, name: str) -> Artifact:
        return self.workspace.store.put(path, f"{self.prefix}/{name}")


@dataclass(frozen=True)
class StagedJob:
    steps: list[Step]
    plan: Plan
    row_count: int
    # Messages for the user about the input.
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Delivery:
    path: str
    checksum: str
    # None unless the format is delimited.
    escaped_cell_count: int | None = None

    @property
    def metrics(self) -> Json:
        """The values that are added to the job's metrics."""
        return {} if self.escaped_cell_count is None else {"escaped_cells": self.escaped_cell_count}


class StepExecutor(Protocol):
    """The services of the process that runs a step."""

    def call_child(
        self,
        function: ChildFunction[RequestT, ResultT],
        request: RequestT,
        on_event: Callable[[Event], None] | None = None,
        rank_count: int | None = None,
    ) -> ResultT:
        """Run `function` in the child, or in `rank_count` new processes. Events and result are the first rank's."""

    def release_child(self) -> None:
        """Let another step use the child process. This step must not call it again."""

    def check_alive(self) -> None:
        """Raise if the attempt has lost its step. Long work outside the child calls this periodically."""

    def deliver_output(self) -> Delivery | None:
        """Write the job's results to its destination, unless another process has to."""


@dataclass(frozen=True)
class StepContext(Generic[SpecT, PlanT]):
    workspace: Workspace
    job: Job
    spec: SpecT
    plan: PlanT
    step: Step
    # An empty local directory, removed when the attempt ends.
    scratch: Path
    executor: StepExecutor

    def build_key(self, prefix: str, suffix: str) -> str:
        """Return a store key that only this attempt uses."""
        return f"{get_job_prefix(self.job.id)}/{prefix}/{self.step.name}-{self.step.position}-{self.step.token}{suffix}"

    def store_file(self, path: Path, name: str) -> Artifact:
        """Store a file until the job's last step is done."""
        return self.workspace.store.put(path, self.build_key("staged", f"-{name}"))

    def record(self, note: str | None = None, output: StepOutput | None = None, metrics: Json | None = None) -> None:
        self.workspace.ledger.steps.record(self.step, note, output, metrics)


class RedoStepsError(Exception):
    """The results of the earlier steps `step_ids` are corrupt, so those steps must run again before this one."""

    def __init__(self, step_ids: Collection[int]) -> None:
        self.step_ids = step_ids


class Workflow(Generic[SpecT, PlanT]):
    plan_type: type[PlanT]

    def __init__(self, spec_class: type[SpecT]) -> None:
        self.spec_class = spec_class

    def parse_spec(self, job: Job) -> SpecT:
        return self.spec_class.parse(job.spec | job.sources.chosen_options)

    def parse_plan(self, job: Job) -> PlanT:
        return from_json(job.plan_json, self.plan_type)

    def check(self, workspace: Workspace, spec: SpecT, inputs: Sequence[Path], output: Path | None) -> CheckedInputs:
        """Return the job's model and sources, or raise `InputError`. No state has changed yet."""
        raise NotImplementedError

    def stage(self, context: StagingContext[SpecT]) -> StagedJob:
        """Copy the job's input into the store, so that its steps need none of the user's files."""
        raise NotImplementedError

    def run_step(self, context: StepContext[SpecT, PlanT]) -> StepOutcome:
        raise NotImplementedError

    def format_result(self, job: Job) -> str:
        """Return the text that the command prints on stdout when `job` is done."""
        return ""

    def format_summary(self, job: Job, duration: str) -> str:
        """Return the command's last line on stderr."""
        return f"Done in {duration}."

    def check_overwrite(
        self, workspace: Workspace, spec: SpecT, inputs: Sequence[Path], output: Path, sources: Sources
    ) -> None:
        """With `JobSpec.writes_output`: raise `InputError` if replacing the file `output` would destroy any input."""
        raise NotImplementedError

    def open_results(
        self, workspace: Workspace, job: Job, destination: Destination, check: Callable[[], None]
    ) -> "AbstractContextManager[Results]":
        """With `JobSpec.writes_output`: open the results for `destination`. Reading them calls `check` periodically."""
        raise NotImplementedError

    def write_companion(self, workspace: Workspace, job: Job, destination: Destination, path: Path) -> str:
        """With `JobSpec.get_companion_path`: write the content of `destination` to `path`, and return its checksum."""
        raise NotImplementedError


def get_job_prefix(job_id: str) -> str:
    return f"jobs/{job_id}"


def get_staged_prefix(job_id: str) -> str:
    """Return the prefix of the files that the job needs only until its last step is done."""
    return f"{get_job_prefix(job_id)}/staged"
