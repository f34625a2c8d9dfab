"""Read texts and label cells from a user's files, by the same reader that scoring uses."""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa

from sentmill.jobs.data import shards
from sentmill.jobs.data.labeled_spec import LabeledSpec, parse_label_references
from sentmill.jobs.data.labels import parse_boolean
from sentmill.jobs.data.ratings import parse_rating
from sentmill.jobs.scoring.rows import RowReader
from sentmill.jobs.scoring.spec import ScoringSpec
from sentmill.storage.errors import InputError
from sentmill.storage.tables.cells import convert_to_text
from sentmill.storage.tables.columns import (
    format_names,
    match_column,
    normalize_name,
    select_column_names,
)
from sentmill.storage.tables.fields import (
    FieldPath,
    extract_field,
    find_fields,
    format_reference,
    infer_text_references,
)
from sentmill.storage.tables.formats import Format, get_input_format
from sentmill.storage.tables.parquet import get_class_names
from sentmill.storage.tables.partitions import add_partition_columns
from sentmill.storage.tables.reading import read_table

_LABEL_COLUMNS = {"label", "labels", "category", "class", "topic", "topics", "tags", "intent", "target", "relevant"}
_RATING_COLUMN = re.compile("score|rating|related|similar|label|gold", re.IGNORECASE)
_ID_COLUMN = re.compile(r"(?<![a-z])(id|index)$", re.IGNORECASE)


@dataclass
class LabeledRows:
    text_columns: list[str]
    label_column: str
    inputs: list[tuple[str, ...]] = field(default_factory=list)
    cells: list[str] = field(default_factory=list)
    # Why each of the other rows cannot be used.
    rejections: list[str] = field(default_factory=list)


def find_columns(
    path: Path, spec: LabeledSpec, scoring: type[ScoringSpec], is_rated: bool = False
) -> tuple[list[str], str]:
    """Return the text columns and the label column. `scoring` is the spec class of the model's task."""
    scoring_spec = scoring.parse({"text": spec.text})
    label = "+".join(parse_label_references(spec.label))
    cells = next(read_table(path, spec, select_column_names([*spec.text, *filter(None, [label])]))).cells
    cells = add_partition_columns(cells, path)
    names = cells.column_names
    if not cells.num_rows:
        raise InputError(f"{path} has no rows. Give a file of texts with their labels.")
    text_fields = [find_fields(reference, names, path) for reference in spec.text]
    texts = list(map(format_reference, text_fields))
    text_names = {format_reference([text_field]) for fields in text_fields for text_field in fields}
    labels = [name for name in names if normalize_name(name) in _LABEL_COLUMNS and name not in text_names]
    if is_rated:
        labels = _find_rating_columns(cells)
    elif scoring.text_count == 2:  # Beside pairs, a column such as `topic` or `target` is likelier to be a text.
        labels = [name for name in labels if normalize_name(name) == "label" or _is_binary(cells[name])]
    label_fields = find_fields(label, names, path) if label else []
    if len(label_fields) > 1 and scoring.text_count == 2:
        raise InputError("A pair of texts has one label. Pass --label once.")
    labels = [format_reference([label_field]) for label_field in label_fields] or labels
    if not texts:
        # Blanked, not dropped, so that an error lists the columns at their true positions.
        others = pa.table({name: pa.repeat(0, len(cells)) if name in labels else cells[name] for name in names})
        texts = scoring_spec.order_texts(infer_text_references(others, scoring.text_count, path))
        text_names = set(texts)
    labels = labels or [name for name in names if name not in text_names and not is_rated]
    if len(labels) > 1 and scoring.text_count == 2 and not is_rated:
        labels = [name for name in labels if _is_binary(cells[name])]
    if len(labels) != 1 and not label_fields:
        raise InputError(
            f"Cannot tell where the label is in {path}. Pass --label, choosing from {format_names(names)}."
        )
    for name in text_names.intersection(labels):
        raise InputError(f"{name!r} cannot be both the text and the label. Choose from {format_names(names)}.")
    return texts, "+".join(labels)


def read_labeled_rows(
    paths: Sequence[Path],
    spec: LabeledSpec,
    scoring: type[ScoringSpec],
    columns: tuple[list[str], str],
    known_labels: Collection[str] = (),
) -> LabeledRows:
    rows = LabeledRows(*columns)
    for table, cells in read_labeled_tables(paths, spec, scoring, columns, known_labels):
        for texts, cell, error in zip(shards.get_inputs(table), cells, table[shards.ERROR].to_pylist(), strict=True):
            if error:
                rows.rejections.append(error)
            else:
                rows.inputs.append(texts)
                rows.cells.append(cell)
    return rows


def read_labeled_tables(
    paths: Sequence[Path],
    spec: LabeledSpec,
    scoring: type[ScoringSpec],
    columns: tuple[list[str], str],
    known_labels: Collection[str] = (),
    sources: Mapping[str, str] | None = None,
) -> Iterator[tuple[pa.Table, list[str]]]:
    """Yield tables in the staged shard layout, each with its label cells. A row with an error has an empty cell.

    A file's own names for its numeric topics are used, unless `known_labels` has none of them. `sources` maps each
    path to the value of its `source` column.
    """
    text_columns, label_column = columns
    reader = RowReader(scoring.parse(spec.get_read_options() | {"text": text_columns}))
    uses_class_names = scoring.text_count == 1 and not getattr(spec, "label_names", None)
    for path in paths:
        class_names = _read_class_names(path, spec, label_column) if uses_class_names else {}
        if known_labels and not {*map(normalize_name, known_labels)} & {*map(normalize_name, class_names.values())}:
            class_names = {}
        fields: list[FieldPath] = []
        for table in reader.read(path, (sources or {}).get(str(path))):
            names = shards.list_columns_with_prefix(shards.CELL, table)
            cells = table.select(names).rename_columns([name.removeprefix(shards.CELL) for name in names])
            # Later rows of a JSON file may all lack the key.
            fields = fields or find_fields(label_column, cells.column_names, path)
            values = [convert_to_text(extract_field(cells, label, len(table))).to_pylist() for label in fields]
            label_cells = [
                "" if error else _convert_flags(row, fields, path) if len(fields) > 1 else (row[0] or "").strip()
                for error, *row in zip(table[shards.ERROR].to_pylist(), *values, strict=True)
            ]
            yield table, [_apply_class_names(cell, class_names) for cell in label_cells] if class_names else label_cells


def _convert_flags(flags: Sequence[str | None], fields: Sequence[FieldPath], path: Path) -> str:
    """Return the names of the `fields` whose flag is true, as a JSON array. An empty flag is false."""
    names = []
    for flag, label in zip(flags, fields, strict=True):
        is_set = parse_boolean(flag) if flag and flag.strip() else False
        if is_set is None:
            raise InputError(
                f"The column {format_reference([label])!r} of {path} holds {flag!r:.40}. "
                "With several --label columns, each must hold 0/1, true/false or yes/no."
            )
        names += [label[-1]] if is_set else []
    return json.dumps(names)


def _read_class_names(path: Path, spec: LabeledSpec, label_column: str) -> dict[str, str]:
    """Return the name of each numeric label, if the metadata of a Parquet file has them."""
    if get_input_format(path) != Format.PARQUET:
        return {}
    schema = next(read_table(path, spec)).cells.schema
    name = match_column(label_column, schema.names)
    return {str(index): label for index, label in enumerate(get_class_names(schema.field(name)))} if name else {}


def _apply_class_names(cell: str, class_names: dict[str, str]) -> str:
    """Return `cell`, a number or a JSON array of numbers, with names. Hugging Face stores -1 for a missing label."""
    if cell.startswith("["):
        return json.dumps([class_names.get(str(number), number) for number in json.loads(cell) if number != -1])
    return "" if cell == "-1" else class_names.get(cell, cell)


def _find_rating_columns(cells: pa.Table) -> list[str]:
    """Return the numeric non-id columns with a rating's name, or else fractions, or else repeated values."""
    numeric = {}
    for name in cells.column_names:
        ratings = [parse_rating(cell) for cell in convert_to_text(cells[name]).to_pylist() if cell]
        numbers = [rating for rating in ratings if rating is not None]
        if 2 * len(numbers) > len(ratings) and not _ID_COLUMN.search(name):
            numeric[name] = numbers
    named = [name for name in numeric if _RATING_COLUMN.search(name)]
    fractional = [name for name, numbers in numeric.items() if any(number % 1 for number in numbers)]
    return named or fractional or [name for name, numbers in numeric.items() if len({*numbers}) < len(numbers)]


def _is_binary(column: pa.ChunkedArray) -> bool:
    cells = [cell for cell in convert_to_text(column).to_pylist() if cell]
    return bool(cells) and all(parse_boolean(cell) is not None for cell in cells)
