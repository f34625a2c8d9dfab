"""Read a user's pairs, which may have a column that says whether each pair matches."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from sentmill.jobs.data import shards
from sentmill.jobs.data.examples import RELEVANT, Examples
from sentmill.jobs.data.labels import LabelScheme, parse_boolean
from sentmill.jobs.data.ratings import parse_rating
from sentmill.jobs.kinds.embedding.training_spec import NO_LABEL, EmbeddingTrainingSpec, PairSpec
from sentmill.jobs.scoring.labeled_rows import LabeledRows, find_columns, read_labeled_rows
from sentmill.jobs.scoring.rows import RowReader
from sentmill.jobs.training.audit import select_valid_examples
from sentmill.storage.errors import InputError
from sentmill.storage.tables.cells import convert_to_text
from sentmill.storage.tables.columns import select_column_names
from sentmill.storage.tables.fields import find_fields, format_reference, infer_text_references
from sentmill.storage.tables.partitions import add_partition_columns
from sentmill.storage.tables.reading import read_table

_LABEL_COLUMN = re.compile(r"label|relevan|duplicate|paraphrase|match", re.IGNORECASE)
_GRADE_COLUMN = re.compile(r"label|relevan|score|rating|related|similar|gold|judg", re.IGNORECASE)
# A column with so few values, such as "same" and "different", may be a label whatever its name.
_MAX_CLASS_COUNT = 3
_SUFFICIENT_VALUE_COUNT = 100


def find_pair_columns(paths: Sequence[Path], spec: EmbeddingTrainingSpec) -> tuple[list[str], str]:
    """Return the two text columns, and the label column or "" if every pair matches."""
    path = paths[0]
    if spec.label not in ([], [NO_LABEL]):
        return find_columns(path, spec, PairSpec)
    pair_spec = PairSpec.parse({"text": spec.text})
    cells = add_partition_columns(next(read_table(path, spec, select_column_names(spec.text))).cells, path)
    if not cells.num_rows:
        raise InputError(f"{path} has no rows. Give a file with two texts in each row.")
    texts = [format_reference(find_fields(reference, cells.column_names, path)) for reference in spec.text]
    texts = texts or pair_spec.order_texts(infer_text_references(cells, 2, path))
    label = "" if spec.label else _infer_label_column(_collect_values(paths, spec, texts), path)
    if spec.positive is not None and not label:
        raise InputError("--positive names a value of the label column. Name that column with --label.")
    return texts, label


def read_pairs(
    paths: Sequence[Path], spec: EmbeddingTrainingSpec, columns: tuple[list[str], str]
) -> tuple[Examples, list[str]]:
    """Return the valid rows, labeled relevant or not, and the reason for each rejected row."""
    if columns[1]:
        rows = read_labeled_rows(paths, spec, PairSpec, columns)
        labels = LabelScheme(pairs=True, positive=spec.positive).parse(rows.cells)
        return select_valid_examples(rows, labels, spec.max_errors)
    rows = LabeledRows(*columns)
    reader = RowReader(PairSpec.parse(spec.get_read_options() | {"text": rows.text_columns}))
    for table in (table for path in paths for table in reader.read(path)):
        errors = table[shards.ERROR].to_pylist()
        rows.inputs += [texts for texts, error in zip(shards.get_inputs(table), errors, strict=True) if not error]
        rows.rejections += filter(None, errors)
    return select_valid_examples(rows, [(RELEVANT,)] * len(rows.inputs), spec.max_errors)


def _collect_values(paths: Sequence[Path], spec: EmbeddingTrainingSpec, texts: list[str]) -> dict[str, set[str]]:
    """Return distinct values of each column but `texts`. All rows are read, because a file may be sorted by label."""
    columns: dict[str, set[str]] = defaultdict(set)
    for path in paths:
        for batch in read_table(path, spec, select_column_names(spec.text)):
            cells = add_partition_columns(batch.cells, path)
            for name in cells.column_names:
                if name not in texts and len(columns[name]) < _SUFFICIENT_VALUE_COUNT:
                    columns[name].update(filter(None, convert_to_text(cells[name]).unique().to_pylist()))
    return columns


def _infer_label_column(columns: dict[str, set[str]], path: Path) -> str:
    """Return the 0/1 column that is named as a label. Raise `InputError` if another column may mark mismatches."""
    binary, graded = [], []
    for name, values in columns.items():
        if values and all(parse_boolean(value) is not None for value in values):
            binary += [name] if len(values) > 1 or _LABEL_COLUMN.search(name) else []
        elif len(values) > 1:
            ratings = [*map(parse_rating, values)]
            is_fractional = None not in ratings and any(rating % 1 for rating in filter(None, ratings))
            graded += [name] if is_fractional or len(values) <= _MAX_CLASS_COUNT or _GRADE_COLUMN.search(name) else []
    if len(named := list(filter(_LABEL_COLUMN.search, binary))) == 1:
        return named[0]
    if candidates := binary + graded:
        raise InputError(
            f"The column {candidates[0]!r} of {path} may say that some pairs do not match. If it does, pass it as "
            f"--label, with the matching value as --positive. If every pair matches, pass --label {NO_LABEL}. "
            "For ratings, use `train relatedness`, or keep only the highly rated pairs."
        )
    return ""
