"""A classifier's draft: a fast model, fitted within a job, that scores the rows on which it has a large margin."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sentmill.jobs.core.progress import ProgressReporter
from sentmill.jobs.inference.device import Precision
from sentmill.jobs.inference.model import ModelOutputs
from sentmill.jobs.inference.tokenization.texts import TextColumns
from sentmill.jobs.inference.tokenization.windows import Windows
from sentmill.jobs.inference.weights import Floats, Weights
from sentmill.jobs.models.architectures import get_engine_architecture
from sentmill.jobs.scoring.draft_sizing import MIN_TRAINING_ROWS
from sentmill.jobs.scoring.ngram_classifier import NgramClassifier, count_tokens, fit_ngram_classifier
from sentmill.jobs.scoring.precision import measure_agreement, score_with_fallback
from sentmill.jobs.scoring.scorer import AgreementMetric, Scorer, Scores, get_scored_mask, select_rows
from sentmill.storage.records import Json

# The check requires two standard errors. The threshold leaves more, because its own estimate has an error too.
_THRESHOLD_STANDARD_ERRORS = 5
_THRESHOLD_CANDIDATE_COUNT = 100
# The validation rows say little about a text that is longer than this fraction of them.
_MAX_LENGTH_QUANTILE = 0.99
_MIN_DRAFTED_FRACTION = 0.05


@dataclass(frozen=True)
class Draft:
    classifier: NgramClassifier
    # The draft scores a row that has at least this margin and at most this many tokens.
    min_margin: float
    max_token_count: int
    # The full model's outputs for the sample, so that no shard computes them again.
    sample_texts: pa.Array
    sample_outputs: ModelOutputs

    def save(self, path: Path) -> None:
        _, offsets, data = self.sample_texts.buffers()
        arrays = vars(self.classifier) | vars(self.sample_outputs)
        arrays |= {"min_margin": self.min_margin, "max_token_count": self.max_token_count}
        arrays |= {"text_offsets": np.frombuffer(offsets, np.uint8), "text_data": np.frombuffer(data, np.uint8)}
        with path.open("wb") as file:
            np.savez(file, allow_pickle=False, **arrays)

    @staticmethod
    def load(path: Path) -> "Draft":
        with np.load(path) as file:
            arrays = dict(file)
        outputs = ModelOutputs(arrays.pop("values"), arrays.pop("truncated"))
        buffers = (pa.py_buffer(arrays.pop(name)) for name in ("text_offsets", "text_data"))
        texts = pa.LargeStringArray.from_buffers(len(outputs.values), *buffers)
        limits = float(arrays.pop("min_margin")), int(arrays.pop("max_token_count"))
        return Draft(NgramClassifier(**arrays), *limits, texts, outputs)


def fit_draft(
    scorer: Scorer[Any],
    sample: TextColumns,
    check_sample: TextColumns,
    reference: Scores,
    precision: Precision,
    progress: ProgressReporter,
) -> Draft | None:
    """Return a draft fitted on the distinct texts of `sample` that are not in `check_sample`, or None if they are few.

    `reference` holds the fp32 scores of `check_sample`. They are only stored, for the shards to reuse.
    """
    texts = pc.unique(sample.columns[0])
    texts = texts.filter(pc.invert(pc.is_in(texts, check_sample.columns[0])))
    if len(texts) < MIN_TRAINING_ROWS:
        return None
    scores, _ = score_with_fallback(scorer, TextColumns(texts), precision, progress, watchdog=progress)
    has_score = get_scored_mask(scores)
    if has_score.sum() < MIN_TRAINING_ROWS:
        return None
    texts, scores = texts.filter(has_score), select_rows(scores, has_score)
    windows = _build_windows(scorer, TextColumns(texts))
    model_config = scorer.model.model_config
    classifier, held_out_probabilities = fit_ngram_classifier(
        windows, _read_embeddings(scorer), scores["probabilities"], model_config.is_multi_label, progress.send_heartbeat
    )
    held_out_scores = scorer.build_scores(ModelOutputs(held_out_probabilities, windows.truncated))
    outputs = (np.concatenate([scores[name], reference[name]]) for name in ("probabilities", "truncated"))
    return Draft(
        classifier,
        choose_min_margin(scorer, held_out_scores, scores),
        int(np.quantile(count_tokens(windows), _MAX_LENGTH_QUANTILE, method="higher")),
        pa.concat_arrays([texts, check_sample.columns[0]]),
        ModelOutputs(*outputs),
    )


def choose_min_margin(scorer: Scorer[Any], draft_scores: Scores, full_scores: Scores) -> float:
    """Return the lowest margin from which `draft_scores` can replace `full_scores`, or infinity if there is none.

    Each limit must also hold with all labels weighted equally. Otherwise a draft could omit a rare label altogether.
    """
    margins = draft_scores["margin"]
    metrics = scorer.compare(draft_scores, full_scores)
    exact_metrics = scorer.compare(full_scores, full_scores)
    _, labels, label_counts = np.unique(full_scores["probabilities"].argmax(1), return_inverse=True, return_counts=True)

    def is_within_limit(metric: AgreementMetric, values: NDArray[Any]) -> bool:
        error_margin = _THRESHOLD_STANDARD_ERRORS * values.std() / np.sqrt(scorer.sample_rows)
        macro_mean = np.average(values, weights=1 / label_counts[labels])
        means = (values.mean() - error_margin, values.mean() + error_margin, macro_mean)
        return bool(metric.at_least <= min(means) and max(means) <= metric.at_most)

    selected = np.inf
    fractions = np.linspace(1 - _MIN_DRAFTED_FRACTION, 0, _THRESHOLD_CANDIDATE_COUNT)
    for min_margin in np.quantile(margins, fractions, method="lower"):
        if not all(
            is_within_limit(metric, np.where(margins >= min_margin, metric.values, exact.values))
            for metric, exact in zip(metrics, exact_metrics, strict=True)
        ):
            break
        selected = float(min_margin)
    return selected


def check_draft(
    scorer: Scorer[Any],
    draft: Draft,
    check_sample: TextColumns,
    reference: Scores,
    precision: Precision,
    progress: ProgressReporter,
) -> Json:
    """Return the agreement of `draft` and `precision` together with `reference`, the fp32 scores of `check_sample`."""
    outputs, is_drafted = _run_draft(scorer, draft, check_sample)
    if not is_drafted.any():
        return {"drafted": 0.0, "agrees": False}
    scores, _ = _score_remaining_rows(scorer, check_sample, outputs, ~is_drafted, precision, progress)
    return measure_agreement(scorer, scores, reference) | {"drafted": round(float(is_drafted.mean()), 4)}


def score_with_draft(
    scorer: Scorer[Any],
    draft: Draft,
    texts: TextColumns,
    precision: Precision,
    draft_agrees: bool,
    progress: ProgressReporter,
) -> tuple[Scores, int, int]:
    """Return the scores, the number of rows rescored at a higher precision, and the number that the draft scored.

    The rows of the draft's sample get the full model's stored outputs, even if `draft_agrees` is false.
    """
    sample_indices = pc.index_in(texts.columns[0], draft.sample_texts).fill_null(-1).to_numpy()
    is_sampled = sample_indices >= 0
    outputs = ModelOutputs(draft.sample_outputs.values[sample_indices], draft.sample_outputs.truncated[sample_indices])
    is_drafted = np.zeros(len(texts), bool)
    if draft_agrees:
        draft_outputs, is_drafted = _run_draft(scorer, draft, texts)
        is_drafted &= ~is_sampled
        outputs.values[is_drafted] = draft_outputs.values[is_drafted]
        outputs.truncated[is_drafted] = draft_outputs.truncated[is_drafted]
    is_remaining = ~(is_sampled | is_drafted)
    return *_score_remaining_rows(scorer, texts, outputs, is_remaining, precision, progress), int(is_drafted.sum())


def _run_draft(scorer: Scorer[Any], draft: Draft, texts: TextColumns) -> tuple[ModelOutputs, NDArray[np.bool_]]:
    """Return the draft's outputs for all `texts`, and the mask of those that it may score."""
    windows = _build_windows(scorer, texts)
    is_multi_label = scorer.model.model_config.is_multi_label
    probabilities = draft.classifier.predict_probabilities(windows, _read_embeddings(scorer), is_multi_label)
    outputs, token_counts = ModelOutputs(probabilities, windows.truncated), count_tokens(windows)
    has_margin = scorer.build_scores(outputs)["margin"] >= draft.min_margin
    return outputs, has_margin & (token_counts > 0) & (token_counts <= draft.max_token_count)


def _score_remaining_rows(
    scorer: Scorer[Any],
    texts: TextColumns,
    outputs: ModelOutputs,
    is_remaining: NDArray[np.bool_],
    precision: Precision,
    progress: ProgressReporter,
) -> tuple[Scores, int]:
    """Return the scores of `outputs`, with the full model's for `is_remaining`, and the number of rescored rows."""
    scores, rescored_count = scorer.build_scores(outputs), 0
    if len(indices := np.flatnonzero(is_remaining)):
        full_scores, rescored_count = score_with_fallback(scorer, texts.take(indices), precision, progress, progress)
        for name, values in full_scores.items():
            scores[name][indices] = values
    return scores, rescored_count


def _build_windows(scorer: Scorer[Any], texts: Sequence[tuple[str, ...]]) -> Windows:
    model = scorer.model
    return model.tokenizer.build_windows(texts, scorer.spec.long, model.model_config.get_prompt(None))


def _read_embeddings(scorer: Scorer[Any]) -> Floats:
    """Return the model's token embeddings, or a matrix without columns if its architecture is unknown."""
    model_config = scorer.model.model_config
    if architecture := get_engine_architecture(model_config):
        weights = Weights(model_config.network.directory, architecture.prefix)
        for name in ("embeddings.word_embeddings.weight", "embeddings.tok_embeddings.weight"):
            if name in weights:
                return weights[name]
    return np.zeros((scorer.model.tokenizer.backend.get_vocab_size(), 0), np.float32)
