"""Convert a column between Python values and an Arrow array that Parquet can store."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import date, time, timedelta
from numbers import Number
from typing import Any, TypeAlias
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

ArrowColumn: TypeAlias = pa.Array | pa.ChunkedArray

# Arrow raises built-in exception types as well as its own for values that it cannot convert.
CONVERSION_ERRORS = (pa.ArrowException, TypeError, ValueError, OverflowError)
_LONE_SURROGATES = re.compile(r"[\ud800-\udfff]")


def convert_values(values: Sequence[Any]) -> ArrowColumn:
    """Convert `values` to Arrow: None, NaN, NA and NaT to null, and values of mixed types to JSON."""
    with suppress(*CONVERSION_ERRORS):
        return require_storable(pa.array(values, from_pandas=True))
    return pa.array([_encode_json(value) for value in values], pa.string()).cast(pa.json_())


def require_storable(column: ArrowColumn) -> ArrowColumn:
    """Raise `pyarrow.ArrowException` if Parquet cannot store the type of `column`."""
    pq.write_table(pa.table({"column": column[:1]}), pa.BufferOutputStream())
    return column


def convert_to_list(column: pa.ChunkedArray) -> list[Any]:
    """Return `column` as a list. Vectors become float32 arrays, an eighth of the size of float lists."""
    if getattr(column.type, "value_type", None) != pa.float32():
        return column.to_pylist()
    vectors = column.drop_null()
    if not len(vectors):
        return [None] * len(column)
    # `concatenate` copies Arrow's read-only buffers, so the vectors are writable.
    matrix = np.concatenate([chunk.flatten().to_numpy() for chunk in vectors.chunks]).reshape(len(vectors), -1)
    if not column.null_count:
        return list(matrix)
    rows = iter(matrix)
    return [next(rows) if is_valid else None for is_valid in column.is_valid().to_pylist()]


def replace_surrogates(text: str) -> str:
    """Replace lone surrogates, which UTF-8 cannot encode, with U+FFFD."""
    return _LONE_SURROGATES.sub("\ufffd", text)


def is_missing(value: object) -> bool:
    with suppress(*CONVERSION_ERRORS):
        return not pa.scalar(value, from_pandas=True).is_valid
    return False


def _encode_json(value: object) -> str | None:
    if not isinstance(value, str) and is_missing(value):
        return None
    return replace_surrogates(json.dumps(_convert_to_json_value(value), ensure_ascii=False))


def _convert_to_json_value(value: object) -> object:
    """Convert `value` for JSON. One without a text form becomes `{}`, so that its row is rejected."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and np.isfinite(value)):
        return value
    if isinstance(value, Number | date | time | timedelta | UUID):
        return str(value)
    if isinstance(value, list | tuple | set | frozenset):
        return [_convert_to_json_value(item) for item in value]
    if isinstance(value, dict):
        return {str(key): _convert_to_json_value(item) for key, item in value.items()}
    if isinstance(value, bytes):
        with suppress(UnicodeDecodeError):
            return value.decode()
    return {}
