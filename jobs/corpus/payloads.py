"""A corpus job's stages, and their calls to the child process."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from msgspec import field

from sentmill.jobs.core.calls import ChildFunction, StepRequest
from sentmill.jobs.corpus.spec import CorpusSpec
from sentmill.jobs.scoring.payloads import ScoringPlan
from sentmill.storage.records import Json, Record

SpecT = TypeVar("SpecT", bound=CorpusSpec)


class ShardFile(Record):
    """The result of a shard step."""

    path: Path
    # The input row, from 0, at which the shard starts.
    first_row: int
    # The cells that each row's text joins.
    text_fields: list[tuple[str, ...]]


class CorpusRequest(StepRequest[SpecT, ScoringPlan], Generic[SpecT], kw_only=True):
    shards: list[ShardFile]
    # The files of earlier stages by stage name, in the order of their steps.
    results: dict[str, list[Path]]
    # The input rows that this step is responsible for.
    start: int
    stop: int


class StageResult(Record):
    # For the job's log.
    summary: str
    metrics: Json = field(default_factory=dict)
    # A message that a waiting client prints.
    note: str | None = None


@dataclass(frozen=True)
class Stage:
    """Parallel steps that each call `function`, which may write one file at `request.output_path`."""

    name: str
    function: ChildFunction[Any, StageResult]
    # None for a single step over all rows.
    rows_per_step: int | None = None
    # The earlier stages whose files a step reads. None for all.
    reads: tuple[str, ...] | None = None
    # If false, a step receives only the shards that hold its own rows.
    reads_all_rows: bool = True
