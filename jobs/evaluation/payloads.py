"""An evaluation's plan, and its call to the child process."""

from pathlib import Path

from msgspec import field

from sentmill.jobs.core.calls import ChildFunction, StepRequest
from sentmill.jobs.evaluation.spec import EvaluationSpec
from sentmill.storage.payloads import Artifact, Plan, RowCounts
from sentmill.storage.records import Json, Record


class EvaluationPlan(Plan, kw_only=True):
    """`files` has `shard-0` onward, a `sample` of their texts, and the `labels` of all rows, null for a rejected one.

    A job of an earlier release has only `test`, a file of `Examples`.
    """

    # None in jobs of the first release, which evaluated only relevance and topics.
    task: str | None = None
    scale: tuple[float, float] | None = None
    shard_count: int = 0
    text_bytes: int = 0
    # With -o: the `error` of a row without a valid label, and after the first step the result shards.
    writes_rows: bool = False
    label_error: str = ""
    results: list[Artifact] = field(default_factory=list)


class Evaluation(Record):
    metrics: Json
    counts: RowCounts
    result_paths: list[Path]


EvaluationRequest = StepRequest[EvaluationSpec, EvaluationPlan]
EVALUATE = ChildFunction("sentmill.jobs.evaluation.entrypoints:evaluate", EvaluationRequest, Evaluation)
