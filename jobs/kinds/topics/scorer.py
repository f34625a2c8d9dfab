from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sentmill.jobs.data.shards import read_shard
from sentmill.jobs.inference.device import Precision
from sentmill.jobs.inference.engine import ProgressCallback
from sentmill.jobs.inference.model import Model, ModelOutputs
from sentmill.jobs.inference.novelty import compute_novelty
from sentmill.jobs.inference.pooling import sigmoid, softmax
from sentmill.jobs.inference.tokenization.texts import Input
from sentmill.jobs.inference.weights import Floats
from sentmill.jobs.kinds.topics.explanation import explain_topics
from sentmill.jobs.kinds.topics.matching import TopicMatcher
from sentmill.jobs.kinds.topics.spec import TopicsSpec
from sentmill.jobs.scoring.scorer import (
    CLOSE_COSINES,
    CLOSE_LOG_ODDS,
    PROBABILITY_DIFFERENCE,
    SAME_LABELS,
    AgreementMetric,
    Scorer,
    Scores,
    compute_log_odds,
    round_scores,
)

# Up to this many, repeated argmax is faster than sorting.
_MAX_ARGMAX_PASSES = 8
# The limit on the mean difference from fp32. Novelty is a quantile, which magnifies errors among ordinary rows.
_NOVELTY_DIFFERENCE = 0.05


class TopicScorer(Scorer[TopicsSpec]):
    sample_rows = 1000

    def __init__(self, spec: TopicsSpec, model: Model, files: Mapping[str, Path]) -> None:
        super().__init__(spec, model, files)
        self._matcher = None
        if "reference" in files:
            topics = read_shard(files["reference"]).to_pydict()
            vectors = np.load(files["precomputed"])["vectors"] if "precomputed" in files else None
            self._matcher = TopicMatcher(model, topics["topic"], topics["text"], vectors)
        self._names = self._matcher.names if self._matcher else model.model_config.labels
        self.close_margins = CLOSE_COSINES if self._matcher else CLOSE_LOG_ODDS
        self._multi_label = not self._matcher and model.model_config.is_multi_label
        # Without --top-k, a multi-label model lists every topic that reaches its threshold.
        self._lists_all = self._multi_label and spec.top_k is None
        self._top_k = len(self._names) if self._lists_all else min(spec.top_k or 1, len(self._names))
        model_thresholds = model.model_config.metadata.get("thresholds", 0.5) if self._lists_all else None
        if (min_score := spec.get_min_score(model.model_config)) is None:
            min_score = model_thresholds
        self._thresholds = None if min_score is None else np.broadcast_to(min_score, len(self._names))
        profile = spec.load_novelty_profile(model.model_config)
        self._novelty_layer = partial(compute_novelty, profile=profile) if profile else None

    def precompute_arrays(self) -> Mapping[str, NDArray[Any]]:
        return {"vectors": self._matcher.vectors} if self._matcher else {}

    def score(self, inputs: Sequence[Input], precision: Precision, progress: ProgressCallback | None) -> Scores:
        if not self._matcher:
            return self._classify(inputs, precision, progress)
        if self.spec.method == "words":
            outputs = self._matcher.score_by_words(inputs, precision, progress)
        else:
            outputs = self._matcher.score_by_sentence(inputs, precision, self.spec.long, progress)
        blocks = [self.build_scores(block) for block in outputs]
        return {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}

    def compare(self, scores: Scores, reference: Scores) -> list[AgreementMetric]:
        candidate, baseline = (
            np.where(variant["is_selected"], variant["ranked"], -1) for variant in (scores, reference)
        )
        if self._lists_all:
            candidate, baseline = np.sort(candidate), np.sort(baseline)
        difference = abs(scores["score"] - reference["score"]).max(1)
        metrics = [
            AgreementMetric("same_labels", (candidate == baseline).all(1), at_least=SAME_LABELS),
            AgreementMetric("mean_difference", difference, at_most=PROBABILITY_DIFFERENCE),
        ]
        if self.spec.novelty:
            difference = abs(scores["novelty"] - reference["novelty"])
            metrics.append(AgreementMetric("novelty_difference", difference, at_most=_NOVELTY_DIFFERENCE))
        return metrics

    def build_columns(self, scores: Scores) -> list[pa.Array]:
        return self._build_topic_columns(scores) + ([pa.array(scores["novelty"])] if self.spec.novelty else [])

    def explain(self, inputs: Sequence[Input], precision: Precision, progress: ProgressCallback) -> list[pa.Array]:
        if not self.spec.explain:
            return []
        return explain_topics(self.spec, self.model, self._matcher, inputs, precision, progress)

    def _build_topic_columns(self, scores: Scores) -> list[pa.Array]:
        keep_mask = scores["is_selected"]
        names = pa.array(self._names, pa.string())
        if not self.spec.returns_lists(self.model.model_config):
            return [
                names.take(pa.array(scores["ranked"][:, 0], mask=~keep_mask[:, 0])),
                pa.array(scores["score"][:, 0]),
            ]
        offsets = np.concatenate([[0], keep_mask.sum(1).cumsum()]).astype(np.int32)
        lists = (names.take(scores["ranked"][keep_mask]), pa.array(scores["score"][keep_mask]))
        return [pa.ListArray.from_arrays(offsets, values) for values in lists]

    def _classify(self, inputs: Sequence[Input], precision: Precision, progress: ProgressCallback | None) -> Scores:
        outputs = self.model.run(
            inputs, precision, self.spec.long, progress=progress, feature_layer=self._novelty_layer
        )
        probabilities = (sigmoid if self._multi_label else softmax)(outputs.values[:, : len(self._names)])
        scores = self.build_scores(ModelOutputs(probabilities, outputs.truncated))
        return scores | ({"novelty": round_scores(outputs.values[:, -1])} if self.spec.novelty else {})

    def build_scores(self, outputs: ModelOutputs) -> Scores:
        # Rank one extra topic, to compute the margin to the next best.
        ranked = _rank_columns(outputs.values, self._top_k + 1)
        top_scores = np.take_along_axis(outputs.values, ranked, 1)
        # An exact phrase match scores above 1, and is clipped to 1.
        rounded_scores = round_scores(np.minimum(top_scores[:, : self._top_k], 1))
        ranked = ranked[:, : self._top_k]
        with np.errstate(invalid="ignore"):
            gaps = -np.diff(top_scores if self._matcher else np.log(np.maximum(top_scores, 1e-30)))
        margins, keep_mask = [] if self._lists_all else [gaps], np.ones(ranked.shape, bool)
        if self._thresholds is not None:
            keep_mask = rounded_scores >= self._thresholds[ranked]
            to_margin_scale = np.asarray if self._matcher else compute_log_odds
            margins.append(abs(to_margin_scale(rounded_scores) - to_margin_scale(self._thresholds[ranked])))
        margin = np.concatenate(margins, 1).min(1, initial=np.inf)
        return {
            "score": rounded_scores,
            "ranked": ranked,
            "is_selected": keep_mask,
            "margin": margin,
            "truncated": outputs.truncated,
        } | ({"probabilities": outputs.values} if self.spec.allows_draft(self.model.model_config) else {})


def _rank_columns(scores: Floats, count: int) -> NDArray[np.int64]:
    """Return the column indices of each row's `count` highest scores, in descending order."""
    if count > min(_MAX_ARGMAX_PASSES, scores.shape[1]):
        return np.argsort(-scores, axis=1, kind="stable")[:, :count]
    remaining, ranked = scores.copy(), []
    for _ in range(count):
        ranked.append(remaining.argmax(1))
        remaining[np.arange(len(scores)), ranked[-1]] = -np.inf
    return np.stack(ranked, 1)
