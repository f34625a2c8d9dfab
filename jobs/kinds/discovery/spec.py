from pathlib import Path
from typing import Literal

import pyarrow as pa
from pydantic import Field, field_validator

from sentmill.jobs.corpus.spec import CorpusSpec
from sentmill.jobs.models.config import ModelConfig
from sentmill.jobs.scoring.spec import ScoringSpec
from sentmill.storage.errors import InputError, redact_passwords
from sentmill.storage.tables.formats import Format, get_format

_TOPIC_FILE_FORMATS = (Format.CSV, Format.TSV, Format.JSON_LINES, Format.JSON, Format.PARQUET, Format.XLSX)


class DiscoverySpec(CorpusSpec):
    """Find the topics of unlabeled texts, name them, and give each text its topic."""

    long: Literal["cut", "chunks"] = Field("chunks", description=ScoringSpec.model_fields["long"].description)
    count: int | None = Field(None, ge=1, le=2000, description="The number of topics. Default: chosen from the texts.")
    # Not a `Path`, which marks an option as an input.
    save_topics: str | None = Field(None, description="Also write a file to edit and pass to `score topics --topics`.")

    @field_validator("save_topics")
    @classmethod
    def _validate_topics_file(cls, name: str | None) -> str | None:
        if name is None:
            return None
        if "://" in name or get_format(Path(name)) not in _TOPIC_FILE_FORMATS:
            extensions = ", ".join(f".{format}" for format in _TOPIC_FILE_FORMATS)
            raise InputError(
                f"--save-topics cannot write {redact_passwords(name)!r}. Name a local file that ends in {extensions}."
            )
        return str(Path(name).expanduser().absolute())

    def get_companion_path(self) -> Path | None:
        return Path(self.save_topics) if self.save_topics else None

    def build_output_schema(self, model_config: ModelConfig) -> pa.Schema:
        return pa.schema({"topic": pa.string(), "topic_score": pa.float64()})

    def check_row_count(self, row_count: int, unit: str = "rows with a text") -> None:
        if not row_count:
            raise InputError(f"The input has no {unit}, so it has no topics. Check the file and --text.")
        if self.count and row_count < self.count:
            raise InputError(
                f"--count {self.count:,} needs at least as many {unit}, and the input has {row_count:,}. "
                "Lower --count, or leave it out."
            )
