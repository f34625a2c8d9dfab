"""Convert cells of any Arrow type to text or JSON. Columns read from JSON have the `arrow.json` type."""

from base64 import b64encode
from collections.abc import Callable, Iterable
from contextlib import suppress

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from sentmill.storage.tables.text_buffers import match_any_byte

JSON = pa.json_()
BINARY = (pa.binary(), pa.large_binary())
_encode = msgspec.json.Encoder(enc_hook=str).encode


def is_text_type(data_type: pa.DataType) -> bool:
    data_type = data_type.value_type if pa.types.is_dictionary(data_type) else data_type
    return data_type in (JSON, pa.string(), pa.large_string(), pa.string_view(), pa.null(), *BINARY)


def is_structure(column: pa.ChunkedArray) -> pa.Array:
    """Return a mask of the cells that are JSON arrays, objects or booleans, with null for missing cells."""
    if column.type != JSON:
        return pa.repeat(False, len(column))
    source = _to_plain_array(column)
    first_bytes = pc.binary_slice(source.view(pa.binary()), 0, 1)
    return pc.if_else(pc.equal(source, "null"), None, pc.is_in(first_bytes, pa.array([b"[", b"{", b"t", b"f"])))


def is_undecodable(column: pa.ChunkedArray) -> pa.Array:
    """Return a mask of the binary cells that are not valid UTF-8."""
    if column.type not in BINARY:
        return pa.repeat(False, len(column))
    return pc.not_equal(convert_to_text(column).cast(column.type), _to_plain_array(column))


def map_leaf_types(data_type: pa.DataType, replace: Callable[[pa.DataType], pa.DataType]) -> pa.DataType:
    """Return `data_type` with `replace` applied to each leaf type."""

    def map_field(field: pa.Field) -> pa.Field:
        return field.with_type(map_leaf_types(field.type, replace))

    if pa.types.is_struct(data_type):
        return pa.struct(map(map_field, data_type))
    if pa.types.is_map(data_type):
        return pa.map_(map_field(data_type.key_field), map_field(data_type.item_field), data_type.keys_sorted)
    if pa.types.is_large_list(data_type):
        return pa.large_list(map_field(data_type.value_field))
    if pa.types.is_list(data_type) or pa.types.is_fixed_size_list(data_type):
        return pa.list_(map_field(data_type.value_field), getattr(data_type, "list_size", -1))
    return replace(data_type)


def convert_to_text(column: pa.ChunkedArray) -> pa.Array:
    """Return the cells as a spreadsheet displays them, with lists and objects as JSON."""
    values = _to_plain_array(column)
    if column.type == JSON:
        return _decode_json_texts(values)
    if values.type in BINARY:
        return pa.array([cell and _decode_bytes(cell) for cell in values.to_pylist()], pa.string())
    if pa.types.is_floating(values.type):
        texts = convert_to_json(column)
        if (is_infinite := pc.is_inf(values)).true_count:  # JSON has no literal for infinity.
            texts = pc.if_else(is_infinite, values.cast(pa.float64()).cast(pa.string()), texts)
        return pc.if_else(pc.is_null(values, nan_is_null=True), None, texts)
    if values.type == pa.timestamp("ms"):
        # Parquet has no coarser unit, so second timestamps are read back as milliseconds.
        return pc.replace_substring_regex(values.cast(pa.string()), r"\.000$", "")
    if not pa.types.is_nested(values.type) and not isinstance(values.type, pa.BaseExtensionType):
        with suppress(pa.ArrowException):
            return values.cast(pa.string())
    return _decode_json_texts(convert_to_json(column))


def convert_to_json(column: pa.ChunkedArray) -> pa.Array:
    """Return the JSON source of each cell, or null where a row read from JSON lacked the key."""
    values = _to_plain_array(column)
    if column.type == JSON:
        # In JSON a line break is only whitespace, but it would split a JSON Lines row.
        has_line_break = _contains_byte(values, ord("\n")).true_count or _contains_byte(values, ord("\r")).true_count
        return pc.replace_substring_regex(values, r"[\r\n]\s*", "") if has_line_break else values
    if pa.types.is_boolean(values.type) or pa.types.is_integer(values.type) or pa.types.is_null(values.type):
        return values.cast(pa.string()).fill_null("null")
    if values.type == pa.string():
        return _encode_json_strings(values)
    if values.type == pa.list_(pa.float32()):
        # Embeddings. Arrow prints the fewest digits that give the same float32, and many times faster.
        numbers = pc.if_else(pc.is_finite(values.values), values.values.cast(pa.string()), "null").fill_null("null")
        joined = pc.binary_join(pa.ListArray.from_arrays(values.offsets, numbers), ",")
        return pc.if_else(values.is_valid(), pc.binary_join_element_wise("[", joined, "]", ""), "null")
    if values.type == pa.float32():
        values = values.cast(pa.string()).cast(pa.float64())
    elif values.type in (*BINARY, pa.timestamp("ms")):
        values = convert_to_text(column)
    else:
        # Python's datetime supports neither nanoseconds nor years past 9999.
        values = values.cast(
            map_leaf_types(values.type, lambda data_type: pa.string() if pa.types.is_temporal(data_type) else data_type)
        )
    if values.type == pa.float64() and len(values):
        # One call for the whole column. A null becomes NaN, which is encoded as null.
        numbers = _encode(values.to_numpy(zero_copy_only=False).tolist())[1:-1]
        return pc.split_pattern(pa.array([numbers], pa.string()), ",").values
    return pa.array([_encode(value) for value in values.to_pylist()], pa.string())


def infer_native_type(json_columns: Callable[[], Iterable[pa.ChunkedArray]]) -> pa.DataType:
    """Return the Parquet type that represents all values of `json_columns` exactly, or string if there is none."""
    try:
        schemas = [pa.schema({"cell": pa.array(_decode_json(column)).type}) for column in json_columns()]
        data_type = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
        for schema, column in zip(schemas, json_columns(), strict=True):
            if schema.field(0).type != data_type:
                convert_column(column, data_type)  # Fails where a big integer would be rounded to a float.
    except (pa.ArrowException, OverflowError, ValueError):
        return pa.string()
    return pa.string() if "struct<>" in str(data_type) else data_type  # Parquet has no empty object.


def convert_column(column: pa.ChunkedArray, data_type: pa.DataType) -> pa.Array | pa.ChunkedArray:
    if column.type == data_type:
        return column
    if data_type == pa.string():
        return convert_to_text(column)
    return pa.array(_decode_json(column), data_type) if column.type == JSON else column.cast(data_type)


def _to_plain_array(column: pa.ChunkedArray) -> pa.Array:
    values = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if column.type == JSON:
        return values.storage
    return values.dictionary_decode() if pa.types.is_dictionary(values.type) else values


def _decode_bytes(cell: bytes) -> str:
    """Return `cell` as UTF-8 text, which old Parquet writers store as binary, or else as base64."""
    try:
        return cell.decode()
    except UnicodeDecodeError:
        return b64encode(cell).decode()


def _decode_json(column: pa.ChunkedArray) -> list[object]:
    return [msgspec.json.decode(source or "null") for source in _to_plain_array(column).to_pylist()]


def _decode_json_texts(sources: pa.Array) -> pa.Array:
    """Decode JSON strings, turn JSON null into null, and keep the source of every other value."""
    is_string = pc.starts_with(sources, '"').fill_null(False)
    texts = pc.binary_slice(sources.view(pa.binary()), 1, -1).view(pa.string())
    if is_string.false_count:
        texts = pc.if_else(is_string, texts, pc.if_else(pc.equal(sources, "null"), None, sources))
    is_escaped = pc.and_(is_string, _contains_byte(sources, ord("\\")))
    if not is_escaped.true_count:
        return texts
    decoded = list(map(msgspec.json.decode, sources.filter(is_escaped).view(pa.binary()).to_pylist()))
    return pc.replace_with_mask(texts, is_escaped, pa.array(decoded, pa.string()))


def _encode_json_strings(texts: pa.Array) -> pa.Array:
    """Return `texts` as JSON strings. Only values that need escapes are encoded in Python."""
    sources = pc.binary_join_element_wise('"', texts, '"', "").fill_null("null")
    needs_escapes = match_any_byte(texts, lambda data: (data < ord(" ")) | (data == ord('"')) | (data == ord("\\")))
    if not needs_escapes.true_count:
        return sources
    encoded = list(map(_encode, texts.filter(needs_escapes).to_pylist()))
    return pc.replace_with_mask(sources, needs_escapes, pa.array(encoded, pa.string()))


def _contains_byte(texts: pa.Array, code: int) -> pa.Array:
    return match_any_byte(texts, lambda data: data == code)
