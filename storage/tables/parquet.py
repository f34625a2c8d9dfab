"""Read Parquet in batches of bounded size."""

from collections.abc import Iterator
from itertools import accumulate, islice
from pathlib import Path
from typing import IO

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from sentmill.storage.tables.batch import BATCH_BYTES, BATCH_ROWS, Batch, deduplicate_names
from sentmill.storage.tables.cells import map_leaf_types
from sentmill.storage.tables.text_files import open_bytes

# Arrow cannot filter columns of views.
_VIEW_REPLACEMENTS = {pa.string_view().id: pa.string(), pa.binary_view().id: pa.binary()}
_MAX_BATCH_ROWS = 16_384
# The size of a batch in which every row repeats the longest values of the dictionary pages.
_MAX_DECODED_BYTES = 32 << 20
# Every batch and output row group carries the whole dictionary of a categorical column, so a larger one is decoded.
_MAX_DICTIONARY_BYTES = 1 << 14
# Batches vary in size, so the allocator's unused pages would grow with the file.
_BATCHES_PER_RELEASE = 8
_CLASS_NAMES_KEY = b"class_names"


def read_parquet(path: Path) -> Iterator[Batch]:
    with open_bytes(path) as source:
        # Spark's INT96 timestamps overflow in nanoseconds outside the years 1677 to 2262.
        file = pq.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False, coerce_int96_timestamp_unit="us")
        schema, metadata = _build_schema(file.schema_arrow), file.metadata
        groups = [index for index in range(metadata.num_row_groups) if metadata.row_group(index).num_rows]
        row_bytes = max(
            1, sum(metadata.row_group(index).total_byte_size for index in groups) // (metadata.num_rows or 1)
        )
        # The first batch is small, so that a submission check reads little.
        offsets = accumulate((metadata.row_group(index).num_rows for index in groups), initial=0)
        first_groups = [index for index, offset in zip(groups, offsets, strict=False) if offset < BATCH_ROWS]
        row_count = min(BATCH_ROWS, BATCH_BYTES // row_bytes, _compute_row_limit(source, metadata, first_groups))
        for first in islice(file.iter_batches(max(1, row_count), first_groups), 1):
            yield _build_batch(first, schema)
            row_bytes = max(row_bytes, first.nbytes // first.num_rows)
            row_count = min(BATCH_BYTES // row_bytes, _compute_row_limit(source, metadata, groups))
            offset = first.num_rows
            for index, batch in enumerate(file.iter_batches(max(1, row_count), use_threads=False), start=1):
                if index % _BATCHES_PER_RELEASE == 0:
                    pa.default_memory_pool().release_unused()
                if remainder := batch.slice(min(offset, batch.num_rows)):
                    yield _build_batch(remainder, schema)
                offset = max(0, offset - batch.num_rows)
        yield Batch(schema.empty_table(), [])


def get_class_names(field: pa.Field) -> list[str]:
    """Return the names of the integer labels in `field`, if it is a Hugging Face `ClassLabel` or a list of them."""
    return list(map(str, msgspec.json.decode((field.metadata or {}).get(_CLASS_NAMES_KEY, b"[]"))))


def _build_schema(schema: pa.Schema) -> pa.Schema:
    features = msgspec.json.decode((schema.metadata or {}).get(b"huggingface", b"{}")).get("info", {}).get("features")
    fields = []
    for name, data_type in zip(deduplicate_names(schema.names), schema.types, strict=True):
        feature = (features or {}).get(name, {})
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        is_class_label = isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and "names" in feature
        fields.append(
            pa.field(
                name,
                map_leaf_types(data_type, lambda leaf_type: _VIEW_REPLACEMENTS.get(leaf_type.id, leaf_type)),
                metadata={_CLASS_NAMES_KEY: msgspec.json.encode(feature["names"])} if is_class_label else None,
            )
        )
    return pa.schema(fields)


def _build_batch(batch: pa.RecordBatch, schema: pa.Schema) -> Batch:
    table = pa.table(batch.columns, schema=schema)
    for index, column in enumerate(batch.columns):
        if pa.types.is_dictionary(column.type) and column.dictionary.nbytes > _MAX_DICTIONARY_BYTES:
            table = table.set_column(index, schema.names[index], column.dictionary_decode())
    return Batch(table, [None] * batch.num_rows)


def _compute_row_limit(source: IO[bytes], metadata: pq.FileMetaData, groups: list[int]) -> int:
    """Return how many rows of `groups` fit `_MAX_DECODED_BYTES`. The metadata counts a repeated value only once."""
    row_bytes = 1
    for index in groups:
        group = metadata.row_group(index)
        paths = [
            chunk.path_in_schema
            for chunk in map(group.column, range(group.num_columns))
            if chunk.physical_type == "BYTE_ARRAY"
            and any("DICTIONARY" in encoding for encoding in chunk.encodings)
            and not any("DELTA" in encoding for encoding in chunk.encodings)
            and chunk.total_uncompressed_size > _MAX_DECODED_BYTES // _MAX_BATCH_ROWS
        ]
        if paths:
            file = pq.ParquetFile(
                source, metadata=metadata, read_dictionary=paths, buffer_size=1 << 16, pre_buffer=False
            )
            first_row = next(file.iter_batches(1, [index], paths, use_threads=False))
            row_bytes = max(row_bytes, sum(map(_get_longest_value_size, first_row.columns)))
    return min(_MAX_BATCH_ROWS, _MAX_DECODED_BYTES // row_bytes)


def _get_longest_value_size(array: pa.Array) -> int:
    """Return the byte count of the longest value in the dictionary of `array`, summed over nested dictionaries."""
    if pa.types.is_dictionary(array.type):
        return pc.max(pc.binary_length(array.dictionary)).as_py() or 0
    if pa.types.is_struct(array.type):
        return sum(map(_get_longest_value_size, array.flatten()))
    return _get_longest_value_size(array.values) if hasattr(array, "values") else 0
