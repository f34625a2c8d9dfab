"""The parameters of a classifier that can also be a logistic regression over a sentence encoder."""

from collections.abc import Collection
from pathlib import Path
from typing import ClassVar, Self

from pydantic import Field, model_validator

from sentmill.jobs.scoring.spec import DEFAULT_ENCODER
from sentmill.jobs.training.spec import ClassifierSpec

# With fewer rows in the median class, a job that chooses its method fits a head.
MIN_FINE_TUNING_ROWS = 100
_ADAPTATION_OPTIONS = ("adapt", "epochs", "batch_size", "learning_rate", "max_length")


class FreezableSpec(ClassifierSpec):
    # The "module:function" that fits the head.
    frozen_fit_function: ClassVar[str]
    # The options that a frozen encoder does not have, whatever their value.
    fine_tuning_options: ClassVar[tuple[str, ...]] = (
        *("epochs", "batch_size", "learning_rate", "patience"),
        *("max_length", "head_dropout"),
    )

    frozen: bool = Field(False, description=f"Train only a head, over {DEFAULT_ENCODER} unless --model is given.")

    @model_validator(mode="after")
    def _validate_frozen_options(self) -> Self:
        changed = [name for name, field in type(self).model_fields.items() if getattr(self, name) != field.default]
        if self.adapts_encoder and not self.frozen:
            changed = [name for name in changed if name not in _ADAPTATION_OPTIONS]
        if self.has_separate_head and (unsupported := self.list_fine_tuning_options(changed)):
            option = unsupported[0]
            if self.frozen:
                raise ValueError(f"--frozen fits a logistic regression, which has no {option}. Leave it out.")
            hint = "Add --adapt" if option[2:].replace("-", "_") in _ADAPTATION_OPTIONS else "Leave one of them out"
            raise ValueError(f"{'--adapt' if self.adapts_encoder else '--unlabelled'} has no {option}. {hint}.")
        return self

    @property
    def base(self) -> str:
        return self.model or DEFAULT_ENCODER if self.has_separate_head else super().base

    @property
    def has_separate_head(self) -> bool:
        return self.frozen

    def get_fit_function(self) -> str:
        return self.frozen_fit_function if self.has_separate_head else super().get_fit_function()

    def list_fine_tuning_options(self, names: Collection[str]) -> list[str]:
        """Return those of the options `names` that need fine-tuning, as on the command line."""
        options = [name.replace("_", "-") for name in self.fine_tuning_options if name in names]
        options += [name for name in ("gpus", "processes") if (getattr(self, name) or 1) > 1]
        options += [f"imbalance {self.imbalance}"] if self.imbalance in ("sampling", "dice") else []
        return [f"--{option}" for option in options]

    def chooses_method(self) -> bool:
        """Return whether the options leave the choice between a head and fine-tuning to the job."""
        return False

    def get_unlabeled_path(self) -> Path | None:
        return None
