"""Train/validation splits that keep duplicate and related rows in the same split."""

import random
import unicodedata
from collections import defaultdict
from hashlib import blake2b

import numpy as np
import regex
from numpy.typing import NDArray

from sentmill.jobs.data.examples import Examples
from sentmill.jobs.models.hash_files import HASH_BYTES

FOLD_COUNT = 5
# A class with fewer groups of rows than this needs them all for training.
MIN_GROUPS = 4
# Unlike that of `re`, this \w includes combining marks, which are the vowels of Indic scripts and Thai.
_WORD = regex.compile(r"[\p{L}\p{N}_]\w*")


def normalize_text(text: str) -> str:
    """Return `text` with case, spacing, punctuation and Unicode form normalized."""
    text = unicodedata.normalize("NFKC", text).casefold()
    return " ".join(_WORD.findall(text) or text.split())


def compute_row_key(texts: tuple[str, ...]) -> tuple[str, ...]:
    """Return the normalized `texts`, sorted so that the order of a pair does not matter."""
    return tuple(sorted(map(normalize_text, texts)))


def hash_row(texts: tuple[str, ...]) -> bytes:
    """Return the hash of `compute_row_key(texts)`. Hashes are stored with models, so the key must not change."""
    return blake2b("\t".join(compute_row_key(texts)).encode(), digest_size=HASH_BYTES).digest()


def split_examples(
    examples: Examples, fraction: float, seed: int, stratified: bool = True
) -> tuple[Examples, Examples]:
    """Return the training and validation splits."""
    held_out = _choose_validation_rows(
        examples if stratified else Examples.from_inputs(examples.inputs), fraction, seed
    )
    return examples.take(row for row in range(len(examples)) if row not in held_out), examples.take(sorted(held_out))


def _choose_validation_rows(examples: Examples, fraction: float, seed: int) -> set[int]:
    """Return validation row indices, stratified by each group's rarest label.

    Every label keeps at least one training row.
    """
    rng = random.Random(seed)
    held_out: list[int] = []
    remaining = examples.count_labels()
    for groups in _stratify_groups(examples, MIN_GROUPS) if fraction else ():
        rng.shuffle(groups)
        row_count = sum(map(len, groups))
        target_count, selected_count = max(1.0, fraction * row_count), 0
        for group in groups:
            # Select a group that brings the count closer to the target; the first may be up to 1/3 of the stratum.
            fits = selected_count + len(group) / 2 <= target_count or (
                not selected_count and len(group) <= row_count / 3
            )
            if fits and all(count < remaining[label] for label, count in examples.take(group).count_labels().items()):
                remaining -= examples.take(group).count_labels()
                held_out += group
                selected_count += len(group)
    return set(held_out)


def assign_folds(examples: Examples, seed: int, min_group_count: int = MIN_GROUPS) -> NDArray[np.int_]:
    """Return each row's stratified cross-validation fold, or -1 in a class of fewer than `min_group_count` groups."""
    rng = random.Random(seed)
    fold_ids, row_counts = np.full(len(examples), -1), np.zeros(FOLD_COUNT, int)
    for groups in _stratify_groups(examples, min_group_count):
        rng.shuffle(groups)
        stratum_row_counts = np.zeros(FOLD_COUNT, int)
        for group in groups:
            fold_ids[group] = fold_id = np.lexsort((row_counts, stratum_row_counts))[0]
            row_counts[fold_id] += len(group)
            stratum_row_counts[fold_id] += len(group)
    return fold_ids


def _stratify_groups(examples: Examples, min_group_count: int) -> list[list[list[int]]]:
    """Return the groups of related rows by their rarest label, for the labels with `min_group_count` groups."""
    counts = examples.count_labels()
    strata = defaultdict(list)
    for group in group_related_rows(examples):
        labels = {label for row in group for label in examples.labels[row]}
        strata[min(labels, key=lambda label: (counts[label], label), default="")].append(group)
    return [groups for _, groups in sorted(strata.items()) if len(groups) >= min_group_count]


def compute_group_ids(examples: Examples) -> NDArray[np.int_]:
    group_ids = np.zeros(len(examples), int)
    for group_id, rows in enumerate(group_related_rows(examples)):
        group_ids[rows] = group_id
    return group_ids


def group_related_rows(examples: Examples) -> list[list[int]]:
    """Return the index groups of rows that are transitively duplicates or have the same first text."""
    parents = list(range(len(examples)))

    def find_root(row: int) -> int:
        while parents[row] != row:
            parents[row] = parents[parents[row]]
            row = parents[row]
        return row

    first_row_by_key: dict[object, int] = {}
    for row, texts in enumerate(examples.inputs):
        for key in (normalize_text(texts[0]), compute_row_key(texts)):
            parents[find_root(row)] = find_root(first_row_by_key.setdefault(key, row))
    groups = defaultdict(list)
    for row in range(len(examples)):
        groups[find_root(row)].append(row)
    return list(groups.values())
