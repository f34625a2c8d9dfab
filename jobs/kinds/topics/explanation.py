"""`score topics --explain`: the words that support each text's best topic."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sentmill.jobs.inference.device import Precision
from sentmill.jobs.inference.engine import ProgressCallback
from sentmill.jobs.inference.model import Model
from sentmill.jobs.inference.tokenization.texts import Input
from sentmill.jobs.kinds.topics.matching import TopicMatcher
from sentmill.jobs.kinds.topics.spec import TopicsSpec
from sentmill.jobs.scoring.explanation import choose_explanation_precision, explain_scores


def explain_topics(
    spec: TopicsSpec,
    model: Model,
    matcher: TopicMatcher | None,
    inputs: Sequence[Input],
    precision: Precision,
    progress: ProgressCallback,
) -> list[pa.Array]:
    """Return the `topic_words` column. Weights are in log-odds for a classifier, and in cosine with `matcher`."""
    precision = choose_explanation_precision(model, precision)

    def compute_scores(variants: list[Input], callback: ProgressCallback) -> NDArray[Any]:
        if not matcher:
            logits = model.run(variants, precision, spec.long, progress=callback).values
            return logits if model.model_config.is_multi_label else _compute_softmax_log_odds(logits)
        if spec.method == "words":
            blocks = matcher.score_by_words(variants, precision, callback)
        else:
            blocks = matcher.score_by_sentence(variants, precision, spec.long, callback)
        return np.concatenate([block.values for block in blocks])

    return explain_scores(inputs, spec.text_count, compute_scores, lambda scores: (int(scores.argmax()), 1), progress)


def _compute_softmax_log_odds(logits: NDArray[Any]) -> NDArray[Any]:
    """Return each logit minus the log-sum-exp of the others, which stays finite where a probability rounds to 1."""
    padded = np.pad(logits, ((0, 0), (1, 1)), constant_values=-np.inf)
    with np.errstate(invalid="ignore"):  # An unreadable variant has NaN logits.
        before, after = np.logaddexp.accumulate(padded, 1), np.logaddexp.accumulate(padded[:, ::-1], 1)[:, ::-1]
        return logits - np.logaddexp(before[:, :-2], after[:, 2:])
