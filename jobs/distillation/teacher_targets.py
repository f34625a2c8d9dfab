"""Child-process entry point that computes the teacher's targets for the rows and their augmented copies."""

import random
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import numpy as np

from sentmill.jobs.core.calls import LocalModel
from sentmill.jobs.core.progress import ProgressReporter
from sentmill.jobs.data.examples import Examples
from sentmill.jobs.distillation.payloads import COMPUTE_TARGETS, DistillationRequest
from sentmill.jobs.distillation.student_metadata import uses_cosine_similarity
from sentmill.jobs.inference.device import Device, Precision
from sentmill.jobs.inference.engine import ProgressCallback, run_windows, scale_progress
from sentmill.jobs.inference.model import Model
from sentmill.jobs.inference.pooling import normalize_vectors
from sentmill.jobs.inference.tokenization.texts import Input
from sentmill.jobs.inference.tokenization.tokenizer import LongTextMode
from sentmill.jobs.inference.weights import Floats
from sentmill.jobs.scoring.entrypoints import load_model
from sentmill.jobs.scoring.precision import choose_precision
from sentmill.jobs.scoring.scorer import Scorer, compute_log_odds
from sentmill.jobs.training.entrypoints import load_base_model
from sentmill.jobs.training.payloads import PreparedData
from sentmill.storage.errors import InputError
from sentmill.storage.payloads import RowCounts

_BLOCK_ROWS = 8192
_TARGET_ROW_COUNT, _MAX_COPIES = 30_000, 3
# Per-word probabilities in an augmented copy.
_DROP_PROBABILITY, _REPLACE_PROBABILITY = 0.15, 0.1


@COMPUTE_TARGETS.implement
def compute_teacher_targets(request: DistillationRequest, device: Device, progress: ProgressReporter) -> PreparedData:
    spec, tokenizer = request.spec, load_base_model(request, request.spec.max_length)[1]
    teacher = load_scorer(request, request.model, device)
    train, valid = (Examples.load(request.files[name]).inputs for name in ("train", "valid"))
    splits = {"train": train, "copies": augment_inputs(train, valid, spec.seed), "valid": valid}
    selected: dict[str, list[Input]] = {name: [] for name in splits}
    targets: dict[str, list[np.ndarray]] = {name: [] for name in splits}
    processed_count, truncated_count, total_count = 0, 0, sum(map(len, splits.values()))
    character_count = sum(len(text) for inputs in splits.values() for texts in inputs for text in texts)
    precision = choose_precision(teacher, train, total_count, character_count, progress).precision
    compute_targets = partial(_compute_targets, teacher, request.plan.task, "chunks" if spec.is_static else "cut")
    for name, inputs in splits.items():
        for start in range(0, len(inputs), _BLOCK_ROWS):
            block = inputs[start : start + _BLOCK_ROWS]
            values = compute_targets(
                precision, block, scale_progress(progress, processed_count, len(block), total_count)
            )
            if overflowed := [row for row, value in enumerate(values) if not np.isfinite(value).all()]:
                values[overflowed] = compute_targets(
                    "fp32", [block[row] for row in overflowed], lambda _: progress.send_heartbeat()
                )
            windows = tokenizer.build_windows(block, "cut")
            rows = [row for row in windows.input_indices.tolist() if np.isfinite(values[row]).all()]
            truncated_count += 0 if name == "copies" or spec.is_static else int(windows.truncated.sum())
            selected[name] += (block[row] for row in rows)
            targets[name].append(values[rows])
            processed_count += len(block)
    train_count, copy_count, valid_count = map(len, selected.values())
    unreadable_count = len(train) + len(valid) - train_count - valid_count
    rejected_count = request.plan.rejected_count
    exceeds_max_errors = unreadable_count and unreadable_count + rejected_count > spec.max_errors * (
        len(train) + len(valid) + rejected_count
    )
    if exceeds_max_errors or not train_count or not valid_count:
        raise InputError(
            f"The teacher or the student finds no tokens in {unreadable_count:,} "
            f"of {len(train) + len(valid):,} rows. "
            "Check --text and --base, or raise --max-errors to learn without them."
        )
    files = {name: request.scratch / f"prepared-{name}" for name in ("train", "valid", "targets")}
    Examples.from_inputs(selected["train"] + selected["copies"]).save(files["train"])
    Examples.from_inputs(selected["valid"]).save(files["valid"])
    arrays = {"train": np.concatenate(targets["train"] + targets["copies"]), "valid": np.concatenate(targets["valid"])}
    if spec.is_static:
        arrays["token_vectors"] = _compute_token_vectors(
            load_model(request.models["base"], device), spec.precision, progress
        )
    with files["targets"].open("wb") as file:
        np.savez(file, allow_pickle=False, **arrays)
    summary = f"the teacher scored {train_count:,} rows and {copy_count:,} augmented copies."
    if truncated_count:
        summary += f" The student reads only the first {tokenizer.max_length} tokens of {truncated_count:,} rows."
    counts = RowCounts(rejected=rejected_count + unreadable_count, truncated=truncated_count)
    data = {"train_rows": train_count, "valid_rows": valid_count, "augmented": copy_count, "truncated": truncated_count}
    return PreparedData(summary, files, request.plan.data | data, counts)


def load_scorer(
    request: DistillationRequest, model: LocalModel, device: Device, is_teacher: bool = True
) -> Scorer[Any]:
    spec = request.spec if is_teacher else request.spec.model_copy(update={"positive": None})
    scoring = spec.build_scoring_spec(request.plan.task)
    return resolve_name(scoring.scorer)(scoring, load_model(model, device), {})


def augment_inputs(inputs: Sequence[Input], held_out: Sequence[Input], seed: int) -> list[Input]:
    """Return copies with words dropped or replaced. The teacher scores each, so the meaning may change."""
    rng = random.Random(seed)
    copy_count = min(_MAX_COPIES * len(inputs), _TARGET_ROW_COUNT - len(inputs))
    words = [word for texts in inputs[:_TARGET_ROW_COUNT] for text in texts for word in text.split()]

    def perturb_text(text: str) -> str:
        draws = ((word, rng.random()) for word in text.split())
        new_words = (
            rng.choice(words) if draw < _REPLACE_PROBABILITY else word
            for word, draw in draws
            if draw < 1 - _DROP_PROBABILITY
        )
        return " ".join(new_words) or text

    copies = dict.fromkeys(tuple(map(perturb_text, inputs[row % len(inputs)])) for row in range(copy_count))
    existing = {*inputs, *held_out}
    return [texts for texts in copies if texts not in existing]


def _compute_token_vectors(base: Model, requested_precision: str, progress: ProgressReporter) -> Floats:
    """Return each token's embedding in isolation, which also initializes tokens absent from the texts."""
    precision = base.choose_feature_precision(requested_precision)

    def write_vectors(path: Path) -> None:
        engine, windows = base.backend.engine(precision), base.tokenizer.build_vocabulary_windows()
        vectors = run_windows(engine, windows, progress=lambda _: progress.send_heartbeat())
        with path.open("wb") as file:
            np.save(file, normalize_vectors(vectors - vectors.mean(0)))

    return np.load(base.cache.get_or_create_file(f"token-vectors-{precision}.npy", write_vectors))


def _compute_targets(
    teacher: Scorer[Any],
    task: str,
    long: LongTextMode,
    precision: Precision,
    inputs: list[Input],
    progress: ProgressCallback,
) -> Any:
    """Return, for each row, the teacher's logits, its rating, or the embeddings of the two texts."""
    model = teacher.model
    if task == "topics":
        return model.run(inputs, precision, long, progress=progress).values
    if uses_cosine_similarity(model.model_config):
        vectors = model.run([(text,) for pair in inputs for text in pair], precision, progress=progress).values
        return normalize_vectors(vectors).astype(np.float16).reshape(len(inputs), 2, -1)
    scores = teacher.score(inputs, precision, progress)["score"]
    return (np.outer(compute_log_odds(scores), [-0.5, 0.5]) if task == "relevance" else scores).astype(np.float32)
