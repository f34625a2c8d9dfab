import re
from typing import Self

from pydantic import Field, model_validator

from sentmill.jobs.data.labeled_spec import LabelReferences, Positive
from sentmill.jobs.models.config import ModelConfig
from sentmill.jobs.scoring.spec import DEFAULT_ENCODER, ScoringSpec
from sentmill.jobs.training.spec import SupervisedSpec
from sentmill.storage.errors import InputError

NO_LABEL = "none"
_QUERY_COLUMN = re.compile(r"query|question|anchor", re.IGNORECASE)


class PairSpec(ScoringSpec):
    """Reads a query and a document from each row."""

    text_count = 2

    def order_texts(self, inferred: list[str]) -> list[str]:
        return sorted(inferred, key=lambda name: not _QUERY_COLUMN.search(name))


class EmbeddingTrainingSpec(SupervisedSpec):
    """Fine-tune a sentence encoder on pairs of texts that belong together, such as a query and its answer."""

    inputs_metavar = "PAIRS..."
    task = "embeddings"
    scoring = PairSpec

    model: str | None = Field(None, description=f"The encoder to start from. Default: {DEFAULT_ENCODER}.")
    label: LabelReferences = Field(
        [], description=f"A column that says which pairs match, or '{NO_LABEL}' if all do. Default: inferred."
    )
    max_length: int | None = Field(
        128, ge=8, description="Train on this many tokens of each text. The model keeps its own limit."
    )
    skip_baseline_check: bool = Field(False, description="Register the model even if it is worse than --model.")
    positive: Positive = None
    hard_negatives: int = Field(1, ge=0, le=8, description="Mined negatives that each pair adds to its batch.")

    @model_validator(mode="after")
    def _validate_negatives(self) -> Self:
        if self.batch_size == 1 and not self.hard_negatives:
            raise ValueError("With --batch-size 1 and --hard-negatives 0, a pair has no negative. Raise one of them.")
        return self

    @property
    def base(self) -> str:
        return self.model or DEFAULT_ENCODER

    def check_base(self, model_config: ModelConfig) -> None:
        if model_config.is_classifier:
            raise InputError(f"{self.base} is {model_config.description}. Choose a sentence encoder as --model.")
        if not model_config.is_transformer:
            raise InputError(f"{self.base} has no transformer to train. Choose another --model.")
        if model_config.is_encoder_decoder:
            raise InputError(
                f"{self.base} is an encoder-decoder, as T5 is. Choose an encoder, such as BERT, as --model."
            )
