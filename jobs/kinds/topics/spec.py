import math
import os
from pathlib import Path
from typing import Literal, Self

import pyarrow as pa
from pydantic import Field, field_validator, model_validator

from sentmill.jobs.core.spec import Fraction
from sentmill.jobs.kinds.topics.catalog import get_topics_file, read_topics
from sentmill.jobs.models.config import ModelConfig
from sentmill.jobs.models.validation_profile import (
    MIN_ROWS_FOR_ACCURACY,
    MIN_ROWS_FOR_NOVELTY,
    ValidationProfile,
    choose_min_score,
)
from sentmill.jobs.scoring.explanation_columns import EXPLANATION_OVERHEAD, WEIGHTED_WORDS
from sentmill.jobs.scoring.spec import DEFAULT_ENCODER, ReportColumns, ScoringSpec
from sentmill.storage.errors import InputError

# The time to fit a draft, and its size, are proportional to the label count.
_MAX_DRAFT_LABELS = 256


class TopicsSpec(ScoringSpec):
    """Give each text its topic, from your own list or by a classifier."""

    text_count = 1
    scorer = "sentmill.jobs.kinds.topics.scorer:TopicScorer"
    report_columns = ReportColumns(
        {"topic_score": "topic score", "topic_scores": "best topic score"}, ("topic", "topics"), "Topics"
    )

    long: Literal["cut", "chunks"] = Field("chunks", description=ScoringSpec.model_fields["long"].description)
    topics: str | None = Field(None, description="Names as a,b,c, or a file of topic,text rows. Needs no training.")
    method: Literal["sentence", "words"] = Field(
        "sentence", description="With --topics: compare the whole text, or its best word, with each topic."
    )
    top_k: int | None = Field(None, ge=1, description="List the K best topics, in `topics` and `topic_scores`.")
    min_score: float | None = Field(None, ge=-1, le=1, description="Leave out topics that score below this.")
    accuracy: Fraction | None = Field(
        None, description="Leave `topic` empty where the model is too unsure for this accuracy, as 0.95 or 95%."
    )
    novelty: bool = Field(False, description="Add `novelty`, from 0 to 1: high for a text unlike the training rows.")
    explain: bool = Field(False, description="Add the words that most support the best topic. Many times slower.")
    draft: bool = Field(True, description="In a large job, let a fast approximation of a classifier score easy rows.")

    @field_validator("topics")
    @classmethod
    def _make_file_absolute(cls, topics: str | None) -> str | None:
        """A resumed job may be staged from another working directory."""
        path = get_topics_file(topics) if topics else None
        return str(path.absolute()) if path else topics

    @model_validator(mode="after")
    def _validate_profile_options(self) -> Self:
        if self.topics is not None and (self.accuracy is not None or self.novelty):
            raise ValueError(
                f"{'--novelty' if self.novelty else '--accuracy'} needs the held-out rows of a model from `train "
                "topics`. With --topics, use --min-score: a low topic_score means that no topic fits."
            )
        if self.accuracy in (0, 1):
            raise ValueError("--accuracy must be above 0 and below 1, such as 0.95.")
        if self.accuracy is not None and (self.min_score is not None or self.top_k is not None):
            option = "--top-k" if self.min_score is None else "--min-score"
            raise ValueError(f"--accuracy sets the minimum score of a single topic. Leave out {option}.")
        return self

    def check_model(self, model_config: ModelConfig) -> None:
        self.check_single_regression_output(model_config)
        if self.topics is not None:
            if model_config.is_classifier:
                raise self.create_wrong_model_error(
                    model_config, "--topics needs a sentence encoder: leave out --topics or --model."
                )
            if model_config.similarity != "cosine":
                raise self.create_wrong_model_error(
                    model_config,
                    f"It declares similarity_fn_name={model_config.similarity!r}, and --topics compares by cosine. "
                    "Use it with `train topics --frozen`, or choose another --model.",
                )
        elif self.model == DEFAULT_ENCODER:
            raise InputError("Name the topics with --topics a,b,c or --topics FILE, or a classifier with --model.")
        elif not model_config.is_classifier:
            raise self.create_wrong_model_error(model_config, "It has no topics of its own: list them with --topics.")
        elif model_config.task == "relevance" or (len(model_config.labels) == 1 and not model_config.is_multi_label):
            raise self.create_wrong_model_error(
                model_config, f"It scores pairs, not topics: use `score {model_config.task or 'relevance'}`."
            )
        elif self.method == "words":
            raise InputError("--method words works with --topics, not with a classifier. Leave it out.")
        if self.accuracy is not None and model_config.is_multi_label:
            raise InputError(
                f"--accuracy needs one topic for each text, and {self.model} is a multi-label model. "
                "Use --min-score, or the model's own thresholds."
            )
        if model_config.directory != Path(os.devnull):  # A model that is still in training is checked by the scorer.
            ValidationProfile.load(model_config.directory)  # Every job reads it in its last step.
            self.get_min_score(model_config)
            self.load_novelty_profile(model_config)

    def get_min_score(self, model_config: ModelConfig) -> float | None:
        """Return `min_score`, or the threshold for `accuracy`. Raise `InputError` if the model has none for it."""
        if self.accuracy is None:
            return self.min_score
        hint = f"run `sentmill evaluate {self.model} FILE` on labeled rows, and pass one of its scores as --min-score."
        profile = self._load_profile(model_config, "--accuracy", f"Train it again, or {hint}")
        if not len(profile.promised_accuracies):
            raise InputError(
                f"--accuracy needs {MIN_ROWS_FOR_ACCURACY} or more labeled held-out rows, which {self.model} lacks. "
                f"Train with more rows, --valid or a larger --valid-share, or {hint}"
            )
        if (min_score := choose_min_score(profile.confidences, profile.promised_accuracies, self.accuracy)) is None:
            highest = math.floor(profile.promised_accuracies.max() * 1000) / 1000
            raise InputError(
                f"No threshold gives {self.model} an --accuracy of {self.accuracy:g}: its {len(profile.topics):,} "
                f"held-out rows support at most {highest:g}. Lower --accuracy, or train with more or cleaner labels."
            )
        return min_score

    def load_novelty_profile(self, model_config: ModelConfig) -> ValidationProfile | None:
        """Return the profile if `novelty` is set. Raise `InputError` if the model cannot give a novelty."""
        if not self.novelty:
            return None
        profile = self._load_profile(model_config, "--novelty", "Train it again.")
        if len(profile.distances) < MIN_ROWS_FOR_NOVELTY:
            raise InputError(
                f"--novelty needs {MIN_ROWS_FOR_NOVELTY} or more held-out rows for its scale, and {self.model} has "
                f"{len(profile.distances)}. Train with more rows, --valid or a larger --valid-share."
            )
        return profile

    def _load_profile(self, model_config: ModelConfig, option: str, hint: str) -> ValidationProfile:
        if profile := ValidationProfile.load(model_config.directory):
            return profile
        origin = "was stored without them by an earlier release" if model_config.task else "is not from `train topics`"
        raise InputError(f"{option} needs statistics of held-out rows, and {self.model} {origin}. {hint}")

    def allows_draft(self, model_config: ModelConfig) -> bool:
        # A draft has no features to compute a novelty from, and is often confident about an unfamiliar text.
        is_supported = model_config.is_classifier and model_config.is_transformer and not self.novelty
        is_supported &= not self.explain  # The words explain the topic of the model, not that of its draft.
        return (
            self.draft and self.precision == "auto" and is_supported and len(model_config.labels) <= _MAX_DRAFT_LABELS
        )

    def returns_lists(self, model_config: ModelConfig) -> bool:
        return self.top_k is not None or (model_config.is_classifier and model_config.is_multi_label)

    def build_output_schema(self, model_config: ModelConfig) -> pa.Schema:
        columns = {"topic": pa.string(), "topic_score": pa.float64()}
        if self.returns_lists(model_config):
            columns = {"topics": pa.list_(pa.string()), "topic_scores": pa.list_(pa.float64())}
        columns |= {"novelty": pa.float64()} if self.novelty else {}
        return pa.schema(columns | ({"topic_words": WEIGHTED_WORDS} if self.explain else {}))

    def get_quotation_overhead(self) -> int:
        return EXPLANATION_OVERHEAD if self.explain else 0

    def get_longest_added_cells(self, model_config: ModelConfig) -> pa.Table:
        reference = self.build_reference_table()
        names = set(model_config.labels if reference is None else reference["topic"].to_pylist())
        longest = sorted(names, key=len, reverse=True)[: self.top_k or 1]
        if self.returns_lists(model_config):
            return pa.table({"topics": [longest], "topic_scores": [[-0.1234] * len(longest)]})
        return pa.table({"topic": longest})

    def list_other_inputs(self) -> list[Path]:
        path = get_topics_file(self.topics) if self.topics else None
        return [path] if path else []

    def build_reference_table(self) -> pa.Table | None:
        return None if self.topics is None else read_topics(self.topics)
