"""The plans of jobs that produce a model, and their calls to child processes."""

from pathlib import Path

from msgspec import field

from sentmill.jobs.core.calls import ChildFunction, StepRequest
from sentmill.jobs.data.labels import LabelScheme
from sentmill.jobs.training.spec import ClassifierSpec, SupervisedSpec
from sentmill.storage.payloads import Plan, RowCounts
from sentmill.storage.records import Json, Record, from_json, to_json


class DataSummary(Record):
    """The entries of `ModelPlan.data` that later steps read."""

    train_rows: int = 0
    valid_rows: int = 0
    sha256: dict[str, str] = field(default_factory=dict)


class ModelPlan(Plan, kw_only=True):
    # Statistics and checksums of the training data, for the job's metrics and the model card.
    data: Json = field(default_factory=dict)
    # The rows that staging rejected.
    rejected_count: int = field(default=0, name="rejected")

    @property
    def data_summary(self) -> DataSummary:
        return from_json(self.data, DataSummary)


class SupervisedPlan(ModelPlan, kw_only=True):
    # A classifier has `labels` and `scheme`; a model of ratings has `scale`.
    labels: list[str] = field(default_factory=list)
    scheme: LabelScheme = field(default_factory=LabelScheme)
    scale: tuple[int | float, int | float] | None = None
    # Whether a head that predicts ratings subtracts the mean of its features.
    centers_features: bool = False
    # The checksums of the files that the base model was trained on.
    base_sha256: dict[str, str] = field(default_factory=dict)

    def build_metadata(self, task: str) -> Json:
        """Return the entries of the model's sentmill.json that are known before training."""
        targets = {"scale": self.scale} if self.scale else {"labels": self.labels, "scheme": to_json(self.scheme)}
        columns = {"text_columns": self.text_columns, "label_column": self.label_column}
        checksums = self.base_sha256 | self.data_summary.sha256
        return targets | columns | {"format": 1, "task": task, "data_sha256": checksums}


class PreparedData(Record):
    """The result of the step before training."""

    summary: str
    # Stored as the plan's files.
    files: dict[str, Path]
    # Recorded as `metrics.data`, and added to the plan's `data`.
    data: Json
    counts: RowCounts = field(default_factory=RowCounts)


class BuiltModel(Record):
    """Describes the model at `StepRequest.output_path`. Only the first rank's result is used."""

    metrics: Json = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    # Shown to the user, if given.
    summary: str = ""
    # The rows that the model learned from, if not all that were accepted.
    row_count: int | None = None
    # Whether the validation rows were fitted too.
    is_refitted: bool = False


SupervisedRequest = StepRequest[SupervisedSpec, SupervisedPlan]
ClassifierRequest = StepRequest[ClassifierSpec, SupervisedPlan]
PREPARE = ChildFunction("sentmill.jobs.training.entrypoints:prepare", SupervisedRequest, PreparedData)
TRAIN_CLASSIFIER = ChildFunction("sentmill.jobs.training.entrypoints:train", ClassifierRequest, BuiltModel)
