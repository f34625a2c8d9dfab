"""Text references that are more than a column name: `subject+body` joins columns, and `comment.body` is nested."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from sentmill.storage.errors import InputError
from sentmill.storage.tables.cells import JSON, convert_to_json, convert_to_text, is_text_type
from sentmill.storage.tables.columns import SAMPLE_ROWS, find_column, infer_text_columns, is_phrase, match_column

# A column name, followed by the keys or list indices of a nested field.
FieldPath = tuple[str, ...]
_MAX_DEPTH = 4
_decode_container = msgspec.json.Decoder(dict[str, msgspec.Raw] | list[msgspec.Raw]).decode


def parse_reference(reference: str, names: Sequence[str]) -> list[FieldPath]:
    """Return the fields that `reference` joins, or [] if one is not in the columns `names`. An exact name wins."""
    if (name := match_column(reference, names)) is not None:
        return [(name,)]
    # Names may contain either separator, so each position is tried, starting with the longest prefix.
    for index in reversed(range(len(reference))):
        if (
            reference[index] == "+"
            and (first := _parse_field(reference[:index], names))
            and (others := parse_reference(reference[index + 1 :], names))
        ):
            return [first, *others]
    return [field] if (field := _parse_field(reference, names)) else []


def find_fields(reference: str, names: Sequence[str], path: Path) -> list[FieldPath]:
    """Return the result of `parse_reference`. Raise `InputError` if it is empty."""
    return parse_reference(reference, names) or [(find_column(reference, names, path),)]


def format_reference(fields: Sequence[FieldPath]) -> str:
    return "+".join(map(".".join, fields))


def extract_field(cells: pa.Table, field: FieldPath, row_count: int) -> pa.ChunkedArray:
    """Return the values of `field`, with null for the rows that lack it."""
    name, *keys = field
    if name not in cells.column_names:
        return pa.chunked_array([pa.nulls(row_count, pa.string())])
    column = cells[name]
    while keys and pa.types.is_struct(column.type) and keys[0] in column.type.names:
        column = pc.struct_field(column, [column.type.get_field_index(keys.pop(0))])
    if not keys:
        return column
    values = [_get_nested_value(source, keys) for source in _list_sources(column)]
    return pa.chunked_array([pa.ExtensionArray.from_storage(JSON, pa.array(values, pa.string()))])


def join_texts(parts: Sequence[pa.Array]) -> pa.Array:
    """Return the `parts` of each row joined by a space. Null and empty parts are skipped."""
    joined = parts[0]
    for part in parts[1:]:
        left, right = (pc.if_else(pc.equal(texts, ""), None, texts) for texts in (joined, part))
        joined = pc.coalesce(pc.binary_join_element_wise(left, right, " "), left, right, joined, part)
    return joined


def infer_text_references(cells: pa.Table, count: int, path: Path) -> list[str]:
    """Return the result of `infer_text_columns`. Raise `InputError` if a nested field may be the text instead."""
    sample = cells.slice(0, SAMPLE_ROWS)
    nested_sizes: dict[str, int] = {}
    for name in sample.column_names:
        if sample[name].type == JSON or pa.types.is_nested(sample[name].type):
            for source in _list_sources(sample[name]):
                for reference, text in _iterate_nested_strings(name, source, _MAX_DEPTH):
                    if is_phrase(text):
                        nested_sizes[reference] = nested_sizes.get(reference, 0) + len(text)
    if not nested_sizes:
        return infer_text_columns(cells, count, path)
    longest = max(nested_sizes, key=nested_sizes.__getitem__)
    with suppress(InputError):
        names = infer_text_columns(cells, count, path)
        sizes = [pc.sum(pc.utf8_length(convert_to_text(sample[name]))).as_py() or 0 for name in names]
        if [name.lower() for name in names] == ["text"] or (
            min(sizes) > nested_sizes[longest] and not any(longest.startswith(f"{name}.") for name in names)
        ):
            return names
    raise InputError(
        f"Cannot tell where the text is in {path}, which holds lists or records. Pass --text with a nested field, "
        f"such as --text {longest}, or with one of the columns {', '.join(cells.column_names[:30])}."
    )


def _parse_field(reference: str, names: Sequence[str]) -> FieldPath | None:
    components = reference.split(".")
    for count in range(len(components), 0, -1):
        name = match_column(".".join(components[:count]), names)
        if name is not None and "+" not in "".join(components[count:]):
            return name, *components[count:]
    return None


def _list_sources(column: pa.ChunkedArray) -> list[bytes | None]:
    """Return the JSON source of each cell. A text cell may hold JSON, as in a database export."""
    is_text = column.type != JSON and is_text_type(column.type)
    return (convert_to_text if is_text else convert_to_json)(column).view(pa.binary()).to_pylist()


def _decode_members(source: bytes | None) -> dict[str, msgspec.Raw]:
    """Return the members of a JSON object, or the items of an array by index. Other values have none."""
    if not source or source[0] not in b"{[":
        return {}
    try:
        members = _decode_container(source)
    except (msgspec.DecodeError, RecursionError):
        return {}
    return members if isinstance(members, dict) else {str(index): item for index, item in enumerate(members)}


def _get_nested_value(source: bytes | None, keys: Sequence[str]) -> bytes | None:
    for key in keys:
        members = _decode_members(source)
        name = key if key in members else next((name for name in members if name.lower() == key.lower()), None)
        source = None if name is None else bytes(members[name])
    return source


def _iterate_nested_strings(reference: str, source: bytes | None, depth: int) -> Iterator[tuple[str, str]]:
    for key, value in _decode_members(source).items() if depth else ():
        child = bytes(value)
        if key.isdecimal() and child[0] not in b"{[":  # A list of scalars, such as tags or a vector.
            return
        if child.startswith(b'"'):
            yield f"{reference}.{key}", child.decode()
        else:
            yield from _iterate_nested_strings(f"{reference}.{key}", child, depth - 1)
