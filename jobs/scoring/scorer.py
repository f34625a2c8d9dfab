"""The scorer interface that each job kind implements. It runs in the child process."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sentmill.jobs.inference.device import Precision
from sentmill.jobs.inference.engine import ProgressCallback
from sentmill.jobs.inference.model import Model, ModelOutputs
from sentmill.jobs.inference.tokenization.texts import Input
from sentmill.jobs.scoring.spec import ScoringSpec

# Arrays with one entry for each row. Always `score` (NaN where the model gave none) and `truncated`.
# Scorers that decide a label add `margin`: how far the scores are from a different decision.
Scores = dict[str, NDArray[Any]]
Spec = TypeVar("Spec", bound=ScoringSpec)

MEAN_COSINE = 0.997
RELATEDNESS_DIFFERENCE = 0.03
PROBABILITY_DIFFERENCE = 0.02
SAME_LABELS = 0.99

# A row with a smaller margin than this is rescored at the next higher precision.
CLOSE_LOG_ODDS: Mapping[Precision, float] = {"int8": 0.6, "half": 0.08}
CLOSE_COSINES: Mapping[Precision, float] = {"int8": 0.015, "half": 0.0015}


@dataclass(frozen=True)
class AgreementMetric:
    """A metric of agreement with fp32: per-row `values`, and the bounds on their mean."""

    name: str
    values: NDArray[Any]
    at_least: float = -np.inf
    at_most: float = np.inf

    @property
    def mean(self) -> float:
        return float(self.values.mean(dtype=np.float64))

    @property
    def is_within_limit(self) -> bool:
        """Whether the mean is within the bounds by two standard errors, to allow for sampling error."""
        error_margin = 2 * float(self.values.std(dtype=np.float64)) / np.sqrt(len(self.values))
        return bool(self.at_least <= self.mean - error_margin and self.mean + error_margin <= self.at_most)


class Scorer(Generic[Spec]):
    # The maximum sample size of the agreement check. A label agreement rate needs more rows than a mean.
    sample_rows: ClassVar[int] = 256
    close_margins: Mapping[Precision, float] = {}

    def __init__(self, spec: Spec, model: Model, files: Mapping[str, Path]) -> None:
        """`files` holds the spec's `reference` table, if any, and after the first step what it `precomputed`."""
        self.spec = spec
        self.model = model

    def precompute_arrays(self) -> Mapping[str, NDArray[Any]]:
        """Return the arrays that are computed once per job and passed to all its shards."""
        return {}

    def score(self, inputs: Sequence[Input], precision: Precision, progress: ProgressCallback | None) -> Scores:
        raise NotImplementedError

    def build_scores(self, outputs: ModelOutputs) -> Scores:
        """Return the scores for a classifier's probabilities. Required if the spec allows a draft.

        They must include `margin` and, as `probabilities`, `outputs.values`. So must the result of `score`.
        """
        raise NotImplementedError

    def compare(self, scores: Scores, reference: Scores) -> list[AgreementMetric]:
        raise NotImplementedError

    def build_columns(self, scores: Scores) -> list[pa.Array]:
        """Return the output columns, in the order of the spec's output schema."""
        raise NotImplementedError

    def explain(self, inputs: Sequence[Input], precision: Precision, progress: ProgressCallback) -> list[pa.Array]:
        """Return the trailing explanation columns, which the agreement check does not need."""
        return []


def round_scores(values: NDArray[Any]) -> NDArray[np.float64]:
    """Round `values` to six decimals, the precision of float32."""
    return values.astype(np.float64).round(6)


def compute_log_odds(probabilities: Any) -> NDArray[np.float64]:
    """Return the logits of `probabilities`. Margins use logits, where rounding error is roughly uniform."""
    clipped = np.clip(np.asarray(probabilities, np.float64), 1e-7, 1 - 1e-7)
    return np.log(clipped / (1 - clipped))


def get_scored_mask(scores: Scores) -> NDArray[np.bool_]:
    values = scores["score"]
    # A sum is finite only if all its terms are, and needs no temporary matrix.
    return np.isfinite(np.einsum("ij->i", values) if values.ndim > 1 else values)


def select_rows(scores: Scores, rows: NDArray[Any]) -> Scores:
    return {name: values[rows] for name, values in scores.items()}
