from pydantic import Field

from sentmill.jobs.data.examples import RELEVANT
from sentmill.jobs.data.labeled_spec import Positive
from sentmill.jobs.data.labels import LabelScheme
from sentmill.jobs.kinds.relevance.spec import RelevanceSpec
from sentmill.jobs.training.frozen_spec import FreezableSpec


class RelevanceTrainingSpec(FreezableSpec):
    """Train a cross-encoder on pairs of texts that are labeled relevant or not."""

    task = "relevance"
    scoring = RelevanceSpec
    positive_label = RELEVANT
    default_learning_rate = 6e-5
    frozen_fit_function = "sentmill.jobs.kinds.relevance.frozen:fit_head"
    fine_tuning_options = (*FreezableSpec.fine_tuning_options, "contrastive")

    positive: Positive = None
    contrastive: float = Field(0, ge=0, description="The weight of a term that ranks a match above other rows' texts.")

    def get_contrastive_weight(self) -> float:
        return self.contrastive

    def build_label_scheme(self, cells: list[str]) -> LabelScheme:
        return LabelScheme(pairs=True, positive=self.positive)
