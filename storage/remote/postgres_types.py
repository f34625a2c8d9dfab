"""Convert between Arrow columns and the CSV format of PostgreSQL's COPY."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from sentmill.storage.errors import InputError
from sentmill.storage.remote.sql_columns import find_sql_type, is_binary_type
from sentmill.storage.tables.cells import JSON, convert_to_json, convert_to_text
from sentmill.storage.tables.text_buffers import match_any_byte

# The keys are spelled as PostgreSQL's format_type spells them. Every other type is read as text.
_ARROW_TYPES = {
    "boolean": pa.bool_(),
    "smallint": pa.int16(),
    "integer": pa.int32(),
    "bigint": pa.int64(),
    "real": pa.float32(),
    "double precision": pa.float64(),
    "text": pa.string(),
    "character varying": pa.string(),
    "bytea": pa.binary(),
    "date": pa.date32(),
    "timestamp without time zone": pa.timestamp("us"),
    "timestamp with time zone": pa.timestamp("us", "UTC"),
    "json": JSON,
    "jsonb": JSON,
}
_JSON_ARRAY_TYPES = {
    f"{name}[]"
    for name in ("boolean", "smallint", "integer", "bigint", "real", "double precision", "text", "character varying")
}
_SQL_TYPES = {
    pa.types.is_boolean: "boolean",
    lambda data_type: data_type in (pa.int8(), pa.uint8(), pa.int16()): "smallint",
    lambda data_type: data_type in (pa.uint16(), pa.int32()): "integer",
    pa.types.is_uint64: "numeric(20,0)",
    pa.types.is_integer: "bigint",
    pa.types.is_float64: "double precision",
    pa.types.is_floating: "real",
    is_binary_type: "bytea",
    pa.types.is_date: "date",
    pa.types.is_time: "time",
    pa.types.is_duration: "interval",
    lambda data_type: pa.types.is_timestamp(data_type) and bool(data_type.tz): "timestamptz",
    pa.types.is_timestamp: "timestamp",
    lambda data_type: data_type == pa.uuid(): "uuid",
    lambda data_type: data_type == JSON or pa.types.is_nested(data_type): "jsonb",
}
_MAX_DECIMAL_PRECISION = 38
_DURATION_UNITS = {"s": " seconds", "ms": " milliseconds", "us": " microseconds"}
_decode_json = msgspec.json.Decoder(float_hook=str).decode


def choose_arrow_type(base_type: str, precision: int | None, scale: int | None) -> pa.DataType:
    """Return the Arrow type for the SQL type `base_type`, which has no modifiers."""
    if base_type == "numeric" and precision and 0 <= (scale or 0) <= precision <= _MAX_DECIMAL_PRECISION:
        return pa.decimal128(precision, scale or 0)
    # JSON holds a number of any precision, and an array of any dimension.
    return (
        JSON if base_type == "numeric" or base_type in _JSON_ARRAY_TYPES else _ARROW_TYPES.get(base_type, pa.string())
    )


def choose_sql_type(data_type: pa.DataType) -> str:
    if pa.types.is_decimal(data_type):
        return f"numeric({data_type.precision},{data_type.scale})"
    if _is_list_type(data_type):
        element_type = choose_sql_type(data_type.value_type)
        return f"{element_type}[]" if f"{element_type}[]" in _JSON_ARRAY_TYPES else "jsonb"
    return find_sql_type(data_type, _SQL_TYPES, "text")


def parse_rows(data: bytearray, schema: pa.Schema) -> pa.Table:
    """Parse whole rows. A column stays text if its type in `schema` cannot hold a value, such as an infinite date."""
    if not data:
        return schema.empty_table()
    texts = pyarrow.csv.read_csv(
        pa.BufferReader(pa.py_buffer(b"\n" + data)),  # Arrow would drop a byte order mark at the start.
        pyarrow.csv.ReadOptions(column_names=schema.names, skip_rows=1, use_threads=False, block_size=len(data) + 2),
        pyarrow.csv.ParseOptions(newlines_in_values=True, ignore_empty_lines=False),
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(schema.names, pa.string()),
            null_values=[""],
            strings_can_be_null=True,
            quoted_strings_can_be_null=False,
        ),
    )
    return pa.table([_parse_column(texts[field.name], field.type) for field in schema], names=schema.names)


def format_rows(columns: Sequence[pa.ChunkedArray], names: Sequence[str], sql_types: Sequence[str]) -> pa.Buffer:
    cells = []
    for column, name, sql_type in zip(columns, names, sql_types, strict=True):
        texts = _format_column(column, sql_type)
        if not pa.types.is_primitive(column.type):
            require_no_nul(texts, name)
            if match_any_byte(texts, lambda data: data == ord('"')).true_count:
                texts = pc.replace_substring(texts, '"', '""')
            texts = pc.binary_join_element_wise('"', texts, '"', "")
        cells.append(texts.fill_null(""))  # Only an unquoted empty cell is NULL.
    lines = pc.binary_join_element_wise(pc.binary_join_element_wise(*cells, ","), "\n", "")
    return pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "")[0].as_buffer()


def require_no_nul(texts: pa.Array, name: str) -> None:
    if match_any_byte(texts, lambda data: data == 0).true_count:
        raise InputError(
            f"The column {name!r} holds a NUL character, which PostgreSQL cannot store. Remove it, or write a file."
        )


def _is_list_type(data_type: pa.DataType) -> bool:
    return pa.types.is_list(data_type) or pa.types.is_large_list(data_type) or pa.types.is_fixed_size_list(data_type)


def _parse_column(texts: pa.ChunkedArray, data_type: pa.DataType) -> pa.Array | pa.ChunkedArray:
    if data_type == pa.bool_():
        return pc.equal(texts, "t")
    if data_type == pa.binary():
        return pa.array([text and bytes.fromhex(text[2:]) for text in texts.to_pylist()], data_type)
    with suppress(pa.ArrowInvalid):
        return texts.cast(data_type)
    return texts


def _format_column(column: pa.ChunkedArray, sql_type: str) -> pa.Array:
    """Return the text that the input function of `sql_type` takes for each cell."""
    data_type, values = column.type, column.combine_chunks()
    if sql_type.endswith("[]") and data_type == pa.list_(pa.float32()) and not values.flatten().null_count:
        numbers = pa.ListArray.from_arrays(values.offsets, values.values.cast(pa.string()))
        arrays = pc.binary_join_element_wise("{", pc.binary_join(numbers, ","), "}", "")
        return pc.if_else(values.is_valid(), arrays, None)
    if sql_type.endswith("[]") and (data_type == JSON or _is_list_type(data_type)):
        arrays = (_decode_json(source or "null") for source in convert_to_json(column).to_pylist())
        return pa.array([None if array is None else _format_array(array) for array in arrays], pa.string())
    if sql_type in ("json", "jsonb") and data_type == JSON:
        return values.storage
    if is_binary_type(data_type) and sql_type == "bytea":
        return pa.array([None if cell is None else f"\\x{cell.hex()}" for cell in values.to_pylist()], pa.string())
    if pa.types.is_duration(data_type):
        values = values.cast(pa.duration("us"), safe=False) if data_type.unit == "ns" else values
        return pc.binary_join_element_wise(values.cast(pa.string()), _DURATION_UNITS[values.type.unit], "")
    # `convert_to_text` would turn NaN into null.
    return values.cast(pa.string()) if pa.types.is_floating(data_type) else convert_to_text(column)


def _format_array(value: Any) -> str:
    if isinstance(value, list):
        return "{" + ",".join(map(_format_array, value)) + "}"
    return "NULL" if value is None else '"' + str(value).replace("\\", "\\\\").replace('"', '\\"') + '"'
