from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa

from sentmill.jobs.corpus.scorer import EmbeddingScorer
from sentmill.jobs.inference.device import Precision
from sentmill.jobs.inference.engine import ProgressCallback
from sentmill.jobs.inference.tokenization.texts import Input, TextColumns
from sentmill.jobs.kinds.deduplication.encoding import CalibratedEncoder
from sentmill.jobs.kinds.deduplication.fingerprints import compute_signatures, hash_numbers, hash_texts
from sentmill.jobs.kinds.deduplication.spec import NUMBER_HASH, SIGNATURE, SIGNATURE_BYTES, TEXT_HASH
from sentmill.jobs.scoring.scorer import MEAN_COSINE, AgreementMetric, Scores


class FingerprintScorer(EmbeddingScorer):
    """Adds hashes to each vector. A text that the encoder cannot read is not rejected: its hashes still match."""

    @cached_property
    def _encoder(self) -> CalibratedEncoder:
        return CalibratedEncoder(self.model)

    def score(self, inputs: Sequence[Input], precision: Precision, progress: ProgressCallback | None) -> Scores:
        distinct, inverse = TextColumns.from_rows(inputs).deduplicate()
        outputs = self._encoder.encode(distinct, precision, self.spec.long, progress)
        texts = distinct.columns[0].to_pylist()
        scores: Scores = {
            "score": outputs.values,
            "truncated": outputs.truncated,
            TEXT_HASH: hash_texts(texts),
            NUMBER_HASH: hash_numbers(texts),
            SIGNATURE: compute_signatures(distinct.columns[0]),
        }
        return scores if inverse is None else {name: values[inverse] for name, values in scores.items()}

    def compare(self, scores: Scores, reference: Scores) -> list[AgreementMetric]:
        """Calibration magnifies the rounding errors of an encoder with a high floor, so compare after it."""
        cosines = 1 - np.square(scores["score"] - reference["score"]).sum(1) / 2  # Also 1 for two zero vectors.
        return [AgreementMetric("mean_cosine", self._encoder.calibrate(cosines), at_least=MEAN_COSINE)]

    def build_columns(self, scores: Scores) -> list[pa.Array]:
        text_hashes, number_hashes = pa.array(scores[TEXT_HASH]).cast(pa.string()), pa.array(scores[NUMBER_HASH])
        signatures = pa.array(scores[SIGNATURE].view(f"S{SIGNATURE_BYTES}")[:, 0], pa.binary(SIGNATURE_BYTES))
        return [*super().build_columns(scores), text_hashes, number_hashes, signatures]
