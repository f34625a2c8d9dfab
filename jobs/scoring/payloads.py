"""A scoring job's plan, and its calls to the child process."""

from msgspec import field

from sentmill.jobs.core.calls import ChildFunction, StepRequest
from sentmill.jobs.inference.device import Precision
from sentmill.jobs.scoring.spec import ScoringSpec
from sentmill.storage.payloads import Artifact, Plan, StepOutput
from sentmill.storage.records import Json, Record

# In a file of reused results, the column of each row's index in its shard.
REUSED_ROW = "reused_row"


class RemainingRows(Record):
    """The valid rows for which a reuse step found no result."""

    row_count: int
    text_bytes: int
    sample: Artifact


class ScoringPlan(Plan, kw_only=True):
    text_bytes: int = field(name="characters")
    # Whether the sample has rows to fit a draft on, after those of the agreement check.
    has_draft_sample: bool = False
    fatal_in_sample: dict[str, str] = field(default_factory=dict)
    allows_draft: bool = False
    # For jobs that reuse the results: the fields that each text joins, and the value of `describe_parameters`.
    text_fields: list[list[tuple[str, ...]]] = field(default_factory=list)
    result_parameters: Json = field(default_factory=dict)
    # With --reuse: the index of each reuse step's first shard, followed by the shard count.
    reuse_bounds: list[int] = field(default_factory=list)
    # What the reuse steps found, by the position of the shard and of the reuse step respectively.
    reused_results: dict[str, Artifact] = field(default_factory=dict)
    remaining_rows: dict[str, RemainingRows] = field(default_factory=dict)


class PrecisionCheck(Record):
    precision: Precision
    engine: str
    # The metrics of each engine that was compared with fp32.
    agreement: Json
    uses_draft: bool = False


class ScoringRequest(StepRequest[ScoringSpec, ScoringPlan], kw_only=True):
    # The job's rows, without those whose results are reused.
    row_count: int
    # By hardware.
    checks: dict[str, PrecisionCheck]
    # As `StepOutput.fatal_rows`, for the files "sample" and "shard".
    fatal_rows: dict[str, dict[str, str]]
    # Which of those files the call scores, and for `TRY_ROWS` which of its rows.
    file_name: str
    start: int = 0
    stop: int | None = None


class ScoringResult(Record):
    hardware: str
    check: PrecisionCheck
    output: StepOutput = field(default_factory=StepOutput)
    rescored_count: int = 0


PREPARE = ChildFunction("sentmill.jobs.scoring.entrypoints:prepare", ScoringRequest, ScoringResult)
SCORE_SHARD = ChildFunction("sentmill.jobs.scoring.entrypoints:score_shard", ScoringRequest, ScoringResult)
TRY_ROWS = ChildFunction("sentmill.jobs.scoring.entrypoints:try_rows", ScoringRequest, type(None))
