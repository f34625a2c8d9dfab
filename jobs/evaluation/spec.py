from typing import Literal

from pydantic import Field

from sentmill.jobs.data.labeled_spec import LabeledSpec, LabelNames, LabelSeparator, Positive
from sentmill.jobs.data.ratings import ScaleOption
from sentmill.jobs.evaluation.requirements import Requirement
from sentmill.jobs.kinds.relatedness.spec import RelatednessSpec
from sentmill.jobs.kinds.relevance.spec import RelevanceSpec
from sentmill.jobs.kinds.topics.spec import TopicsSpec
from sentmill.jobs.models.config import ModelConfig
from sentmill.jobs.scoring.spec import ScoringSpec
from sentmill.storage.errors import InputError

SCORING_SPECS: dict[str, type[ScoringSpec]] = {
    "relatedness": RelatednessSpec,
    "relevance": RelevanceSpec,
    "topics": TopicsSpec,
}


class EvaluationSpec(LabeledSpec):
    """Measure a relatedness, relevance or topic model on labeled rows that it was not trained on."""

    writes_output = is_output_optional = True

    model: str
    against: str | None = Field(None, description="Another model, to compare with on the same rows.")
    require: list[str] = Field([], description="Fail unless this holds, as 'accuracy>=0.9'. Repeatable.")
    promote: str | None = Field(None, description="Point this alias at the model, if every requirement is met.")
    positive: Positive = None
    label_separator: LabelSeparator = None
    label_names: LabelNames = None
    scale: ScaleOption = None
    precision: Literal["auto", "int8", "half", "fp32"] = Field("auto", description="As for scoring.")
    raw_cells: bool = Field(False, description=ScoringSpec.model_fields["raw_cells"].description)

    def parse_requirements(self) -> list[Requirement]:
        return [Requirement.parse(text) for text in self.require]

    def infer_task(self, model_config: ModelConfig) -> str:
        """Return the task to evaluate, inferred from `model_config` and the options."""
        if model_config.task:
            return model_config.task
        if not model_config.is_classifier or model_config.is_regression or self.scale:
            return "relatedness"
        return "relevance" if len(self.text) == 2 or len(model_config.labels) == 1 else "topics"

    def build_scoring_spec(self, model: str, model_config: ModelConfig, task: str) -> ScoringSpec:
        """Return the scoring spec for `task`. Raise `InputError` if `model` does not support the task."""
        if task != "relatedness" and not model_config.is_classifier:
            raise InputError(f"{model} is {model_config.description}, and cannot be compared with a {task} model.")
        spec = SCORING_SPECS[task].parse({"model": model, "precision": self.precision})
        spec.check_model(model_config)
        return spec
