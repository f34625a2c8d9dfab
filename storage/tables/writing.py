"""Write a stream of Arrow tables as one file."""

import gzip
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial, reduce
from itertools import chain, pairwise
from operator import or_
from pathlib import Path
from typing import IO, cast

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from sentmill.storage.files import ChecksumWriter
from sentmill.storage.parallel import BackgroundWriter, map_in_threads
from sentmill.storage.tables.cells import JSON, convert_column, convert_to_json, convert_to_text, infer_native_type
from sentmill.storage.tables.formats import Format
from sentmill.storage.tables.formulas import escape_formulas
from sentmill.storage.tables.text_buffers import concatenate_texts, match_any_byte

# Arrow data in the rows that one thread converts to text at a time.
_SLICE_BYTES = 1 << 20
# With Arrow's default of 1,024, the overhead of each batch is two fifths of the time that vectors take.
_PARQUET_BATCH_VALUES = 1 << 16
# Small enough to stay in the CPU cache between encoding and copying.
_PARQUET_PAGE_BYTES = 1 << 18


@dataclass(frozen=True)
class TableStream:
    """A table that is read in batches, which may lack columns or differ in their types."""

    # Each column, in order, with the types it has in the batches.
    columns: dict[str, set[pa.DataType]]
    rows: int
    # Reads the named columns, batch by batch, from the start.
    read: Callable[[list[str]], Iterator[pa.Table]]

    def iterate_slices(self) -> Iterator[pa.Table]:
        for batch in self.read(list(self.columns)):
            row_count = max(1, -(-batch.num_rows // max(round(batch.nbytes / _SLICE_BYTES), 1)))
            for start in range(0, batch.num_rows, row_count):
                yield batch.slice(start, row_count)


@dataclass(frozen=True)
class WrittenFile:
    checksum: str
    # Cells that were given a leading apostrophe. None if the format is not delimited.
    escaped_cell_count: int | None


def write_table(table: TableStream, path: Path, format: Format, compress: bool, raw_cells: bool = False) -> WrittenFile:
    """Write `table` to `path`. The same table always gives the same bytes.

    For NumPy, `table` is one column of vectors. Formulas in delimited formats are escaped unless `raw_cells` is set.
    """
    escaped_cell_count = None
    with ChecksumWriter(path) as writer, ExitStack() as stack:
        file: IO[bytes] = writer
        if compress:
            file = cast(IO[bytes], stack.enter_context(gzip.GzipFile("", "wb", 4, file, mtime=0)))
        match format:
            case Format.CSV | Format.TSV | Format.TEXT:
                escaped_cell_count = _write_delimited(table, file, "," if format == Format.CSV else "\t", raw_cells)
            case Format.JSON_LINES:
                for lines in _format_json_slices(table, "\n"):
                    file.writelines((lines, b"\n"))
            case Format.JSON:
                file.write(b"[")
                for index, lines in enumerate(_format_json_slices(table, ",\n")):
                    file.writelines((b",\n" if index else b"\n", lines))
                file.write(b"\n]\n")
            case Format.PARQUET:
                _write_parquet(table, file)
            case Format.XLSX:
                from sentmill.storage.tables.sheet_writing import write_sheet  # XlsxWriter is slow to import.

                write_sheet(list(table.columns), table.rows, table.iterate_slices(), file)
            case Format.NUMPY:
                _write_matrix(table, file)
    return WrittenFile(writer.get_checksum(), escaped_cell_count)


def _write_delimited(table: TableStream, file: IO[bytes], delimiter: str, raw_cells: bool) -> int:
    """Return the number of escaped cells, including those of the header."""
    header = pa.table({name: [name] for name in table.columns})
    format_rows = partial(_format_delimited, names=list(table.columns), delimiter=delimiter, raw_cells=raw_cells)
    total_escaped_count = 0
    for lines, escaped_count in map_in_threads(format_rows, chain([header], table.iterate_slices())):
        file.write(lines)
        total_escaped_count += escaped_count
    return total_escaped_count


def _format_delimited(batch: pa.Table, names: list[str], delimiter: str, raw_cells: bool) -> tuple[memoryview, int]:
    """Return the lines and the number of escaped cells. Arrow's own CSV writer would quote all text."""
    present, total_escaped_count = set(batch.column_names), 0
    columns: list[pa.Array | str] = []
    # For each column, and for the edges of the line: whether each cell needs quotes, or 0 if none does.
    quote_flags: list[np.ndarray | int] = [0] * (len(names) + 2)
    for index, name in enumerate(names, start=1):
        texts = convert_to_text(batch[name]) if name in present else pa.nulls(batch.num_rows, pa.string())
        if name in present and not pa.types.is_primitive(batch[name].type):  # Numbers and times need neither step.
            texts, escaped_count = (texts, 0) if raw_cells else escape_formulas(texts)
            texts, quote_flags[index] = _double_quotes(texts, delimiter)
            total_escaped_count += escaped_count
        columns.append(texts)
    # The quote marks are part of the separators, so that each cell is copied once.
    separators = [
        pa.array([text, f'{text}"', f'"{text}', f'"{text}"']).take(codes)
        if np.ndim(codes := 2 * left + right)
        else text
        for text, (left, right) in zip(["", *[delimiter] * (len(names) - 1), "\n"], pairwise(quote_flags), strict=True)
    ]
    parts = [separators[0], *chain.from_iterable(zip(columns, separators[1:], strict=True))]
    return concatenate_texts(pc.binary_join_element_wise(*parts, "", null_handling="replace")), total_escaped_count


def _double_quotes(texts: pa.Array, delimiter: str) -> tuple[pa.Array, np.ndarray | int]:
    """Return `texts` with their quote marks doubled, and which of them must be enclosed in quotes, or 0 if none."""
    data = concatenate_texts(texts).tobytes()
    codes = [code for code in f'"{delimiter}\r\n'.encode() if code in data]
    if not codes:
        return texts, 0
    needs_quotes = match_any_byte(texts, lambda data: reduce(or_, (data == code for code in codes)))
    if ord('"') in codes:
        has_quote = match_any_byte(texts, lambda data: data == ord('"'))
        texts = pc.replace_with_mask(texts, has_quote, pc.replace_substring(texts.filter(has_quote), '"', '""'))
    return texts, needs_quotes.to_numpy(zero_copy_only=False).view(np.int8)


def _build_json_objects(batch: pa.Table, names: Iterable[str]) -> pa.Array:
    members = [
        pc.binary_join_element_wise(msgspec.json.encode(name).decode(), convert_to_json(batch[name]), ": ")
        for name in names
        if name in batch.column_names
    ]
    return pc.binary_join_element_wise("{", pc.binary_join_element_wise(*members, ", ", null_handling="skip"), "}", "")


def _format_json_slices(table: TableStream, separator: str) -> Iterator[pa.Buffer]:
    return map_in_threads(
        lambda batch: _join_texts(_build_json_objects(batch, table.columns), separator), table.iterate_slices()
    )


def _join_texts(texts: pa.Array, separator: str) -> pa.Buffer:
    return pc.binary_join(pa.ListArray.from_arrays([0, len(texts)], texts), separator)[0].as_buffer()


def _write_parquet(table: TableStream, file: IO[bytes]) -> None:
    schema = pa.schema({name: _choose_parquet_type(table, name) for name in table.columns})

    def cast_batch(batch: pa.Table) -> pa.Table:
        present = set(batch.column_names)
        columns = [
            convert_column(batch[field.name], field.type)
            if field.name in present
            else pa.nulls(batch.num_rows, field.type)
            for field in schema
        ]
        return pa.table(columns, schema=schema)

    # Dictionaries, statistics and compression gain little on vectors, and would take most of the time.
    flat_names = [field.name for field in schema if not pa.types.is_nested(field.type)]
    with (
        BackgroundWriter(file) as sink,
        pq.ParquetWriter(
            sink,
            schema,
            use_dictionary=flat_names,
            write_statistics=flat_names,
            compression=dict.fromkeys(flat_names, "snappy"),
            write_batch_size=_PARQUET_BATCH_VALUES,
            data_page_size=_PARQUET_PAGE_BYTES,
        ) as writer,
    ):
        for batch in table.read(schema.names):
            writer.write_table(cast_batch(batch))


def _choose_parquet_type(table: TableStream, name: str) -> pa.DataType:
    data_types = table.columns[name] - {pa.null()}
    if data_types == {JSON}:
        return infer_native_type(lambda: (batch[name] for batch in table.read([name]) if batch.num_columns))
    return data_types.pop() if len(data_types) == 1 else pa.string()


def _write_matrix(table: TableStream, file: IO[bytes]) -> None:
    """Write the vectors as a .npy matrix, with a row of NaN for each null."""
    columns = (batch.column(0).drop_null() for batch in table.iterate_slices())
    width = next((len(column[0]) for column in columns if len(column)), 0)
    np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (table.rows, width)})
    for batch in table.iterate_slices() if width else ():
        column = batch.combine_chunks().column(0).chunk(0)  # Unlike a column, a table does not copy a single chunk.
        vectors = column.flatten().to_numpy().reshape(len(column) - column.null_count, width)
        if column.null_count:
            matrix = np.full((len(column), width), np.nan, "<f4")
            matrix[column.is_valid().to_numpy(zero_copy_only=False)] = vectors
            vectors = matrix
        file.write(vectors.data)
