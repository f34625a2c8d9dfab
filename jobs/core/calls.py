"""Typed calls from a step to a function in a child process."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from sentmill.jobs.core.progress import ProgressReporter
from sentmill.storage.records import Record

RequestT = TypeVar("RequestT")
ResultT = TypeVar("ResultT")
SpecT = TypeVar("SpecT", covariant=True)
PlanT = TypeVar("PlanT", covariant=True)


@dataclass(frozen=True)
class ChildFunction(Generic[RequestT, ResultT]):
    """A function's declaration, which the caller imports in place of the function and its model runtime."""

    # "module:function".
    name: str
    request_type: type[RequestT]
    result_type: type[ResultT]

    def implement(
        self, function: Callable[[RequestT, Any, ProgressReporter], ResultT]
    ) -> Callable[[RequestT, Any, ProgressReporter], ResultT]:
        """Decorate the function `(request, device, progress)`, so that mypy checks it against this declaration."""
        vars(function)["declaration"] = self
        return function


class LocalModel(Record):
    name: str
    directory: Path
    cache_directory: Path


class StepRequest(Record, Generic[SpecT, PlanT], kw_only=True):
    """A step's input for the child process, with all files and models as local paths."""

    job_id: str
    spec: SpecT
    plan: PlanT
    # By role.
    models: dict[str, LocalModel]
    # The plan's files and the step's input, by name.
    files: dict[str, Path]
    scratch: Path
    # For training: the rows per forward pass after a CUDA out-of-memory error, and the ranks' rendezvous file.
    micro_batch_size: int | None = None
    rendezvous_path: Path | None = None

    @property
    def model(self) -> LocalModel:
        return self.models["model"]

    @property
    def output_path(self) -> Path:
        """Where the child writes the step's result: a file, or a model directory."""
        return self.scratch / "output"
