"""Read JSON Lines, arrays and objects. Values are kept as source text, so that none is rounded or retyped."""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial
from itertools import count, islice
from pathlib import Path
from typing import Literal

import msgspec
import pyarrow as pa

from sentmill.storage.errors import InputError
from sentmill.storage.tables.batch import Batch
from sentmill.storage.tables.blocks import BlockReader, collect_batches
from sentmill.storage.tables.formats import Format, get_input_format
from sentmill.storage.tables.json_blocks import parse_block
from sentmill.storage.tables.json_documents import find_rows
from sentmill.storage.tables.limits import MAX_CHARACTERS, MAX_DOCUMENT_BYTES, check_column_count, create_too_long_error
from sentmill.storage.tables.options import ReadOptions
from sentmill.storage.tables.text_files import UNDECODABLE, TextFile

# Holds the source of a row that is not a JSON object, so that it is not lost.
UNPARSED = "unparsed"
_decode_object = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
# Only finds where an item ends, and is more lenient than msgspec, so that only the invalid item is rejected.
_scan_item = json.JSONDecoder(parse_int=str, parse_float=str, strict=False).raw_decode
_ARRAY_START = re.compile(r"\ufeff?\s*\[\s*")
_ARRAY_END = re.compile(r"\]\s*\Z")
_SEPARATOR = re.compile(r"\s*,?\s*")
_STRING_OR_NAN = re.compile(r'("(?:[^"\\]|\\.)*+")|NaN|-?Infinity')
# The first two alternatives consume an escaped backslash and a valid pair.
_LONE_SURROGATE = re.compile(r"(\\\\|\\ud[89ab]..\\ud[c-f]..)|\\ud[89a-f][0-9a-f]{2}", re.IGNORECASE)

_Row = tuple[dict[str, bytes], str | None]


def read_json(path: Path, options: ReadOptions, expected_columns: Sequence[str]) -> Iterator[Batch]:
    file = TextFile(path, options.encoding, options.skip_rows)
    keys: dict[str, None] = {}
    items: Iterable[_Row | pa.Table]
    if (rows := find_document_rows(file, options, expected_columns)) is not None:
        items = _parse_items((msgspec.json.encode(row).decode() for row in rows), file)
    elif _detect_layout(file) == "array":
        items = _parse_items(_read_items(file), file)
    else:
        items = _read_line_items(file, keys)
    yield from collect_batches(
        items, lambda row: sum(map(len, row[0].values())), lambda rows: _build_batch(rows, keys, path)
    )


def find_document_rows(
    file: TextFile, options: ReadOptions, expected_columns: Sequence[str]
) -> Sequence[object] | None:
    """Return the rows of a file that is one JSON object, or None for an array or JSON Lines."""
    if _detect_layout(file) != "object":
        return None
    with file.open() as stream:
        chunks = list(islice(iter(partial(stream.read, 1 << 20), ""), (MAX_DOCUMENT_BYTES >> 20) + 1))
    if len(chunks) > MAX_DOCUMENT_BYTES >> 20:
        raise InputError(f"{file.path} is a JSON object of over {MAX_DOCUMENT_BYTES >> 30} GiB. Save it as JSON Lines.")
    source = "".join(chunks).removeprefix("\ufeff")
    del chunks
    if UNDECODABLE in source:
        raise InputError(f"{file.path} is not valid {file.encoding}. Correct it, or name the file's --encoding.")
    try:
        return find_rows(_repair_json(source), file.path, options.sheet, expected_columns)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise InputError(
            f"{file.path} is not a JSON object that holds rows: {error}. Save them one to a line, or as a JSON array."
        ) from error


def _detect_layout(file: TextFile) -> Literal["lines", "array", "object"]:
    if file.first_line_number > 1:
        return "lines"
    is_json = get_input_format(file.path) == Format.JSON
    with file.open() as stream:
        lines = (line.strip("\ufeff \t\r\n") for line in iter(partial(stream.readline, MAX_CHARACTERS), ""))
        first, second, *_ = [*(line.replace(UNDECODABLE, "") for line in islice(filter(None, lines), 2)), "", ""]
        has_prefix = is_json and not first.startswith(("[", "{")) and second.startswith("{")
        if has_prefix and not next(filter(None, lines), "").startswith("{"):
            raise InputError(f"{file.path} has text above its JSON object: {first[:40]!r}. Remove all but the object.")
    # An invalid first line of JSON Lines may open with a bracket too, but then a whole row follows it.
    if not first.endswith(("[", ",")) and not _parse_row(second, "")[1]:
        return "lines"
    if first.startswith("["):
        return "array"
    if second == "[" and not first.startswith("{"):
        raise InputError(f"{file.path} has text above its JSON array: {first[:40]!r}. Remove all but the array.")
    is_object = is_json and first.startswith("{") and (not second or _parse_row(first, "")[1])
    return "object" if is_object or first == "{" else "lines"


def _build_batch(rows: list[_Row], keys: dict[str, None], path: Path) -> Batch:
    """Add the keys of `rows` to `keys`."""
    # The keys of valid rows come first, so that an invalid first line shifts no column's position.
    names = dict.fromkeys(name for cells, _ in sorted(rows, key=lambda row: bool(row[1])) for name in cells)
    keys.update(names)
    check_column_count(len(keys), path)
    columns = {name: pa.array([cells.get(name) for cells, _ in rows], pa.string()) for name in names}
    json_columns = {name: pa.ExtensionArray.from_storage(pa.json_(), column) for name, column in columns.items()}
    return Batch(pa.table(json_columns), [error for _, error in rows])


def _read_line_items(file: TextFile, keys: Collection[str]) -> Iterator[_Row | pa.Table]:
    """Yield a table for each well-formed block with only the `keys` of earlier batches, and the rows of every other."""
    with file.open() as stream:
        for block in BlockReader(file, stream).read_blocks():
            if keys and block.is_regular and (table := parse_block(block.data, tuple(keys))) is not None:
                yield table
                continue
            for number, line in enumerate(file.split_lines(block.decode()), start=block.line_number):
                if UNDECODABLE in line:
                    yield _create_unparsed_row(line.replace(UNDECODABLE, "\ufffd"), file.format_decode_error(number))
                elif line.strip():
                    yield _parse_row(line, f"line {number}")


def _parse_items(items: Iterable[str], file: TextFile) -> Iterator[_Row]:
    for number, item in enumerate(items, start=1):
        if UNDECODABLE in item:
            yield _create_unparsed_row(
                item.replace(UNDECODABLE, "\ufffd"), f"item {number} is not valid {file.encoding}"
            )
            continue
        cells, error = _parse_row(f'{{"text": {item}}}' if item.startswith('"') else item, f"item {number}")
        yield {name: msgspec.json.format(value, indent=0) for name, value in cells.items()}, error


def _read_items(file: TextFile) -> Iterator[str]:
    """Yield the source of each item. More than `MAX_CHARACTERS` is buffered, so that no valid item is truncated."""
    with file.open() as text:
        buffer, position, separator = "", 0, _ARRAY_START
        chunks = iter(partial(text.read, 2 * MAX_CHARACTERS), "")
        for number in count(1):
            if len(buffer) - position <= MAX_CHARACTERS and (chunk := next(chunks, "")):
                buffer, position = buffer[position:] + chunk, 0
            start = _find_match_end(separator, buffer, position)
            if _ARRAY_END.match(buffer, start) and all(map(str.isspace, chunks)):
                return
            try:
                position, separator = _scan_item(buffer, start)[1], _SEPARATOR
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", "Too deeply nested").removesuffix(" starting at")
                position = len(buffer) if cause.startswith("Unterminated") else getattr(error, "pos", start)
                if position - start <= MAX_CHARACTERS:
                    raise InputError(
                        f"{file.path} is not a JSON array of rows. {cause} in item {number:,}: "
                        f"{buffer[start : start + 60]!r}. Correct it, or write one object to a line."
                    ) from error
            if position - start > MAX_CHARACTERS:
                raise create_too_long_error(f"Item {number:,}", file.path)
            yield buffer[start:position]


def _find_match_end(pattern: re.Pattern[str], text: str, position: int) -> int:
    return match.end() if (match := pattern.match(text, position)) else position


def _repair_json(source: str) -> str:
    """Return `source` with null for Python's NaN and Infinity, and U+FFFD for half of a surrogate pair."""
    if "NaN" in source or "Infinity" in source:
        source = _STRING_OR_NAN.sub(lambda match: match[1] or "null", source)
    if "\\ud" in source or "\\uD" in source:
        source = _LONE_SURROGATE.sub(lambda match: match[1] or "\\ufffd", source)
    return source


def _parse_row(source: str, location: str) -> _Row:
    try:
        return {name: bytes(value) for name, value in _decode_object(_repair_json(source)).items()}, None
    except (msgspec.DecodeError, RecursionError) as error:
        return _create_unparsed_row(source, f"{location} is not a JSON object: {error}")


def _create_unparsed_row(source: str, error: str) -> _Row:
    return {UNPARSED: msgspec.json.encode(source.rstrip("\r\n"))}, error
