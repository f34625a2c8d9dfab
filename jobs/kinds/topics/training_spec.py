from pathlib import Path

from pydantic import Field

from sentmill.jobs.core.spec import Fraction
from sentmill.jobs.data.labeled_spec import LabelNames, LabelSeparator, UserFile
from sentmill.jobs.data.labels import LabelScheme, infer_topic_scheme
from sentmill.jobs.kinds.topics.spec import TopicsSpec
from sentmill.jobs.training.frozen_spec import MIN_FINE_TUNING_ROWS, FreezableSpec


class TopicsTrainingSpec(FreezableSpec):
    """Train a classifier on texts that are labeled with one topic, or with several."""

    task = "topics"
    scoring = TopicsSpec
    default_learning_rate = 1e-4
    frozen_fit_function = "sentmill.jobs.kinds.topics.head_fitting:fit_head"
    fine_tuning_options = ("fine_tune", "adapt", *FreezableSpec.fine_tuning_options, "label_hint")

    label_separator: LabelSeparator = None
    label_names: LabelNames = None
    fine_tune: bool = Field(
        False,
        description=f"Train DistilBERT or --model as a classifier. Default: from {MIN_FINE_TUNING_ROWS} rows a class.",
    )
    adapt: bool = Field(
        False, description="Adapt a sentence encoder to the labels, and fit a head. Default: for fewer rows."
    )
    unlabelled: UserFile = Field(None, description="More texts, without labels, to learn from. Not with --fine-tune.")
    label_hint: Fraction = Field(0, description="Append the label to this fraction of the training texts. Not advised.")

    @property
    def has_separate_head(self) -> bool:
        return self.frozen or self.adapt or self.unlabelled is not None

    @property
    def adapts_encoder(self) -> bool:
        return self.adapt

    def chooses_method(self) -> bool:
        if self.has_separate_head:
            return not self.frozen and not self.adapt
        given = [
            name for name in self.model_fields_set if all(getattr(self, name) is not unset for unset in (None, False))
        ]
        return not self.list_fine_tuning_options(given)

    def get_unlabeled_path(self) -> Path | None:
        return self.unlabelled

    def get_label_hint_fraction(self) -> float:
        return self.label_hint

    def build_label_scheme(self, cells: list[str]) -> LabelScheme:
        return infer_topic_scheme(cells, self.label_separator, self.label_names)
