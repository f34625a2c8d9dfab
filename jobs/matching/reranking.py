"""Score each query's candidates with a relevance model."""

import numpy as np
import pyarrow as pa

from sentmill.jobs.core.progress import ProgressReporter
from sentmill.jobs.corpus.index import sample_indices
from sentmill.jobs.corpus.search import Neighbors
from sentmill.jobs.inference.device import Device
from sentmill.jobs.inference.tokenization.texts import TextColumns
from sentmill.jobs.kinds.relevance.scorer import RelevanceScorer
from sentmill.jobs.matching.payloads import MatchRequest
from sentmill.jobs.matching.spec import RERANK_MODEL
from sentmill.jobs.scoring.entrypoints import load_model
from sentmill.jobs.scoring.precision import choose_precision, score_with_fallback
from sentmill.storage.records import Json, to_json


def rerank_candidates(
    request: MatchRequest,
    query_texts: pa.ChunkedArray,
    candidate_texts: pa.ChunkedArray,
    candidates: Neighbors,
    device: Device,
    progress: ProgressReporter,
) -> tuple[Neighbors, Json]:
    """Return `candidates` ordered by relevance, and the precision check. `candidate_texts` omits missing ones."""
    is_present = candidates.indices >= 0
    if not is_present.any():
        return candidates, {}
    pairs = TextColumns(query_texts.take(np.nonzero(is_present)[0]), candidate_texts)
    scorer = RelevanceScorer(request.spec.build_rerank_spec(), load_model(request.models[RERANK_MODEL], device), {})
    backend = scorer.model.backend
    check = request.rerank_checks.get(backend.hardware)
    if not check or check.precision not in backend.precisions:
        step_count = request.query_count // (request.stop - request.start)
        sample = pairs.take(np.random.default_rng(0).permutation(sample_indices(len(pairs), scorer.sample_rows)))
        text_bytes = sum(column.nbytes for column in pairs.columns)
        check = choose_precision(scorer, sample, step_count * len(pairs), step_count * text_bytes, progress)
    scores = np.full(is_present.shape, -np.inf, np.float32)
    # A pair that the model cannot read scores 0. Ties keep the order of the search.
    scores[is_present] = np.nan_to_num(score_with_fallback(scorer, pairs, check.precision, progress)[0]["score"])
    order = np.argsort(-scores, kind="stable")
    reranked = Neighbors(np.take_along_axis(candidates.indices, order, 1), np.take_along_axis(scores, order, 1))
    return reranked, {"rerank_checks": {backend.hardware: to_json(check)}}
