"""Evaluation in the child process: score the rows as a scoring job does, then compute metrics."""

from dataclasses import dataclass
from pkgutil import resolve_name

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sentmill.jobs.core.progress import ProgressReporter
from sentmill.jobs.data.examples import NOT_RELEVANT, RELEVANT, Examples
from sentmill.jobs.data.labels import match_spellings
from sentmill.jobs.data.ratings import Scale, is_same_scale
from sentmill.jobs.data.shards import TRUNCATED
from sentmill.jobs.evaluation.payloads import EVALUATE, Evaluation, EvaluationRequest
from sentmill.jobs.evaluation.results import build_added_schema
from sentmill.jobs.evaluation.rows import StagedRows
from sentmill.jobs.inference.device import Device
from sentmill.jobs.inference.engine import scale_progress
from sentmill.jobs.inference.tokenization.texts import Input
from sentmill.jobs.kinds.relatedness.spec import get_model_scale
from sentmill.jobs.metrics.classification import (
    Predictions,
    compare_classifiers,
    compute_classification_metrics,
    find_correct_rows,
)
from sentmill.jobs.metrics.correlation import compare_ratings, measure_ratings
from sentmill.jobs.metrics.coverage import measure_predictions
from sentmill.jobs.metrics.diagnostics import TextReader, diagnose_labels, diagnose_ratings
from sentmill.jobs.models.config import ModelConfig
from sentmill.jobs.models.hash_files import read_hashes
from sentmill.jobs.scoring.entrypoints import load_model
from sentmill.jobs.scoring.precision import choose_precision, score_with_fallback
from sentmill.jobs.scoring.scorer import Scores, get_scored_mask, select_rows
from sentmill.jobs.training.heartbeat import run_with_heartbeats
from sentmill.storage.errors import InputError
from sentmill.storage.payloads import RowCounts
from sentmill.storage.records import Json, to_json


@dataclass(frozen=True)
class _Variant:
    """One model's results for the valid rows."""

    model_config: ModelConfig
    scores: Scores
    # The columns of a scoring job's output. Empty without -o.
    columns: list[pa.Array]


@EVALUATE.implement
def evaluate(request: EvaluationRequest, device: Device, progress: ProgressReporter) -> Evaluation:
    spec, plan, rows = request.spec, request.plan, StagedRows(request)
    task = plan.task or ("relevance" if len(plan.text_columns) == 2 else "topics")
    variants = []
    checks: Json = {}
    for model_index, local_model in enumerate(request.models.values()):
        model = load_model(local_model, device)
        scoring_spec = spec.build_scoring_spec(local_model.name, model.model_config, task)
        scorer = resolve_name(scoring_spec.scorer)(scoring_spec, model, {})
        check = choose_precision(scorer, rows.sample, len(rows), rows.text_bytes)
        checks.setdefault(model.backend.hardware, to_json(check))
        blocks = []
        for start, block in rows.iterate_blocks():
            report_block = scale_progress(
                progress, model_index * len(rows) + start, len(block), len(request.models) * len(rows)
            )
            blocks.append(score_with_fallback(scorer, block, check.precision, report_block)[0])
            blocks[-1].pop("probabilities", None)  # A [rows, labels] matrix that only drafts use.
        scores = {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}
        variants.append(_Variant(model.model_config, scores, scorer.build_columns(scores) if plan.writes_rows else []))
    evaluation = run_with_heartbeats(lambda: _measure_variants(request, task, rows, variants), progress)
    evaluation.metrics["checks"] = checks
    return evaluation


def _measure_variants(request: EvaluationRequest, task: str, rows: StagedRows, variants: list[_Variant]) -> Evaluation:
    spec, plan = request.spec, request.plan
    scored = np.logical_and.reduce([get_scored_mask(variant.scores) for variant in variants])
    if not scored.any():
        raise InputError("The model can read none of the texts. Check --text.")
    examples, overlap = rows.hash_examples(read_hashes(request.files["overlap_hashes"]))
    overlap &= scored
    all_overlap = bool((overlap == scored).all())
    measured = scored if all_overlap else scored & ~overlap
    indices = np.flatnonzero(measured)
    examples = examples.take(indices.tolist())
    results = [(variant.model_config, select_rows(variant.scores, measured)) for variant in variants]

    def read_texts(row: int) -> Input:
        return rows.read_texts(indices[row])

    if plan.scale:
        metrics, verdicts = (
            _evaluate_ratings(results, examples, plan.scale, not spec.scale, read_texts),
            list[pa.Array](),
        )
    else:
        metrics, verdicts = _evaluate_labels(results, examples, read_texts)
    metrics |= {"measured_rows": len(examples), "overlap_rows": int(overlap.sum()), "all_rows_overlap": all_overlap}
    truncated, result_paths = variants[0].scores["truncated"], []
    if plan.writes_rows:
        columns = [column for variant in variants for column in variant.columns]
        columns += [verdict.take(pa.array(measured.cumsum() - 1, mask=~measured)) for verdict in verdicts]
        schema = build_added_schema(spec, [variant.model_config for variant in variants], task)
        added = pa.table([*columns, overlap], schema=schema).append_column(TRUNCATED, pa.array(truncated))
        result_paths = rows.write_results(added, scored, request.scratch)
    return Evaluation(metrics, RowCounts(int(scored.sum()), truncated=int(truncated.sum())), result_paths)


def _evaluate_labels(
    variants: list[tuple[ModelConfig, Scores]], examples: Examples, read_texts: TextReader
) -> tuple[Json, list[pa.Array]]:
    """Return the metrics, the `correct` column and, with a second model, the `change` column."""
    known_labels = [*variants[0][0].labels, *examples.count_labels()]
    candidate, *baselines = (
        _build_predictions(scores, match_spellings(model_config.labels, known_labels), model_config.is_multi_label)
        for model_config, scores in variants
    )
    metrics = compute_classification_metrics(candidate, examples) | {
        "diagnostics": diagnose_labels(candidate, examples, read_texts)
    }
    metrics |= measure_predictions(candidate, examples, variants[0][0].directory)
    is_correct = find_correct_rows(candidate, examples)
    verdicts = [pa.array(is_correct)]
    for baseline in baselines:
        scalar_metrics = {
            name: value
            for name, value in compute_classification_metrics(baseline, examples).items()
            if not isinstance(value, dict)
        }
        metrics["against"] = scalar_metrics | compare_classifiers(candidate, baseline, examples)
        is_unchanged = is_correct == find_correct_rows(baseline, examples)
        verdicts.append(pc.if_else(is_unchanged, None, pc.if_else(is_correct, "fixed", "broken")))
    return metrics, verdicts


def _evaluate_ratings(
    variants: list[tuple[ModelConfig, Scores]],
    examples: Examples,
    scale: Scale,
    is_inferred: bool,
    read_texts: TextReader,
) -> Json:
    (candidate, same_scale), *baselines = (
        (scores["score"], is_same_scale(get_model_scale(model_config), scale, is_inferred))
        for model_config, scores in variants
    )
    metrics = measure_ratings(candidate, examples, same_scale)
    metrics["diagnostics"] = diagnose_ratings(candidate, examples, same_scale, read_texts)
    for baseline, same_scale in baselines:
        metrics["against"] = measure_ratings(baseline, examples, same_scale) | compare_ratings(
            candidate, baseline, examples
        )
    return metrics


def _build_predictions(scores: Scores, labels: list[str], multi_label: bool) -> Predictions:
    if "relevant" in scores:
        relevant, relevance = scores["relevant"], scores["score"]
        matrices = np.stack([~relevant, relevant], 1), np.stack([1 - relevance, relevance], 1)
        return Predictions([NOT_RELEVANT, RELEVANT], *matrices, positive_label=RELEVANT)
    predicted = np.zeros((len(scores["score"]), len(labels)), bool)
    np.put_along_axis(predicted, scores["ranked"], scores["is_selected"], 1)
    if not multi_label:  # Only the predicted label's probability is read, so the matrix needs no memory.
        return Predictions(labels, predicted, np.broadcast_to(scores["score"], predicted.shape))
    probabilities = np.zeros(predicted.shape)
    np.put_along_axis(probabilities, scores["ranked"], scores["score"], 1)
    return Predictions(labels, predicted, probabilities, multi_label)
