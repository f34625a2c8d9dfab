from pathlib import Path
from typing import Literal

import pyarrow as pa
from pydantic import Field

from sentmill.jobs.corpus.spec import CorpusSpec
from sentmill.jobs.data.labeled_spec import LabeledSpec, LabelNames, LabelSeparator
from sentmill.jobs.models.config import ModelConfig
from sentmill.jobs.scoring.spec import ScoringSpec

LABEL_SCORE, SUGGESTED_LABEL = "label_score", "suggested_label"
TOPIC, TOPIC_SCORE, MARGIN = "topic", "topic_score", "margin"


class LabelCheckSpec(CorpusSpec, LabeledSpec):
    """Score each row's label by what the other rows predict, and suggest the likeliest one."""

    inputs_metavar = "LABELLED..."

    long: Literal["cut", "chunks"] = Field("chunks", description=ScoringSpec.model_fields["long"].description)
    label_separator: LabelSeparator = None
    label_names: LabelNames = None

    def build_output_schema(self, model_config: ModelConfig) -> pa.Schema:
        """`suggested_label` takes the type of the label column, or is a list for several labels."""
        return pa.schema({LABEL_SCORE: pa.float64(), SUGGESTED_LABEL: pa.string()})

    def list_other_inputs(self) -> list[Path]:
        return LabeledSpec.list_other_inputs(self)


class MarginSpec(ScoringSpec):
    """The spec of shard steps that add each row's topic, and its margin to another decision."""

    text_count = 1
    scorer = "sentmill.jobs.kinds.labels.scorer:MarginScorer"

    def build_output_schema(self, model_config: ModelConfig) -> pa.Schema:
        return pa.schema({TOPIC: pa.string(), TOPIC_SCORE: pa.float64(), MARGIN: pa.float64()})


class LabelSelectionSpec(CorpusSpec):
    """Choose the rows whose labels would improve a topic model most."""

    shard_spec_class = MarginSpec

    model: str = Field(description="The topic model to improve: a registered NAME[:VERSION] or a directory.")
    long: Literal["cut", "chunks"] = Field("chunks", description=ScoringSpec.model_fields["long"].description)
    count: int = Field(ge=1, description="The number of rows to choose.")

    def check_model(self, model_config: ModelConfig) -> None:
        self.check_single_regression_output(model_config)
        has_topics = len(model_config.labels) > 1 or model_config.is_multi_label
        if not model_config.is_classifier or model_config.task not in (None, "topics") or not has_topics:
            raise self.create_wrong_model_error(
                model_config, "`labels next` needs a topic model: run `train topics` on the rows that have a label."
            )

    def build_output_schema(self, model_config: ModelConfig) -> pa.Schema:
        return pa.schema({TOPIC: pa.string(), TOPIC_SCORE: pa.float64()})
