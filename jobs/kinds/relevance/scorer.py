from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sentmill.jobs.inference.device import Precision
from sentmill.jobs.inference.engine import ProgressCallback
from sentmill.jobs.inference.pooling import Layer, load_vector_layers, sigmoid
from sentmill.jobs.inference.tokenization.texts import Input
from sentmill.jobs.inference.weights import Floats
from sentmill.jobs.kinds.relevance.pair_head import run_pair_head
from sentmill.jobs.kinds.relevance.spec import RelevanceSpec
from sentmill.jobs.scoring.explanation import choose_explanation_precision, explain_scores
from sentmill.jobs.scoring.scorer import (
    CLOSE_LOG_ODDS,
    PROBABILITY_DIFFERENCE,
    SAME_LABELS,
    AgreementMetric,
    Scorer,
    Scores,
    compute_log_odds,
    round_scores,
)


class RelevanceScorer(Scorer[RelevanceSpec]):
    sample_rows = 1000
    close_margins = CLOSE_LOG_ODDS

    @cached_property
    def _layers(self) -> list[Layer]:
        return load_vector_layers(self.model.model_config.modules)

    @cached_property
    def _threshold(self) -> float:
        [model_threshold] = self.model.model_config.metadata.get("thresholds", [0.5])
        return model_threshold if self.spec.threshold is None else self.spec.threshold

    def score(self, inputs: Sequence[Input], precision: Precision, progress: ProgressCallback | None) -> Scores:
        log_odds, truncated = self._compute_log_odds(inputs, precision, progress)
        relevance = round_scores(sigmoid(log_odds))
        margin = abs(log_odds - compute_log_odds(self._threshold))
        return {"score": relevance, "relevant": relevance >= self._threshold, "margin": margin, "truncated": truncated}

    def compare(self, scores: Scores, reference: Scores) -> list[AgreementMetric]:
        label_matches = scores["relevant"] == reference["relevant"]
        return [
            AgreementMetric("same_labels", label_matches, at_least=SAME_LABELS),
            AgreementMetric(
                "same_among_relevant", label_matches[scores["relevant"] | reference["relevant"]], at_least=SAME_LABELS
            ),
            AgreementMetric(
                "mean_difference", abs(scores["score"] - reference["score"]), at_most=PROBABILITY_DIFFERENCE
            ),
        ]

    def build_columns(self, scores: Scores) -> list[pa.Array]:
        return [pa.array(scores["score"]), pa.array(scores["relevant"])]

    def explain(self, inputs: Sequence[Input], precision: Precision, progress: ProgressCallback) -> list[pa.Array]:
        if not self.spec.explain:
            return []
        precision, threshold = choose_explanation_precision(self.model, precision), compute_log_odds(self._threshold)
        return explain_scores(
            inputs,
            self.spec.text_count,
            lambda pairs, callback: self._compute_log_odds(pairs, precision, callback)[0][:, None],
            lambda log_odds: (0, 1 if log_odds[0] >= threshold else -1),
            progress,
        )

    def _compute_log_odds(
        self, inputs: Sequence[Input], precision: Precision, progress: ProgressCallback | None
    ) -> tuple[Floats, NDArray[np.bool_]]:
        model_config = self.model.model_config
        positive = self.spec.get_positive_label(model_config)

        def to_log_odds(logits: Floats) -> Floats:
            if logits.shape[1] == 1 or model_config.is_multi_label:
                return logits[:, positive]
            return logits[:, positive] - np.logaddexp.reduce(np.delete(logits, positive, 1), axis=1)

        def score_windows(values: Floats) -> Floats:
            """`values` are the network's outputs, before any modules that follow pooling."""
            for layer in self._layers:
                values = layer(values)
            return to_log_odds(values)

        if model_config.has_pair_head:
            outputs = run_pair_head(self.model, inputs, precision, self.spec.long, progress)
        else:  # A long passage is as relevant as its best window.
            outputs = self.model.run(inputs, precision, self.spec.long, best_window=score_windows, progress=progress)
        return to_log_odds(outputs.values), outputs.truncated
