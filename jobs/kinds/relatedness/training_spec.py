from typing import Self

from pydantic import Field, model_validator

from sentmill.jobs.data.ratings import ScaleOption
from sentmill.jobs.kinds.relatedness.spec import RelatednessSpec
from sentmill.jobs.models.config import ModelConfig
from sentmill.jobs.scoring.spec import DEFAULT_ENCODER
from sentmill.jobs.training.spec import SupervisedSpec
from sentmill.storage.errors import InputError

FINE_TUNING_BASE = "cross-encoder/nli-MiniLM2-L6-H768"


class RelatednessTrainingSpec(SupervisedSpec):
    """Train a relatedness scorer on pairs of texts that are rated with a number."""

    task = "relatedness"
    scoring = RelatednessSpec
    is_rated = True

    model: str | None = Field(
        None, description=f"Any encoder. Default: {DEFAULT_ENCODER}; to fine-tune, {FINE_TUNING_BASE}."
    )
    fine_tune: bool = Field(False, description="Train a whole cross-encoder: slower and better, but it cannot embed.")
    scale: ScaleOption = None
    patience: int = Field(10, ge=1, description=SupervisedSpec.model_fields["patience"].description)

    @model_validator(mode="after")
    def _validate_max_length(self) -> Self:
        if self.max_length and not self.fine_tune:
            raise ValueError("--max-length needs --fine-tune: a frozen encoder keeps its own limit.")
        return self

    @property
    def base(self) -> str:
        return self.model or (FINE_TUNING_BASE if self.fine_tune else DEFAULT_ENCODER)

    @property
    def has_separate_head(self) -> bool:
        return not self.fine_tune

    def check_base(self, model_config: ModelConfig) -> None:
        if self.fine_tune and not model_config.is_transformer:
            raise InputError(f"{self.base} has no transformer to train. Choose another --model, or drop --fine-tune.")
        if model_config.is_classifier and not self.fine_tune:
            raise InputError(
                f"{self.base} is {model_config.description}. Choose an encoder as --model, or pass --fine-tune."
            )
