"""The parameters that every scoring job has."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal, Self

import pyarrow as pa
from pydantic import Field, model_validator

from sentmill.jobs.core.spec import Fraction, JobSpec
from sentmill.jobs.models.config import ModelConfig
from sentmill.storage.errors import InputError
from sentmill.storage.tables.formats import Format
from sentmill.storage.tables.options import ReadOptions

DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


@dataclass(frozen=True)
class ReportColumns:
    """The added columns that the report charts, if a job's results have them."""

    # The histogram's axis title, by column.
    scores: dict[str, str]
    # Columns of labels, lists of labels or booleans, whose values are counted under `label_title`.
    labels: tuple[str, ...] = ()
    label_title: str = ""


class ScoringSpec(ReadOptions, JobSpec):
    writes_output = True
    text_count: ClassVar[int]
    # "module:class" of the scorer, which only the child process imports.
    scorer: ClassVar[str]
    report_columns: ClassVar[ReportColumns] = ReportColumns({})
    # Replaces the hint that `require_english` gives.
    multilingual_hint: ClassVar[str | None] = None
    formats: ClassVar[tuple[Format, ...]] = tuple(format for format in Format if format != Format.NUMPY)

    text: list[str] = Field([], description="The text column, by name or position; twice for pairs. Default: inferred.")
    model: str = Field(DEFAULT_ENCODER, description="A registered NAME[:VERSION], a directory or a Hugging Face id.")
    precision: Literal["auto", "int8", "half", "fp32"] = Field(
        "auto", description="auto takes the fastest that agrees with fp32 on this input."
    )
    long: Literal["cut", "chunks"] = Field("cut", description="Cut a text that is too long, or read it in windows.")
    max_errors: Fraction = Field(
        0.05, description="The fraction of rejected rows, as 0.05 or 5%, above which the job fails."
    )
    shard_rows: int | None = Field(None, ge=1, description="Rows per unit of work. Default: by model and device.")
    reuse: bool = Field(False, description="Copy the results of texts that a stored job has scored in the same way.")
    raw_cells: bool = Field(False, description="Do not escape cells that a spreadsheet would run, in CSV or TSV.")

    @model_validator(mode="after")
    def _validate_text_count(self) -> Self:
        if len(self.text) not in (0, self.text_count):
            raise ValueError(
                "This job scores pairs: pass --text twice, once for each column."
                if self.text_count == 2
                else "This job reads one column: pass --text once."
            )
        return self

    def check_model(self, model_config: ModelConfig) -> None:
        """Raise `InputError` if this job does not support the model."""
        raise NotImplementedError

    def build_output_schema(self, model_config: ModelConfig) -> pa.Schema:
        """Return the columns that the job adds before `truncated` and `error`."""
        raise NotImplementedError

    def requires_english(self) -> bool:
        """Return whether the job refuses other languages if it has the default model."""
        return True

    def allows_draft(self, model_config: ModelConfig) -> bool:
        """Return whether a large job may fit a draft of the model, which must be a classifier of single texts."""
        return False

    def get_longest_added_cells(self, model_config: ModelConfig) -> pa.Table:
        """Return one row with the longest value of each added column that the options alone can make very long."""
        return pa.table({})

    def get_quotation_overhead(self) -> int:
        """Return by how many characters an added cell that quotes a text can be longer than that text."""
        return 0

    def order_texts(self, inferred: list[str]) -> list[str]:
        return inferred

    def list_other_inputs(self) -> list[Path]:
        """Return the files that the job reads besides its rows and model."""
        return []

    def build_reference_table(self) -> pa.Table | None:
        """Return the data that the scorer needs from the other inputs or from long options, if any."""
        return None

    def check_single_regression_output(self, model_config: ModelConfig) -> None:
        """Raise `InputError` for several regression outputs, which are neither one score nor label probabilities."""
        if model_config.is_regression and len(model_config.labels) > 1:
            hint = "No job outputs several unbounded values. Choose another --model."
            raise self.create_wrong_model_error(model_config, hint)

    def create_wrong_model_error(self, model_config: ModelConfig, hint: str) -> InputError:
        return InputError(f"{self.model} is {model_config.description}. {hint}")
