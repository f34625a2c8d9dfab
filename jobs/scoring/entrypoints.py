"""Scoring functions that run in the child process on local files. Models stay loaded between calls."""

import time
from functools import lru_cache
from pkgutil import resolve_name
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike, NDArray

from sentmill.jobs.core.calls import LocalModel
from sentmill.jobs.core.progress import ProgressReporter, RowStarted
from sentmill.jobs.data import shards
from sentmill.jobs.inference.device import Device
from sentmill.jobs.inference.model import Model
from sentmill.jobs.inference.tokenization.texts import Input, TextColumns
from sentmill.jobs.scoring.drafts import Draft, check_draft, fit_draft, score_with_draft
from sentmill.jobs.scoring.payloads import (
    PREPARE,
    REUSED_ROW,
    SCORE_SHARD,
    TRY_ROWS,
    PrecisionCheck,
    ScoringRequest,
    ScoringResult,
)
from sentmill.jobs.scoring.precision import choose_precision, list_candidate_precisions, score_with_fallback
from sentmill.jobs.scoring.scorer import Scorer, get_scored_mask, select_rows
from sentmill.storage.payloads import RowCounts, StepOutput

_NO_SCORE = (
    "the model gives no score: most of the text's characters or words are not in its vocabulary, "
    "or one of its tokens has no embedding"
)
_CONTROL_TEXT = "The train leaves at nine."
_scorers: dict[str, Scorer[Any]] = {}
# A worker alternates between jobs, so the most recent scorers and models are cached.
_CACHE_SIZE = 3


@PREPARE.implement
def prepare(request: ScoringRequest, device: Device, progress: ProgressReporter) -> ScoringResult:
    scorer = _get_scorer(request, device)
    # An alias may have moved to a model without a draft since the job was staged.
    if request.plan.has_draft_sample and not device.is_gpu and request.spec.allows_draft(scorer.model.model_config):
        draft, check = _check_with_draft(scorer, request, None, progress)
        if draft:
            draft.save(request.output_path)
        return ScoringResult(scorer.model.backend.hardware, check)
    if arrays := scorer.precompute_arrays():
        with request.output_path.open("wb") as file:
            np.savez(file, allow_pickle=False, **arrays)
    return ScoringResult(scorer.model.backend.hardware, _check_precision(scorer, request, progress))


@SCORE_SHARD.implement
def score_shard(request: ScoringRequest, device: Device, progress: ProgressReporter) -> ScoringResult:
    scorer = _get_scorer(request, device)
    precision_check = _check_precision(scorer, request, progress)
    shard = shards.read_shard(request.files["shard"])
    errors = shard[shards.ERROR].combine_chunks()
    for row_index, reason in request.fatal_rows["shard"].items():
        errors = _set_errors(errors, [int(row_index)], reason)
    is_pending = errors.is_null().to_numpy(zero_copy_only=False)
    if reused := _read_reused_results(request, shard, is_pending):
        is_pending[reused[REUSED_ROW].to_numpy()] = False
    scored_indices = np.flatnonzero(is_pending)

    schema = scorer.spec.build_output_schema(scorer.model.model_config).append(pa.field(shards.TRUNCATED, pa.bool_()))
    added, rescored, drafted_count = schema.empty_table(), 0, 0
    started = time.perf_counter()
    if len(scored_indices):
        texts = TextColumns(*shards.select_texts(shard).columns)
        texts = texts.take(scored_indices) if len(scored_indices) < len(texts) else texts
        if draft := _load_draft(request):
            scores, rescored, drafted_count = score_with_draft(
                scorer, draft, texts, precision_check.precision, precision_check.uses_draft, progress
            )
        else:
            scores, rescored = score_with_fallback(scorer, texts, precision_check.precision, progress, progress)
        if not (has_score := get_scored_mask(scores)).all():
            errors = _set_errors(errors, scored_indices[~has_score], _NO_SCORE)
            scores, texts = select_rows(scores, has_score), texts.take(np.flatnonzero(has_score))
            scored_indices = scored_indices[has_score]
        with progress.enable_watchdog():
            explained = scorer.explain(texts, precision_check.precision, progress)
        added = pa.table([*scorer.build_columns(scores), *explained, scores["truncated"]], schema=schema)
    model_seconds = round(time.perf_counter() - started, 3)

    if reused:
        added = pa.concat_tables([added, reused.select(schema.names)])
        scored_indices = np.concatenate([scored_indices, reused[REUSED_ROW].to_numpy()])
    truncated = added[shards.TRUNCATED].combine_chunks().true_count
    counts = RowCounts(added.num_rows, len(errors) - added.num_rows, truncated)
    if reused:
        counts.reused = len(reused)
    if counts.rejected or reused:
        result_indices = np.full(len(errors), -1)
        result_indices[scored_indices] = np.arange(added.num_rows)
        added = added.take(pa.array(result_indices, mask=result_indices < 0))
    columns = {name: shard[name] for name in shards.list_columns_with_prefix((shards.CELL, shards.SOURCE), shard)}
    columns |= {name: added[name] for name in added.column_names}
    columns[shards.TRUNCATED] = added[shards.TRUNCATED].fill_null(False)
    columns[shards.ERROR] = errors
    shards.write_shard(pa.table(columns), request.output_path)
    first_error = errors.drop_null()[0].as_py() if counts.rejected else None
    output = StepOutput(counts, engine=precision_check.engine, first_error=first_error, model_seconds=model_seconds)
    output.drafted_count = drafted_count
    return ScoringResult(scorer.model.backend.hardware, precision_check, output, rescored)


def _read_reused_results(request: ScoringRequest, shard: pa.Table, is_valid: NDArray[np.bool_]) -> pa.Table | None:
    """Return the results that a reuse step matched by hash, without those of other texts or of invalid rows."""
    if "reused" not in request.files:
        return None
    reused = shards.read_shard(request.files["reused"])
    mask = is_valid[rows := reused[REUSED_ROW].to_numpy()]
    for name in shards.list_columns_with_prefix(shards.TEXT, shard):
        mask &= pc.equal(reused[name], shard[name].take(rows)).to_numpy()
    return reused if mask.all() else reused.filter(mask)


def _set_errors(errors: pa.Array, indices: ArrayLike, reason: str) -> pa.Array:
    mask = np.zeros(len(errors), bool)
    mask[np.asarray(indices)] = True
    return pc.if_else(mask, reason, errors)


@TRY_ROWS.implement
def try_rows(request: ScoringRequest, device: Device, progress: ProgressReporter) -> None:
    """Score rows one at a time, with an event before each, so that the supervisor can attribute a crash."""
    scorer, file = _get_scorer(request, device), request.file_name
    precisions = (
        list_candidate_precisions(scorer)
        if file == "sample"
        else [_check_precision(scorer, request, progress).precision]
    )

    def try_row(texts: tuple[str, ...]) -> None:
        for precision in precisions:
            scores, _ = score_with_fallback(scorer, [texts], precision, watchdog=progress)
            if file == "shard" and get_scored_mask(scores).all():
                with progress.enable_watchdog():
                    scorer.explain([texts], precision, lambda _: progress.send_heartbeat())

    try_row((_CONTROL_TEXT,) * scorer.spec.text_count)
    table = shards.read_shard(request.files[file])
    inputs = shards.get_inputs(table)
    errors = table[shards.ERROR].to_pylist() if file == "shard" else [None] * len(inputs)
    for row in range(len(inputs))[request.start : request.stop]:
        if errors[row] is None and str(row) not in request.fatal_rows[file]:
            progress.send_event(RowStarted(row))
            try_row(inputs[row])


def _check_precision(scorer: Scorer[Any], request: ScoringRequest, progress: ProgressReporter) -> PrecisionCheck:
    """Return the precision check for this hardware, running it unless the job has already recorded one."""
    check = request.checks.get(scorer.model.backend.hardware)
    if check and check.precision in scorer.model.backend.precisions:
        return check
    if draft := _load_draft(request):
        return _check_with_draft(scorer, request, draft, progress)[1]
    return choose_precision(scorer, _read_sample(request), request.row_count, request.plan.text_bytes, progress)


def _check_with_draft(
    scorer: Scorer[Any], request: ScoringRequest, draft: Draft | None, progress: ProgressReporter
) -> tuple[Draft | None, PrecisionCheck]:
    """Return `draft`, or else a newly fitted one, and the check of the precision and the draft together."""
    sample = TextColumns.from_rows(_read_sample(request))
    check_sample, training_sample = sample[: scorer.sample_rows], sample[scorer.sample_rows :]
    reference, _ = score_with_fallback(scorer, check_sample, "fp32", watchdog=progress)
    check = choose_precision(scorer, check_sample, request.row_count, request.plan.text_bytes, progress, reference)
    draft = draft or fit_draft(scorer, training_sample, check_sample, reference, check.precision, progress)
    if draft:
        agreement = check_draft(scorer, draft, check_sample, reference, check.precision, progress)
        check.agreement[f"draft+{check.engine}"], check.uses_draft = agreement, agreement["agrees"]
    return draft, check


def _read_sample(request: ScoringRequest) -> list[Input]:
    sample = shards.get_inputs(shards.read_shard(request.files["sample"]))
    return [texts for row, texts in enumerate(sample) if str(row) not in request.fatal_rows["sample"]]


def _load_draft(request: ScoringRequest) -> Draft | None:
    path = request.files.get("precomputed")
    return Draft.load(path) if path and request.plan.has_draft_sample else None


def _get_scorer(request: ScoringRequest, device: Device) -> Scorer[Any]:
    scorer = _scorers.pop(request.job_id, None)
    if scorer is None or scorer.spec != request.spec:
        scorer = resolve_name(request.spec.scorer)(request.spec, load_model(request.model, device), request.files)
    _scorers[request.job_id] = scorer
    if len(_scorers) > _CACHE_SIZE:
        del _scorers[next(iter(_scorers))]
    return scorer


def load_model(model: LocalModel, device: Device) -> Model:
    return _load_cached_model(model.directory, model.cache_directory, device)


_load_cached_model = lru_cache(maxsize=_CACHE_SIZE)(Model)
