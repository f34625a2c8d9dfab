from collections.abc import Sequence

import numpy as np

from sentmill.jobs.corpus.prompts import get_retrieval_prompts
from sentmill.jobs.corpus.scorer import UnitVectorScorer
from sentmill.jobs.inference.device import Precision
from sentmill.jobs.inference.engine import ProgressCallback
from sentmill.jobs.inference.tokenization.texts import Input
from sentmill.jobs.matching.spec import RetrievalSpec
from sentmill.jobs.scoring.scorer import AgreementMetric, Scores, get_scored_mask, select_rows


class RetrievalScorer(UnitVectorScorer):
    """Embeds with the query or the document prompt. A zero vector stands for a text that only its words can match."""

    spec: RetrievalSpec

    def score(self, inputs: Sequence[Input], precision: Precision, progress: ProgressCallback | None) -> Scores:
        if self.spec.method == "lexical":
            return {"score": np.zeros((len(inputs), 1), np.float32), "truncated": np.zeros(len(inputs), np.bool_)}
        prompt = get_retrieval_prompts(self.model.model_config)[self.spec.is_corpus]
        outputs = self.model.run(inputs, precision, self.spec.long, prompt, progress=progress)
        scores: Scores = {"score": outputs.values, "truncated": outputs.truncated}
        if self.spec.method == "hybrid" and precision == "fp32":  # At a lower precision, NaN may be an overflow.
            outputs.values[~get_scored_mask(scores)] = 0
        return scores

    def compare(self, scores: Scores, reference: Scores) -> list[AgreementMetric]:
        rows = np.flatnonzero(reference["score"].any(1))
        return super().compare(select_rows(scores, rows), select_rows(reference, rows))
