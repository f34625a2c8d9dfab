"""Audit labeled files and split them into training and validation rows without leakage."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from sentmill.jobs.core.workflow import StagedJob, StagingContext
from sentmill.jobs.data.examples import NOT_RELEVANT, RELEVANT, Examples
from sentmill.jobs.data.labels import LabelScheme
from sentmill.jobs.data.splitting import FOLD_COUNT, assign_folds, compute_row_key, normalize_text, split_examples
from sentmill.jobs.models.config import build_transformer_signature
from sentmill.jobs.models.hash_files import write_hashes
from sentmill.jobs.models.references import load_model_config
from sentmill.jobs.scoring.labeled_rows import LabeledRows, read_labeled_rows
from sentmill.jobs.scoring.language import require_english
from sentmill.jobs.training.audit import audit_examples, select_valid_examples
from sentmill.jobs.training.frozen_spec import FreezableSpec
from sentmill.jobs.training.overlap import hash_training_files
from sentmill.jobs.training.payloads import SupervisedPlan
from sentmill.jobs.training.spec import ClassifierSpec, SupervisedSpec
from sentmill.jobs.training.unlabeled import sample_unlabeled_rows
from sentmill.storage.errors import InputError
from sentmill.storage.files import compute_checksum
from sentmill.storage.ledger.schema import Job, Step
from sentmill.storage.payloads import Artifact
from sentmill.storage.tables.reading import find_tables

# Up to this many rows, a head is cross-validated. With more, the usual validation split is large enough.
_MAX_CROSS_VALIDATION_ROWS = 5000
# Each fold adapts its own encoder, so only as many folds are used as hold out this many rows.
_SUFFICIENT_HELD_OUT_ROWS = 300
# Memory grows with rows times classes. Above this many classes, each needs some rows on average.
_MANY_CLASSES, _MIN_ROWS_PER_CLASS = 1000, 4


def stage_examples(context: StagingContext[FreezableSpec]) -> StagedJob:
    job, spec = context.job, context.spec
    paths = [*map(Path, job.sources.tables)]
    rows = read_labeled_rows(paths, spec, spec.scoring, job.sources.columns)
    scheme = spec.build_label_scheme(rows.cells)
    parsed_labels = scheme.parse(rows.cells)
    # With --unlabelled, which may name the same file, an empty label cell is no error.
    kept = [row for row, labels in enumerate(parsed_labels) if labels is not None or not spec.get_unlabeled_path()]
    labeled_rows = LabeledRows(*job.sources.columns, [rows.inputs[row] for row in kept], rejections=rows.rejections)
    examples, rejections = select_valid_examples(labeled_rows, [parsed_labels[row] for row in kept], spec.max_errors)
    counts = examples.count_labels()
    if len(counts) < 2:
        raise InputError(
            f"Training needs two classes or more, but {rows.label_column!r} has {len(counts)}. Check --label."
        )
    _reject_id_labels(counts.keys(), len(examples), rows.label_column, scheme, job.spec.get("frozen", False))
    metadata, notes = audit_examples(examples)
    notes = scheme.explain(rows.cells) + notes
    if rejections:
        notes.append(f"{len(rejections):,} rows are left out, the first because: {rejections[0]}.")
    if len(kept) < len(parsed_labels):
        notes.append(
            f"{len(parsed_labels) - len(kept):,} rows have no label, and are used only if --unlabelled has them."
        )
    labels = [NOT_RELEVANT, RELEVANT] if scheme.pairs else sorted(counts)
    fold_count = 0
    if spec.valid:
        train, (valid, overlap, note) = examples, _read_validation_file(job, spec, spec.valid, scheme, examples)
        metadata["overlap_with_valid"] = overlap
        notes.append(note)
    else:
        train, valid, fold_count = choose_held_out_rows(examples, spec)
    if job.sources.chosen_options.get("frozen"):
        notes.append(f"Fitting a head over the frozen {job.model and job.model.name}, as with --frozen.")
    elif job.sources.chosen_options.get("adapt"):
        notes.append(f"Adapting {job.model and job.model.name} to the labels, as with --adapt. --frozen is faster.")
    validation = f"cross-validating on {len(valid):,} of them" if fold_count else f"validating on {len(valid):,}"
    notes.append(f"Training on {len(train):,} rows, {validation}.")
    if not len(valid):
        notes.append(
            "Warning: with no rows held out there is no estimate of quality, and no calibration. That takes --valid, "
            "or two classes with four or more different (first) texts each."
        )
    elif missing_labels := [label for label in labels if label not in valid.count_labels() and counts[label] > 2]:
        notes.append(
            f"Warning: the estimate leaves out these classes, which validation lacks: {', '.join(missing_labels)}."
        )
    plan = SupervisedPlan(labels=labels, scheme=scheme, data=metadata, rejected_count=len(rejections))
    if path := spec.get_unlabeled_path():
        if scheme.multi_label:
            raise InputError("--unlabelled needs one topic for each row, but these rows have lists. Leave it out.")
        unlabeled, note = sample_unlabeled_rows(context, path, train + valid)
        plan.files, plan.data["unlabeled_rows"] = store_splits(context, unlabeled=unlabeled), len(unlabeled)
        notes.append(note)
    staged = stage_splits(context, rows, train, Examples([], []) if fold_count else valid, plan, notes)
    plan.data |= {"folds": fold_count, "valid_rows": len(valid)} if fold_count else {}
    return staged


def stage_splits(
    context: StagingContext[SupervisedSpec],
    rows: LabeledRows,
    train: Examples,
    valid: Examples,
    plan: SupervisedPlan,
    notes: list[str],
) -> StagedJob:
    """Store the training and validation rows, and complete `plan`, which has the labels or the scale."""
    job, spec = context.job, context.spec
    require_english(job, rows.inputs)
    file_names = job.sources.tables | {str(path): path.name for path in spec.list_other_inputs() if path.is_file()}
    checksums = {name: compute_checksum(Path(path)) for path, name in file_names.items()}
    plan.data |= {"train_rows": len(train), "valid_rows": len(valid), "sha256": checksums}
    plan.text_columns, plan.label_column = rows.text_columns, rows.label_column
    plan.files |= store_splits(context, train=train, valid=valid)
    base = load_model_config(context.workspace, job.model)
    plan.base_sha256 = {f"base: {name}": value for name, value in base.metadata.get("data_sha256", {}).items()}
    if file_hashes := hash_training_files(job, spec, spec.scoring, [base.metadata]):
        plan.files["file_hashes"] = context.store_file(write_hashes(file_hashes, context.scratch / "hashes"), "hashes")
    metadata = plan.build_metadata(spec.task)
    if spec.has_separate_head:
        plan.signature = replace(base.build_signature(), metadata=metadata)
    else:
        plan.signature = build_transformer_signature(plan.labels or [spec.task], metadata)
    row_count = len(rows.inputs) + len(rows.rejections)
    steps = [Step(name="prepare", stage=0), Step(name="train", stage=1, rows=row_count)]
    return StagedJob(steps, plan, row_count, notes)


def store_splits(context: StagingContext[Any], **splits: Examples) -> dict[str, Artifact]:
    return {
        name: context.store_file(split.save(context.scratch / name), f"{name}.parquet")
        for name, split in splits.items()
    }


def choose_held_out_rows(examples: Examples, spec: FreezableSpec) -> tuple[Examples, Examples, int]:
    """Return the training rows, the held-out rows, and the number of folds if those are among the training rows."""
    has_default_split = spec.valid_share == type(spec).model_fields["valid_share"].default
    # A reworded copy would be in another fold than its row.
    is_cross_validated = (
        spec.has_separate_head
        and has_default_split
        and spec.augment == "none"
        and len(examples) <= _MAX_CROSS_VALIDATION_ROWS
    )
    fold_count = FOLD_COUNT if is_cross_validated else 0
    if is_cross_validated:
        fold_ids = assign_folds(examples, spec.seed)
        if spec.adapts_encoder:
            held_out_counts = np.bincount(fold_ids[fold_ids >= 0], minlength=FOLD_COUNT).cumsum()
            fold_count = min(FOLD_COUNT, int(np.searchsorted(held_out_counts, _SUFFICIENT_HELD_OUT_ROWS)) + 1)
        train, held_out = examples, examples.take(np.flatnonzero((fold_ids >= 0) & (fold_ids < fold_count)).tolist())
    else:
        train, held_out = split_examples(examples, spec.valid_share, spec.seed)
    if len(held_out.count_labels()) < 2:  # With one class, a constant prediction would score perfectly.
        return examples, Examples([], []), 0
    return train, held_out, fold_count


def _reject_id_labels(
    labels: Collection[str], row_count: int, column: str, scheme: LabelScheme, has_frozen_option: bool
) -> None:
    """Raise `InputError` if `labels` look like row ids. --frozen can learn named classes from one row each."""
    is_unique = not scheme.multi_label and len(labels) > max(20, 0.8 * row_count)
    is_few_shot = has_frozen_option and not all(any(map(str.isdigit, label)) for label in labels)
    if (is_unique and not is_few_shot) or len(labels) > max(_MANY_CLASSES, row_count / _MIN_ROWS_PER_CLASS):
        raise InputError(
            f"{column!r} has {len(labels):,} different labels in {row_count:,} rows, as ids do. Check --label. "
            f"For one example per class, use `score topics --topics FILE`, or --frozen with up to {_MANY_CLASSES:,} "
            "named classes."
        )


def _read_validation_file(
    job: Job, spec: ClassifierSpec, path: Path, scheme: LabelScheme, train: Examples
) -> tuple[Examples, int, str]:
    """Return the rows of `path` without training rows and unknown labels, the overlap count, and a note."""
    rows = read_labeled_rows(find_tables([path]), spec, spec.scoring, job.sources.columns)
    known_labels = train.count_labels().keys()
    candidates, _ = select_valid_examples(rows, scheme.parse(rows.cells, known_labels), spec.max_errors)
    train_keys = {compute_row_key(texts) for texts in train.inputs}
    unseen = candidates.take(
        row for row, texts in enumerate(candidates.inputs) if compute_row_key(texts) not in train_keys
    )
    valid = unseen.take(row for row, labels in enumerate(unseen.labels) if known_labels >= {*labels})
    overlap_count = len(candidates) - len(unseen)
    if len(valid.count_labels()) < 2:
        raise InputError(
            f"Without its training rows and unknown labels, {path} has fewer than two classes. Leave --valid out."
        )
    note = f"Of {len(candidates):,} --valid rows, {overlap_count:,} are also training rows"
    note += f" and {len(unseen) - len(valid):,} have a label that training lacks; those are left out."
    if scheme.pairs:
        queries = {normalize_text(texts[0]) for texts in train.inputs}
        shared_query_count = sum(normalize_text(texts[0]) in queries for texts in valid.inputs)
        note += f" {shared_query_count:,} of the rest share their first text with a training row."
    return valid, overlap_count, note
