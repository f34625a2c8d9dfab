"""The parameters of the jobs that embed their rows."""

from typing import ClassVar

import pyarrow as pa

from sentmill.jobs.models.config import ModelConfig
from sentmill.jobs.scoring.spec import ScoringSpec

EMBEDDING = "embedding"


class EncoderSpec(ScoringSpec):
    text_count = 1

    def check_model(self, model_config: ModelConfig) -> None:
        if model_config.is_classifier:
            raise self.create_wrong_model_error(
                model_config, "It gives scores, not vectors: choose a sentence encoder with --model."
            )


class VectorSpec(EncoderSpec):
    """The spec of shard steps that add a unit vector to each row."""

    scorer = "sentmill.jobs.corpus.scorer:UnitVectorScorer"

    prompt: str | None = None

    def build_output_schema(self, model_config: ModelConfig) -> pa.Schema:
        return pa.schema({EMBEDDING: pa.list_(pa.float32())})


class CorpusSpec(EncoderSpec):
    """`build_output_schema` returns the columns that the job's last stage writes."""

    # The class of the spec for the shard steps. Its fields take the values of this spec's fields of the same names.
    shard_spec_class: ClassVar[type[ScoringSpec]] = VectorSpec

    def build_shard_spec(self) -> ScoringSpec:
        return self.shard_spec_class.model_validate(self.model_dump(include=set(self.shard_spec_class.model_fields)))

    def check_row_count(self, row_count: int) -> None:
        """Raise `InputError` if `row_count` rows with a text are too few for the job."""
