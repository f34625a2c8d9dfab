"""The scorers that turn each text into a vector."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from sentmill.jobs.corpus.spec import VectorSpec
from sentmill.jobs.inference.device import Precision
from sentmill.jobs.inference.engine import ProgressCallback
from sentmill.jobs.inference.pooling import compute_cosines, normalize_vectors
from sentmill.jobs.inference.tokenization.texts import Input
from sentmill.jobs.scoring.scorer import MEAN_COSINE, AgreementMetric, Scorer, Scores


class EmbeddingScorer(Scorer[VectorSpec]):
    def score(self, inputs: Sequence[Input], precision: Precision, progress: ProgressCallback | None) -> Scores:
        outputs = self.model.run(inputs, precision, self.spec.long, self.spec.prompt, progress=progress)
        return {"score": outputs.values, "truncated": outputs.truncated}

    def compare(self, scores: Scores, reference: Scores) -> list[AgreementMetric]:
        return [
            AgreementMetric("mean_cosine", compute_cosines(scores["score"], reference["score"]), at_least=MEAN_COSINE)
        ]

    def build_columns(self, scores: Scores) -> list[pa.Array]:
        vectors = scores["score"]
        offsets = np.arange(len(vectors) + 1, dtype=np.int32) * vectors.shape[1]
        return [pa.ListArray.from_arrays(offsets, vectors.ravel())]


class UnitVectorScorer(EmbeddingScorer):
    def build_columns(self, scores: Scores) -> list[pa.Array]:
        return super().build_columns({"score": normalize_vectors(scores["score"])})
