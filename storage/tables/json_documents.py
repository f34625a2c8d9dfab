"""Find the rows in a file that is one JSON object: an API response, or a pandas data frame in any orientation."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
from msgspec import Raw

from sentmill.storage.errors import InputError
from sentmill.storage.tables.batch import deduplicate_names
from sentmill.storage.tables.columns import normalize_name
from sentmill.storage.tables.fields import parse_reference

Members = dict[str, Raw]
# An array of strings under another key may be a field of a single row, such as its tags.
_STRING_ROW_KEYS = {"data", "rows", "records", "items", "results", "texts", "sentences", "documents"}
_MAX_DEPTH = 4
_decode_object = msgspec.json.Decoder(Members).decode
_decode_array = msgspec.json.Decoder(list[Raw]).decode


def find_rows(source: str, path: Path, key: str | None, expected_columns: Sequence[str]) -> Sequence[Raw | Members]:
    """Return the rows of the JSON object `source`. `key` selects one of several arrays of rows."""
    members = _decode_object(source)
    strings = [name for name, value in members.items() if _get_first_byte(value) == b'"']
    if key is None and _has_columns(strings, expected_columns or ["text"]):
        return [members]
    if key is None and (rows := _transpose_columns(members, expected_columns)) is not None:
        return rows
    if arrays := _find_row_arrays(members, key):
        return _choose_array(arrays, path, expected_columns)
    if key is not None:
        raise InputError(f"{path} has no array of rows under the key {key!r}. Correct --sheet, or leave it out.")
    if {*map(_get_first_byte, members.values())} == {b"{"} and not (
        expected_columns and _has_columns([*members], expected_columns)
    ):
        return _add_index([_decode_object(value) for value in members.values()], list(members))
    return [members]


def _transpose_columns(members: Members, expected_columns: Sequence[str]) -> list[Members] | None:
    """Return the rows of pandas' `split` or `columns` orientation, or of arrays of equal length. Otherwise None."""
    first_bytes = {*map(_get_first_byte, members.values())}
    if first_bytes == {b"["} and members.keys() - {"index"} == {"columns", "data"}:
        names = deduplicate_names(str(name) for name in msgspec.json.decode(members["columns"]))
        rows = [dict(zip(names, _decode_array(row), strict=True)) for row in _decode_array(members["data"])]
        return _add_index(rows, [str(label) for label in msgspec.json.decode(members.get("index", b"[]"))])
    if first_bytes == {b"["}:
        arrays = [_decode_array(value) for value in members.values()]
        is_row_array = [bool(array) and _get_first_byte(array[0]) == b"{" for array in arrays]
        if len({*map(len, arrays)}) == 1 and not all(is_row_array) and members.keys() != {"data"}:
            return [dict(zip(members, cells, strict=True)) for cells in zip(*arrays, strict=True)]
    if first_bytes == {b"{"} and not all(map(str.isdecimal, members)):
        columns = {name: _decode_object(value) for name, value in members.items()}
        index = list(next(iter(columns.values())))
        has_names = _has_columns([*members], expected_columns or ["text"]) and not any(
            "." in name for name in expected_columns
        )
        if all(list(column) == index for column in columns.values()) and (has_names or all(map(str.isdecimal, index))):
            return _add_index([{name: column[label] for name, column in columns.items()} for label in index], index)
    return None


def _add_index(rows: list[Members], index: list[str]) -> list[Members]:
    """Return `rows` with a first column `index`, unless the `index` labels are pandas' default of 0, 1, 2."""
    if index == [*map(str, range(len(index)))]:
        return rows
    return [
        {deduplicate_names([*row, "index"])[-1]: Raw(msgspec.json.encode(label))} | row
        for label, row in zip(index, rows, strict=True)
    ]


def _find_row_arrays(members: Members, key: str | None) -> dict[str, list[Raw]]:
    """Return the arrays of rows at the least depth that has any, by their dotted keys. `key` selects one."""
    for _ in range(_MAX_DEPTH):
        if arrays := {name: rows for name, rows in _iterate_row_arrays(members) if key in (None, name)}:
            return arrays
        members = {
            f"{name}.{child_name}": child
            for name, value in members.items()
            if _get_first_byte(value) == b"{" and not name.isdecimal()
            for child_name, child in _decode_object(value).items()
        }
    return {}


def _iterate_row_arrays(members: Members) -> Iterator[tuple[str, list[Raw]]]:
    for name, value in members.items():
        if _get_first_byte(value) == b"[":
            items = _decode_array(value)
            first_byte = _get_first_byte(items[0]) if items else b'"'
            if first_byte == b"{" or (
                first_byte == b'"' and normalize_name(name.rpartition(".")[2]) in _STRING_ROW_KEYS
            ):
                yield name, items


def _choose_array(arrays: dict[str, list[Raw]], path: Path, expected_columns: Sequence[str]) -> list[Raw]:
    candidates = {name: rows for name, rows in arrays.items() if rows}
    matches = [
        name
        for name, rows in candidates.items()
        if _get_first_byte(rows[0]) == b'"' or _has_columns([*_decode_object(rows[0])], expected_columns or ["text"])
    ]
    if len(selected := matches or list(candidates)) > 1:
        raise InputError(f"{path} has several arrays of rows: {', '.join(selected[:30])}. Choose one with --sheet KEY.")
    return arrays[selected[0]] if selected else []


def _has_columns(names: Sequence[str], references: Sequence[str]) -> bool:
    return all(parse_reference(reference, names) for reference in references)


def _get_first_byte(value: Raw) -> bytes:
    return bytes(memoryview(value)[:1])
