"""Validate labeled rows before training, and report class counts, duplicates and conflicts."""

import math
from collections import defaultdict
from collections.abc import Sequence

from sentmill.jobs.data.examples import Examples
from sentmill.jobs.data.labels import Labels
from sentmill.jobs.data.ratings import Scale, infer_scale, parse_rating
from sentmill.jobs.data.splitting import compute_row_key
from sentmill.jobs.scoring.labeled_rows import LabeledRows
from sentmill.storage.errors import InputError
from sentmill.storage.records import Json

_LISTED_CLASSES = 12


def select_valid_examples(
    rows: LabeledRows, labels: Sequence[Labels | None], max_errors: float, missing_reason: str = "missing label"
) -> tuple[Examples, list[str]]:
    """Return the valid rows and each rejection reason. Raise `InputError` if rejections exceed `max_errors`."""
    reasons = rows.rejections + [f"{missing_reason} in {rows.label_column}"] * labels.count(None)
    selected = [(texts, label) for texts, label in zip(rows.inputs, labels, strict=True) if label is not None]
    total = len(selected) + len(reasons)
    if not selected or len(reasons) / total > max_errors:
        raise InputError(
            f"{len(reasons):,} of {total:,} rows cannot be used, the first because: {(reasons or ['none'])[0]}. "
            "Check --text and --label, correct the rows, or raise --max-errors to leave them out."
        )
    return Examples([texts for texts, _ in selected], [label for _, label in selected]), reasons


def select_valid_ratings(
    rows: LabeledRows, scale: Scale | None, max_errors: float
) -> tuple[Examples, list[str], Scale]:
    """Return the result of `select_valid_examples`, and `scale` or else the scale inferred from the ratings."""
    low, high = scale or (-math.inf, math.inf)
    ratings = map(parse_rating, rows.cells)
    labels = [None if rating is None or not low <= rating <= high else (str(rating),) for rating in ratings]
    missing_reason = f"no number from {low:g} to {high:g}" if scale else "no number"
    examples, reasons = select_valid_examples(rows, labels, max_errors, missing_reason)
    return examples, reasons, scale or infer_scale(examples.get_ratings().tolist(), rows.label_column)


def audit_examples(examples: Examples) -> tuple[Json, list[str]]:
    """Return the data statistics for the job's metrics, and notes that describe them."""
    counts = examples.count_labels().most_common()
    labels_by_text = defaultdict(list)
    for texts, labels in zip(examples.inputs, examples.labels, strict=True):
        labels_by_text[tuple(compute_row_key((text,)) for text in texts)].append(labels)
    duplicates = len(examples) - len(labels_by_text)
    conflicts = sum(len(set(labels)) > 1 for labels in labels_by_text.values())
    formatted_counts = [f"{name} {count:,}" for name, count in counts]
    if len(formatted_counts) > _LISTED_CLASSES:
        formatted_counts[_LISTED_CLASSES // 2 : -_LISTED_CLASSES // 2] = ["..."]
    notes = [
        f"{len(counts)} classes: {', '.join(formatted_counts)}.",
        f"{duplicates:,} duplicate rows; {conflicts:,} texts with conflicting labels.",
    ]
    if rare_labels := [name for name, count in counts if count <= 2]:
        notes.append(f"Warning: too few examples to learn well or to validate (one or two): {', '.join(rare_labels)}.")
    return {"classes": dict(counts), "duplicates": duplicates, "conflicting_labels": conflicts}, notes
