"""Read a job's files as one stream of rows, each with its texts or the reason it has none."""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from itertools import chain
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from sentmill.jobs.data.shards import CELL, ERROR, SOURCE, TEXT
from sentmill.jobs.scoring.spec import ScoringSpec
from sentmill.storage.errors import InputError
from sentmill.storage.tables.batch import Batch
from sentmill.storage.tables.cells import convert_to_text, is_structure, is_undecodable
from sentmill.storage.tables.columns import normalize_name, select_column_names
from sentmill.storage.tables.fields import (
    FieldPath,
    extract_field,
    find_fields,
    format_reference,
    infer_text_references,
    join_texts,
    parse_reference,
)
from sentmill.storage.tables.formats import Format, get_input_format
from sentmill.storage.tables.json_rows import UNPARSED
from sentmill.storage.tables.limits import MAX_CHARACTERS, create_too_long_error
from sentmill.storage.tables.partitions import add_partition_columns
from sentmill.storage.tables.reading import read_table

# How far to look for a JSON key, so that a mistyped name is still refused quickly.
_KEY_SEARCH_ROWS = 102_400


class RowReader:
    def __init__(self, spec: ScoringSpec) -> None:
        self._spec = spec
        # Chosen in the first file that has columns; later files must have the same names.
        self.text_columns: list[str] = []
        self._fields: dict[str, list[FieldPath]] = {}
        self._spellings: dict[str, str] = {}

    def read(self, path: Path, source: str | None = None) -> Iterator[pa.Table]:
        """Yield the tables of `path` in the staged shard layout, with `source` as an extra column."""
        # The first file's names mark a later table's header. In plain text, though, any line could hold them.
        has_header = self._spec.header is not False and get_input_format(path) not in (Format.TEXT, None)
        batches = read_table(
            path, self._spec, select_column_names(self._spec.text) or (self.text_columns if has_header else [])
        )
        first_batch = next(batches)
        if not first_batch.errors and not first_batch.cells.num_columns:
            return
        is_unparsed = all(first_batch.errors) and first_batch.cells.column_names == [UNPARSED]
        if not self.text_columns:
            if is_unparsed and first_batch.errors:
                raise InputError(f"{path}: {first_batch.errors[0]}. Save it with one JSON object to a line.")
            self.text_columns = self._choose_text_columns(first_batch, path)
        elif not is_unparsed:
            self._find_columns(self.text_columns, first_batch, path)
        for batch in chain([first_batch], batches):
            cells = add_partition_columns(batch.cells, path)
            yield self._build_staged_table(self._match_column_names(cells), batch.errors, path, source)

    def list_text_fields(self) -> list[list[FieldPath]]:
        return [self._fields[name] for name in self.text_columns]

    def _choose_text_columns(self, first_batch: Batch, path: Path) -> list[str]:
        if self._spec.text:
            return self._find_columns(self._spec.text, first_batch, path)
        if not first_batch.errors:
            return []
        if not first_batch.cells.num_columns:
            raise InputError(f"The first rows of {path} are empty objects. Name the key of the text with --text.")
        inferred = infer_text_references(
            _select_valid_cells(self._match_column_names(first_batch.cells), first_batch.errors),
            self._spec.text_count,
            path,
        )
        return self._find_columns(self._spec.order_texts(inferred), first_batch, path)

    def _find_columns(self, references: Sequence[str], first_batch: Batch, path: Path) -> list[str]:
        """Return `references` in the file's spelling, and record the fields that each one joins."""
        cells = self._match_column_names(first_batch.cells)
        names, row_count = cells.column_names, len(first_batch.errors)
        is_json = get_input_format(path) in (Format.JSON, Format.JSON_LINES)
        if is_json and not all(parse_reference(name, names) for name in select_column_names(references)):
            searched_row_count = 0
            for batch in read_table(path, self._spec, select_column_names(references)):
                searched_row_count += len(batch.errors)
                later_cells = self._match_column_names(batch.cells)
                names = list(dict.fromkeys([*names, *later_cells.column_names]))
                if all(parse_reference(name, names) for name in references) or searched_row_count >= _KEY_SEARCH_ROWS:
                    break
        matches = [find_fields(reference, names, path) for reference in references]
        for field in chain.from_iterable(matches):
            column, name = extract_field(cells, field, row_count), format_reference([field])
            # In a later file, JSON lists are invalid rows like any others.
            all_structures = not self.text_columns and 0 < is_structure(column).true_count == row_count
            if all_structures or pa.types.is_nested(column.type):
                raise InputError(
                    f"The column {name!r} of {path} holds lists or records. "
                    f"Name a text column with --text, or a nested field as in --text {name}.KEY."
                )
            if len(field) > 1 and not self.text_columns and not self._has_nested_field(field, path):
                raise InputError(f"The column {field[0]!r} of {path} has no field {name!r}. Correct --text.")
        for fields in matches:
            self._fields.setdefault(format_reference(fields), fields)
        return list(map(format_reference, matches))

    def _has_nested_field(self, field: FieldPath, path: Path) -> bool:
        """Return whether one of the first rows of `path` has `field`, or there are no rows."""
        row_count = 0
        for batch in read_table(path, self._spec, select_column_names(self._spec.text)):
            column = extract_field(batch.cells, field, len(batch.errors))
            if column.null_count < len(column):
                return True
            if (row_count := row_count + len(column)) >= _KEY_SEARCH_ROWS:
                break
        return not row_count

    def _match_column_names(self, cells: pa.Table) -> pa.Table:
        """Return `cells` with its columns renamed, case-insensitively, to the first file's spelling."""
        present = set(cells.column_names)
        normalized_names = [normalize_name(name) for name in cells.column_names]
        names = []
        for name, key in zip(cells.column_names, normalized_names, strict=True):
            known = self._spellings.setdefault(key, name)
            names.append(name if known in present or normalized_names.count(key) > 1 else known)
        return cells.rename_columns(names)

    def _build_staged_table(
        self, cells: pa.Table, read_errors: Sequence[str | None], path: Path, source: str | None
    ) -> pa.Table:
        row_count = len(read_errors)
        columns = {CELL + name: cells[name] for name in cells.column_names}
        errors = [pa.array(read_errors, pa.string()) if any(read_errors) else pa.nulls(row_count, pa.string())]
        for position, name in enumerate(self.text_columns):
            field_columns = [extract_field(cells, field, row_count) for field in self._fields[name]]
            texts = columns[f"{TEXT}{position}"] = join_texts([convert_to_text(column) for column in field_columns])
            byte_counts = pc.binary_length(texts)
            may_be_too_long = (pc.max(byte_counts).as_py() or 0) > MAX_CHARACTERS
            if may_be_too_long and pc.max(pc.utf8_length(texts)).as_py() > MAX_CHARACTERS:
                raise create_too_long_error(f"A text in the column {name!r}", path)
            masks = {
                f"missing text in {name}": texts.is_null(),
                f"empty text in {name}": _is_blank(texts),
                f"{name} holds a list, an object or a boolean, not text": _match_any(is_structure, field_columns),
                f"{name} holds bytes that are not UTF-8 text": _match_any(is_undecodable, field_columns),
            }
            errors += [pc.if_else(mask, message, None) for message, mask in masks.items() if mask.true_count]
        columns[ERROR] = pc.coalesce(*errors) if len(errors) > 1 else errors[0]
        if source is not None:
            columns[SOURCE] = pa.repeat(source, row_count)
        return pa.table(columns)


def _match_any(predicate: Callable[[pa.ChunkedArray], pa.Array], field_columns: Sequence[pa.ChunkedArray]) -> pa.Array:
    return reduce(pc.or_, (predicate(column).fill_null(False) for column in field_columns))


def _is_blank(texts: pa.Array) -> pa.Array:
    """Return a mask of the blank `texts`. Trimming copies, so texts that start with printable ASCII are skipped."""
    initials = pc.binary_slice(texts.view(pa.binary()), 0, 1)
    may_be_blank = pc.or_(pc.less_equal(initials, b" "), pc.greater(initials, b"~")).fill_null(False)
    is_blank = pc.equal(pc.utf8_trim_whitespace(texts.filter(may_be_blank)), "")
    return pc.replace_with_mask(may_be_blank, may_be_blank, is_blank)


def _select_valid_cells(cells: pa.Table, errors: Sequence[str | None]) -> pa.Table:
    """Return `cells` without the rows that have `errors`, and without the columns that only they fill."""
    valid = cells.filter(pa.array([error is None for error in errors]))
    if not len(valid):
        return cells
    return valid.select(
        [
            name
            for name in cells.column_names
            if valid[name].null_count < len(valid) or cells[name].null_count == len(cells)
        ]
    )
