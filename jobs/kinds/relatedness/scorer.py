from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sentmill.jobs.inference.device import Precision
from sentmill.jobs.inference.engine import ProgressCallback
from sentmill.jobs.inference.model import Model
from sentmill.jobs.inference.pooling import sigmoid
from sentmill.jobs.inference.scripts import load_script_floors, select_text_floors
from sentmill.jobs.inference.similarity import load_floor, map_to_scale, score_embeddings
from sentmill.jobs.inference.tokenization.texts import Input, TextColumns
from sentmill.jobs.kinds.relatedness.head import RelatednessHead
from sentmill.jobs.kinds.relatedness.spec import RelatednessSpec, compares_embeddings, get_model_scale
from sentmill.jobs.scoring.scorer import RELATEDNESS_DIFFERENCE, AgreementMetric, Scorer, Scores, round_scores
from sentmill.jobs.scoring.spec import DEFAULT_ENCODER


class RelatednessScorer(Scorer[RelatednessSpec]):
    def __init__(self, spec: RelatednessSpec, model: Model, files: Mapping[str, Path]) -> None:
        super().__init__(spec, model, files)
        self._function, self._floor = model.model_config.similarity, 0.0
        self._script_floors: dict[str, float] = {}
        if "precomputed" in files:
            floors = {name: float(value) for name, value in np.load(files["precomputed"]).items()}
            self._floor, self._script_floors = floors.pop("floor"), floors
        elif "shard" in files:
            # The first release prepared this job, and its finished shards are on the uncalibrated cosine scale.
            self._function = "cosine"
        elif compares_embeddings(model.model_config):
            self._floor = load_floor(model)
            # The default encoder's documented score is 1 + 4 * cosine for every pair.
            if spec.model != DEFAULT_ENCODER:
                self._script_floors = load_script_floors(model, self._floor)

    def precompute_arrays(self) -> Mapping[str, NDArray[Any]]:
        if not compares_embeddings(self.model.model_config):
            return {}
        return {name: np.array(value) for name, value in ({"floor": self._floor} | self._script_floors).items()}

    @cached_property
    def _head(self) -> RelatednessHead:
        return RelatednessHead(self.model.model_config.directory)

    def score(self, inputs: Sequence[Input], precision: Precision, progress: ProgressCallback | None) -> Scores:
        model_config = self.model.model_config
        if model_config.is_classifier:
            outputs = self.model.run(inputs, precision, self.spec.long, progress=progress)
            logits = outputs.values[:, 0]
            score = logits if model_config.is_regression else map_to_scale(sigmoid(logits))
            if scale := get_model_scale(model_config):
                score = score.clip(*scale)
            return {"score": score, "truncated": outputs.truncated}
        texts = TextColumns.from_rows(inputs).stack_columns()
        outputs = self.model.run(texts, precision, self.spec.long, progress=progress)
        first, second = np.split(outputs.values, 2)
        if compares_embeddings(model_config):
            floors = select_text_floors(texts.columns[0], self._floor, self._script_floors)
            score = score_embeddings(first, second, self._function, np.minimum(*np.split(floors, 2)))
        else:
            score = self._head(first, second)
        return {"score": score, "truncated": np.logical_or(*np.split(outputs.truncated, 2))}

    def compare(self, scores: Scores, reference: Scores) -> list[AgreementMetric]:
        low, high = get_model_scale(self.model.model_config) or (1, 5)
        limit = RELATEDNESS_DIFFERENCE * (high - low) / 4  # The constant applies to the 1 to 5 scale.
        return [AgreementMetric("mean_difference", abs(scores["score"] - reference["score"]), at_most=limit)]

    def build_columns(self, scores: Scores) -> list[pa.Array]:
        return [pa.array(round_scores(scores["score"]))]
