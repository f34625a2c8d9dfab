import re

import pyarrow as pa
from pydantic import Field

from sentmill.jobs.models.config import ModelConfig
from sentmill.jobs.scoring.explanation_columns import EXPLANATION_OVERHEAD, WEIGHTED_WORDS
from sentmill.jobs.scoring.spec import ReportColumns, ScoringSpec
from sentmill.storage.errors import InputError

_QUERY_COLUMN = re.compile(r"query|question", re.IGNORECASE)
# Unambiguous positive labels, in lower case and without punctuation.
_POSITIVE_LABELS = {"label1", "1", "yes", "true", "relevant", "positive", "entailment", "equivalent", "duplicate"}


class RelevanceSpec(ScoringSpec):
    """Score how well each row's second text answers its first, from 0 to 1."""

    text_count = 2
    scorer = "sentmill.jobs.kinds.relevance.scorer:RelevanceScorer"
    report_columns = ReportColumns({"relevance": "relevance"}, ("relevant",), "Decisions")
    multilingual_hint = "Pass --model {cross_encoder}, or use `score relatedness` with {encoder}."

    model: str = Field("cross-encoder/ms-marco-MiniLM-L6-v2", description=ScoringSpec.model_fields["model"].description)
    threshold: float | None = Field(
        None, ge=0, le=1, description="The relevance from which a pair is relevant. Default: the model's own, or 0.5."
    )
    positive: str | None = Field(None, description="Which of the model's labels means relevant.")
    explain: bool = Field(False, description="Add each text's words that most support the decision. Many times slower.")

    def check_model(self, model_config: ModelConfig) -> None:
        if not model_config.is_classifier:
            raise self.create_wrong_model_error(
                model_config, "Use it with `score relatedness`, or choose a cross-encoder with --model."
            )
        if model_config.task in ("topics", "relatedness"):
            raise self.create_wrong_model_error(
                model_config, f"Use it with `score {model_config.task}`, or choose a cross-encoder with --model."
            )
        self.check_single_regression_output(model_config)
        # A saved activation marks a reranker: transformers sets problem_type for any model trained with one output.
        if model_config.is_regression and not model_config.activation:
            raise self.create_wrong_model_error(
                model_config, "It has problem_type=regression, so its output is not a logit: use `score relatedness`."
            )
        self.get_positive_label(model_config)

    def get_positive_label(self, model_config: ModelConfig) -> int:
        labels = model_config.labels
        formatted_labels = ", ".join(labels[:10]) + (", ..." if len(labels) > 10 else "")
        if self.positive is not None:
            if self.positive not in labels:
                raise InputError(
                    f"{self.model} has no label {self.positive!r}. Give --positive one of {formatted_labels}."
                )
            return labels.index(self.positive)
        positive_indices = [
            index for index, label in enumerate(labels) if re.sub(r"[\W_]", "", label.lower()) in _POSITIVE_LABELS
        ]
        if len(labels) > 2 or (len(labels) == 2 and len(positive_indices) != 1):
            raise self.create_wrong_model_error(
                model_config, f"Use `score topics`, or name the relevant label with --positive: {formatted_labels}."
            )
        return positive_indices[0] if positive_indices else 0

    def build_output_schema(self, model_config: ModelConfig) -> pa.Schema:
        explanation = dict.fromkeys(("first_words", "second_words") if self.explain else (), WEIGHTED_WORDS)
        return pa.schema({"relevance": pa.float64(), "relevant": pa.bool_()} | explanation)

    def get_quotation_overhead(self) -> int:
        return EXPLANATION_OVERHEAD if self.explain else 0

    def order_texts(self, inferred: list[str]) -> list[str]:
        """Put a column named like a query first, because the model is asymmetric."""
        return sorted(inferred, key=lambda name: not _QUERY_COLUMN.search(name))
