"""Select a precision that agrees with fp32, and rescore low-margin rows at a higher precision."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sentmill.jobs.core.progress import ProgressReporter
from sentmill.jobs.inference.device import Precision
from sentmill.jobs.inference.engine import ProgressCallback
from sentmill.jobs.inference.tokenization.texts import Input, TextColumns
from sentmill.jobs.scoring.payloads import PrecisionCheck
from sentmill.jobs.scoring.scorer import Scorer, Scores, get_scored_mask, select_rows
from sentmill.storage.records import Json

_PRECISION_ORDER: tuple[Precision, ...] = ("int8", "half", "fp32")
# Below these, checking a faster engine would cost more than the engine saves.
_MIN_SAMPLE_ROWS = 50
_MIN_CHARACTERS = 100_000
_ROWS_PER_SAMPLED_ROW = 4
# Above this fraction of rescored rows, starting at the higher precision is faster.
_MAX_RESCORED_FRACTION = 0.35


def score_with_fallback(
    scorer: Scorer[Any],
    inputs: Sequence[Input],
    precision: Precision,
    progress: ProgressCallback | None = None,
    watchdog: ProgressReporter | None = None,
) -> tuple[Scores, int]:
    """Return the scores, and the number of rows rescored because of a low margin or an overflow."""
    scores = _score(scorer, inputs, precision, progress, watchdog)
    if precision == "fp32":
        return scores, 0
    rescore_mask: NDArray[np.bool_] = ~get_scored_mask(scores)
    if "margin" in scores:
        rescore_mask |= scores["margin"] < scorer.close_margins[precision]
    rows = np.flatnonzero(rescore_mask)
    if len(rows):
        higher_precision = _list_available_precisions(scorer, precision)[1]
        rescored, _ = score_with_fallback(
            scorer, TextColumns.from_rows(inputs).take(rows), higher_precision, watchdog=watchdog
        )
        for name, values in rescored.items():
            scores[name][rows] = values
    return scores, len(rows)


def choose_precision(
    scorer: Scorer[Any],
    sample: Sequence[Input],
    rows: int,
    characters: int,
    watchdog: ProgressReporter | None = None,
    reference: Scores | None = None,
) -> PrecisionCheck:
    """Return the `precision` for a job on this hardware, with the measured `agreement` of each candidate.

    `reference` holds the fp32 scores of `sample`, if the caller has them.
    """
    requested = scorer.spec.precision
    candidates = list_candidate_precisions(scorer)
    sample = sample[: scorer.sample_rows]
    if requested == "auto":
        sample = sample[: rows // _ROWS_PER_SAMPLED_ROW]
        if len(sample) < _MIN_SAMPLE_ROWS or characters < _MIN_CHARACTERS:
            sample = []
    agreement: Json = {}
    selected: Precision = "fp32"
    if sample and len(candidates) > 1:
        if reference is None:
            reference = _score(scorer, sample, "fp32", None, watchdog)
        reference = select_rows(reference, np.arange(len(sample)))
        for precision in candidates[:-1] if get_scored_mask(reference).any() else ():
            scores, rescored_count = score_with_fallback(scorer, sample, precision, watchdog=watchdog)
            result = measure_agreement(scorer, scores, reference) | {"rescored": round(rescored_count / len(sample), 4)}
            agreement[_get_engine_name(scorer, precision)] = result
            if requested != "auto" or (result["agrees"] and result["rescored"] <= _MAX_RESCORED_FRACTION):
                selected = precision
                break
    return PrecisionCheck(selected, _get_engine_name(scorer, selected), agreement)


def list_candidate_precisions(scorer: Scorer[Any]) -> list[Precision]:
    """Return every precision that the job may use."""
    return _list_available_precisions(
        scorer, _PRECISION_ORDER[0] if scorer.spec.precision == "auto" else scorer.spec.precision
    )


def measure_agreement(scorer: Scorer[Any], scores: Scores, reference: Scores) -> dict[str, Any]:
    """Return each metric's mean over the `rows` that `reference` has scores for, and whether all meet their limits."""
    mask = get_scored_mask(reference)
    metrics = scorer.compare(select_rows(scores, mask), select_rows(reference, mask)) if mask.any() else []
    metrics = [metric for metric in metrics if len(metric.values)]
    is_within_limits = all(metric.is_within_limit for metric in metrics)
    means = {metric.name: round(metric.mean, 6) for metric in metrics}
    return means | {"rows": int(mask.sum()), "agrees": is_within_limits}


def _score(
    scorer: Scorer[Any],
    inputs: Sequence[Input],
    precision: Precision,
    progress: ProgressCallback | None,
    watchdog: ProgressReporter | None,
) -> Scores:
    """Return the scores of `inputs`. With `watchdog`, the supervisor uses the short hang timeout."""
    if watchdog is None:
        return scorer.score(inputs, precision, progress)
    scorer.model.backend.engine(precision)  # Loading may be slow, and sends no heartbeats.
    with watchdog.enable_watchdog():
        return scorer.score(inputs, precision, progress or (lambda _: watchdog.send_heartbeat()))


def _list_available_precisions(scorer: Scorer[Any], lowest: Precision) -> list[Precision]:
    return [
        precision
        for precision in _PRECISION_ORDER[_PRECISION_ORDER.index(lowest) :]
        if precision in scorer.model.backend.precisions
    ]


def _get_engine_name(scorer: Scorer[Any], precision: Precision) -> str:
    return scorer.model.backend.engine(precision).name
