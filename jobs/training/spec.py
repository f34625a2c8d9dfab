"""The parameters of the training loop, and of the models that it trains on labeled rows."""

from typing import ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from sentmill.jobs.core.spec import Fraction, JobSpec
from sentmill.jobs.data.labeled_spec import LabeledSpec, UserFile
from sentmill.jobs.data.labels import LabelScheme
from sentmill.jobs.models.config import ModelConfig
from sentmill.jobs.models.naming import validate_model_name
from sentmill.jobs.scoring.spec import ScoringSpec
from sentmill.storage.errors import InputError

DEFAULT_BASE = "distilbert/distilbert-base-uncased"


class ModelSpec(JobSpec):
    """The parameters of every job that produces a model."""

    name: str = Field(description="The name to register the model under. An existing name gains a version.")

    @field_validator("name")
    @classmethod
    def _validate_name(cls, name: str) -> str:
        validate_model_name(name)
        return name


class LoopSpec(ModelSpec):
    epochs: int | None = Field(None, ge=1, description="The maximum number of epochs. Default: by row count.")
    batch_size: int = Field(32, ge=1, description="Rows in each step, over all processes together.")
    learning_rate: float | None = Field(None, gt=0, description="The peak rate. Default: by model size.")
    patience: int = Field(3, ge=1, description="Stop after this many epochs without a better validation score.")
    seed: int = Field(0, ge=0, lt=2**31, description="Fixes the split, the order of rows, new weights and dropout.")
    precision: Literal["auto", "fp32"] = Field("auto", description="auto mixes in half precision where that is faster.")
    gpus: int | None = Field(None, ge=1, description="Train on this many GPUs of one host.")
    processes: int | None = Field(None, ge=1, description="Train in this many CPU processes of one host.")
    checkpoint_seconds: float = Field(120, ge=0, description="The time between checkpoints.")

    @model_validator(mode="after")
    def _validate_devices(self) -> Self:
        if self.gpus and self.processes:
            raise ValueError("--gpus trains on GPUs and --processes on the CPU. Pass one of them.")
        return self

    def get_required_pool(self) -> str | None:
        return "gpu" if self.gpus else "cpu" if self.processes else None


class SupervisedSpec(LoopSpec, LabeledSpec):
    task: ClassVar[str]
    # The kind of job that the trained model is for.
    scoring: ClassVar[type[ScoringSpec]]
    # Whether the labels are numeric ratings, and not classes.
    is_rated: ClassVar[bool] = False

    model: str | None = Field(None, description=f"The encoder to start from. Default: {DEFAULT_BASE}.")
    valid: UserFile = Field(None, description="Validation rows, laid out as the training rows. Default: split off.")
    valid_share: Fraction = Field(0.1, le=0.5, description="Without --valid, the fraction of the rows to hold out.")
    max_length: int | None = Field(None, ge=8, description="Truncate training texts to this many tokens.")
    skip_baseline_check: bool = Field(
        False, description="Register the model even if it does not beat the majority class or the mean rating."
    )

    @property
    def base(self) -> str:
        return self.model or DEFAULT_BASE

    @property
    def has_separate_head(self) -> bool:
        """Whether the model is a sentence encoder with a head that is fitted on its vectors."""
        return False

    @property
    def adapts_encoder(self) -> bool:
        return False

    def get_other_models(self) -> dict[str, str]:
        return {}

    def check_base(self, model_config: ModelConfig) -> None:
        raise NotImplementedError


class ClassifierSpec(SupervisedSpec):
    # For binary classification: the second label, whose probability is the score.
    positive_label: ClassVar[str | None] = None
    # For a six-layer model with DistilBERT's hidden size.
    default_learning_rate: ClassVar[float]

    head_dropout: float = Field(0.2, ge=0, lt=1, description="Dropout in the classification head.")
    imbalance: Literal["auto", "none", "weights", "sampling", "dice"] = Field(
        "auto", description="How to favor rare classes. auto weights imbalanced relevance data and multi-label topics."
    )
    augment: Literal["none", "synonyms", "masked", "typos"] = Field(
        "none", description="Add copies: of rare classes' rows, reworded by WordNet or a masked model; or with typos."
    )
    augment_model: str = Field(DEFAULT_BASE, description="The masked language model for --augment masked.")

    def get_other_models(self) -> dict[str, str]:
        return {"augment": self.augment_model} if self.augment == "masked" else {}

    def check_base(self, model_config: ModelConfig) -> None:
        if self.has_separate_head and model_config.is_classifier:
            raise InputError(
                f"{self.base} is {model_config.description}. "
                f"{'--adapt' if self.adapts_encoder else '--frozen'} needs a sentence encoder as --model."
            )
        if not model_config.is_transformer and (self.adapts_encoder or not self.has_separate_head):
            raise InputError(f"{self.base} has no transformer to train. Choose another --model, or pass --frozen.")
        if self.adapts_encoder and model_config.is_encoder_decoder:
            raise InputError(f"{self.base} is an encoder-decoder, as T5 is. Choose another --model, or pass --frozen.")

    def get_fit_function(self) -> str:
        """Return the "module:function" that fits the classifier. Only the child process imports it."""
        return "sentmill.jobs.training.fine_tuning:fine_tune"

    def get_contrastive_weight(self) -> float:
        return 0

    def get_label_hint_fraction(self) -> float:
        return 0

    def build_label_scheme(self, cells: list[str]) -> LabelScheme:
        raise NotImplementedError
