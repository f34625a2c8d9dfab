from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from sentmill.jobs.inference.device import Precision
from sentmill.jobs.inference.engine import ProgressCallback
from sentmill.jobs.inference.pooling import sigmoid, softmax
from sentmill.jobs.inference.tokenization.texts import Input
from sentmill.jobs.kinds.labels.spec import MarginSpec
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


class MarginScorer(Scorer[MarginSpec]):
    sample_rows = 1000
    close_margins = CLOSE_LOG_ODDS

    def score(self, inputs: Sequence[Input], precision: Precision, progress: ProgressCallback | None) -> Scores:
        model_config = self.model.model_config
        outputs = self.model.run(inputs, precision, self.spec.long, progress=progress)
        if model_config.is_multi_label:
            probabilities = sigmoid(outputs.values)
            margins = abs(outputs.values - compute_log_odds(model_config.metadata.get("thresholds", 0.5))).min(1)
            probability_margins = np.tanh(margins / 2)
        else:
            probabilities = softmax(outputs.values)
            second, first = np.partition(outputs.values, -2)[:, -2:].T
            margins = first - second
            probability_margins = probabilities.max(1) * -np.expm1(-margins)
        return {
            "score": round_scores(probabilities.max(1)),
            "label": probabilities.argmax(1),
            "margin": margins,
            "probability_margin": probability_margins.astype(np.float64),
            "truncated": outputs.truncated,
        }

    def compare(self, scores: Scores, reference: Scores) -> list[AgreementMetric]:
        difference = abs(scores["score"] - reference["score"])
        return [
            AgreementMetric("same_labels", scores["label"] == reference["label"], at_least=SAME_LABELS),
            AgreementMetric("mean_difference", difference, at_most=PROBABILITY_DIFFERENCE),
        ]

    def build_columns(self, scores: Scores) -> list[pa.Array]:
        topics = pa.array(self.model.model_config.labels, pa.string()).take(scores["label"])
        return [topics, pa.array(scores["score"]), pa.array(scores["probability_margin"])]
