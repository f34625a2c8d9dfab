"""Parse a block of JSON Lines into columns. msgspec finds each value's source, which Arrow's reader would retype."""

import re
from functools import lru_cache
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

# Each known key costs time in every row, so sparse objects with more keys are faster in the row parser.
_MAX_KEY_COUNT = 256
# msgspec accepts no field name that JSON must escape.
_ESCAPED_CHARACTER = re.compile(r'["\\\x00-\x1f]')


def parse_block(data: bytes, keys: tuple[str, ...]) -> pa.Table | None:
    """Return None unless every line is empty or a strict JSON object whose keys are all among `keys`."""
    if len(keys) > _MAX_KEY_COUNT or any(map(_ESCAPED_CHARACTER.search, keys)):
        return None
    try:
        rows = _decode_rows(data, _build_decoder(keys))
    except (msgspec.DecodeError, RecursionError):
        return None
    columns = {}
    for index, key in enumerate(keys):
        # No value holds a line feed, and only a missing one is empty.
        joined = b"\n".join(map(attrgetter(f"field_{index}"), rows))
        values = pc.split_pattern(pa.array([joined]), "\n").values.view(pa.string())
        is_present = pc.greater(pc.binary_length(values), 0)
        if is_present.true_count:
            storage = pc.if_else(is_present, values, None) if is_present.false_count else values
            columns[key] = pa.ExtensionArray.from_storage(pa.json_(), storage)
    return pa.table(columns) if columns else None


def _decode_rows(data: bytes, decoder: msgspec.json.Decoder[Any]) -> list[msgspec.Struct]:
    """`decode_lines` is faster, but also accepts an object of several lines, and several objects on a line."""
    codes = np.frombuffer(data.rstrip(), np.uint8)
    line_ends = np.flatnonzero(codes == ord("\n"))
    # Within an object, "}" is never followed by "{".
    if b"\r" not in data and (codes[line_ends - 1] == ord("}")).all() and (codes[line_ends + 1] == ord("{")).all():
        rows = decoder.decode_lines(data)
        if len(rows) == len(line_ends) + 1:
            return rows
    return list(map(decoder.decode, filter(None, data.splitlines())))


@lru_cache(maxsize=1)
def _build_decoder(keys: tuple[str, ...]) -> msgspec.json.Decoder[Any]:
    names = {f"field_{index}": key for index, key in enumerate(keys)}
    fields = [(name, msgspec.Raw, msgspec.Raw()) for name in names]
    row_type = msgspec.defstruct("Row", fields, rename=names, forbid_unknown_fields=True, gc=False)
    return msgspec.json.Decoder(row_type)
