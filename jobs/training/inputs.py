"""The inputs and the result of a function that fits a classifier."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from sentmill.jobs.data.examples import Examples
from sentmill.jobs.inference.tokenization.tokenizer import Tokenizer
from sentmill.jobs.inference.weights import Floats
from sentmill.jobs.models.config import ModelConfig
from sentmill.jobs.training.payloads import ClassifierRequest
from sentmill.jobs.training.spec import ClassifierSpec
from sentmill.storage.records import Json

if TYPE_CHECKING:
    from sentmill.jobs.training.calibration import Calibration
    from sentmill.jobs.training.cross_validation import Fold


@dataclass(frozen=True)
class TrainingInputs:
    request: ClassifierRequest
    spec: ClassifierSpec
    base: ModelConfig
    tokenizer: Tokenizer
    train: Examples
    valid: Examples
    labels: list[str]
    multi_label: bool


@dataclass(frozen=True)
class FitResult:
    valid_logits: Floats
    # Writes the model to a new directory, with the calibration folded in.
    save: Callable[[Path, "Calibration"], None]
    metadata: Json
    # Whether the validation rows were fitted too.
    is_refitted: bool = False
    # The rows of `valid_logits`, if they are not the staged validation rows.
    valid: Examples | None = None
    # A sentence encoder's vectors, which are the output layer's input, for the staged training and validation rows.
    features: Floats | None = None
    # Whether the encoder has learned from the training rows.
    is_encoder_trained: bool = True
    # If each fold has its own encoder: the fold, and that encoder's `features`.
    fold_features: list[tuple["Fold", Floats]] = field(default_factory=list)
