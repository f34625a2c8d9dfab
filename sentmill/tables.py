"""One adapter for each kind of in-memory table. Results are appended to the caller's own columns, never converted back.

pandas and Polars are not imported here: an object of theirs can exist only if the caller has imported them.
"""

import sys
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sentmill.columns import (
    CONVERSION_ERRORS,
    ArrowColumn,
    convert_to_list,
    convert_values,
    is_missing,
    replace_surrogates,
    require_storable,
)
from sentmill.storage.errors import InputError
from sentmill.storage.tables.batch import deduplicate_names
from sentmill.storage.tables.columns import format_names, normalize_name

AddedColumns = Mapping[str, pa.ChunkedArray]
_DEFAULT_COLUMN = "text"
_SEQUENCE_TYPES: tuple[type[Any], ...] = (tuple, list, np.ndarray, np.void)


class TableAdapter(ABC):
    def __init__(self, labels: Iterable[Hashable], row_count: int) -> None:
        self.labels = list(labels)
        self.row_count = row_count
        # The unique strings that identify the columns in a file.
        self.names = deduplicate_names(replace_surrogates(str(label)) for label in self.labels)
        # Whether the columns are identified only by their order, as in a list of tuples.
        self.is_positional = False

    @abstractmethod
    def get_column(self, index: int) -> ArrowColumn: ...

    @abstractmethod
    def take_rows(self, rows: NDArray[np.int64]) -> "TableAdapter":
        """Return an adapter for a table of the same kind with `rows`, which may repeat."""

    @abstractmethod
    def _append_columns(self, added: AddedColumns) -> Any: ...

    def convert_to_arrow(self, names: Sequence[str] | None = None) -> pa.Table:
        """Convert the columns `names`, or all columns."""
        selected = self.names if names is None else names
        return pa.table({name: self.get_column(self.names.index(name)) for name in selected})

    def append_results(self, results: pa.Table) -> Any:
        """Return a new table with `results` appended. As in files, a name that is in use gets a `sentmill_` prefix."""
        top_level_labels = (label[0] if isinstance(label, tuple) and label else label for label in self.labels)
        used_names = {normalize_name(str(label)) for label in top_level_labels}
        added = {}
        for name, column in zip(results.column_names, results.columns, strict=True):
            while normalize_name(name) in used_names:
                name = f"sentmill_{name}"
            added[name] = column
        return self._append_columns(added)

    def resolve_column(self, reference: Hashable) -> str:
        """Return the name of the column that has the label or position `reference`, or else `reference` as text."""
        matches = [name for label, name in zip(self.labels, self.names, strict=True) if label == reference]
        if len(matches) > 1:
            raise InputError(
                f"The table has {len(matches)} columns named {reference!r}. Pass a position: "
                f"{format_names(self.names)}."
            )
        if matches:
            return matches[0]
        if isinstance(reference, int) and 1 <= reference <= len(self.names):
            return self.names[reference - 1]
        return str(reference)


class PandasAdapter(TableAdapter):
    def __init__(self, frame: Any) -> None:
        super().__init__(frame.columns, len(frame))
        self._frame = frame

    def get_column(self, index: int) -> ArrowColumn:
        series = self._frame.iloc[:, index]
        with suppress(*CONVERSION_ERRORS):
            return require_storable(pa.array(series, from_pandas=True))
        return convert_values(series.tolist())

    def take_rows(self, rows: NDArray[np.int64]) -> TableAdapter:
        return PandasAdapter(self._frame.iloc[rows])

    def _append_columns(self, added: AddedColumns) -> Any:
        pandas = sys.modules["pandas"]
        frame = self._frame.copy()
        has_multiindex = isinstance(frame.columns, pandas.MultiIndex)
        for name, column in added.items():
            if pa.types.is_nested(column.type):
                series = pandas.Series(convert_to_list(column), dtype=object)
            else:
                # Nullable dtypes, so that a mask stays a mask and an integer stays exact if a row was rejected.
                types_mapper = {pa.bool_(): pandas.BooleanDtype(), pa.int64(): pandas.Int64Dtype()}.get
                # Converted as a table, because an all-null array alone would lose its string dtype.
                series = pa.table({name: column}).to_pandas(types_mapper=types_mapper, use_threads=False)[name].copy()
            frame[(name, *[""] * (frame.columns.nlevels - 1)) if has_multiindex else name] = series.set_axis(
                frame.index
            )
        return frame


class PolarsAdapter(TableAdapter):
    def __init__(self, frame: Any) -> None:
        self._is_lazy = _is_instance(frame, "polars", "LazyFrame")
        self._frame = frame.collect() if self._is_lazy else frame
        super().__init__(self._frame.columns, self._frame.height)

    def get_column(self, index: int) -> ArrowColumn:
        series = self._frame.to_series(index)
        if not series.dtype.is_object():  # Arrow would receive the objects' addresses.
            with suppress(*CONVERSION_ERRORS):
                return require_storable(series.to_arrow())
        return convert_values(series.to_list())

    def take_rows(self, rows: NDArray[np.int64]) -> TableAdapter:
        return PolarsAdapter(self._frame[rows].lazy() if self._is_lazy else self._frame[rows])

    def _append_columns(self, added: AddedColumns) -> Any:
        frame = self._frame.hstack([sys.modules["polars"].Series(name, column) for name, column in added.items()])
        return frame.lazy() if self._is_lazy else frame


class ArrowAdapter(TableAdapter):
    def __init__(self, table: pa.Table | pa.RecordBatch) -> None:
        super().__init__(table.column_names, table.num_rows)
        self._table = table

    def get_column(self, index: int) -> ArrowColumn:
        with suppress(pa.ArrowException):
            return require_storable(self._table.column(index))
        return convert_values(self._table.column(index).to_pylist())

    def take_rows(self, rows: NDArray[np.int64]) -> TableAdapter:
        return ArrowAdapter(self._table.take(rows))

    def _append_columns(self, added: AddedColumns) -> Any:
        table = self._table
        for name, column in added.items():
            table = table.append_column(name, column if isinstance(table, pa.Table) else column.combine_chunks())
        return table


class ColumnsAdapter(TableAdapter):
    """A dict of columns."""

    def __init__(self, columns: Mapping[Hashable, Any]) -> None:
        for label, values in columns.items():
            if isinstance(values, str | bytes | Mapping) or not hasattr(values, "__len__"):
                raise InputError(
                    f"The value of {label!r} is a {type(values).__name__}, not a column. "
                    "Pass a dict of equally long lists, or a list of dicts."
                )
        lengths = {label: len(values) for label, values in columns.items()}
        if len(set(lengths.values())) > 1:
            raise InputError(f"The columns must be equally long, but their lengths are {lengths}.")
        super().__init__(columns, max(lengths.values(), default=0))
        self._columns = columns

    def get_column(self, index: int) -> ArrowColumn:
        return convert_values(self._list_values(self.labels[index]))

    def take_rows(self, rows: NDArray[np.int64]) -> TableAdapter:
        columns = {label: self._list_values(label) for label in self.labels}
        return ColumnsAdapter({label: [values[row] for row in rows.tolist()] for label, values in columns.items()})

    def _list_values(self, label: Hashable) -> list[Any]:
        values = self._columns[label]
        return values.to_pylist() if isinstance(values, ArrowColumn) else list(values)

    def _append_columns(self, added: AddedColumns) -> Any:
        return {**self._columns, **{name: convert_to_list(column) for name, column in added.items()}}


class RecordsAdapter(TableAdapter):
    """A list of dicts, which may have different keys."""

    def __init__(self, records: Sequence[Mapping[Any, Any]], is_positional: bool = False) -> None:
        super().__init__(dict.fromkeys(key for record in records for key in record), len(records))
        self._records = records
        self.is_positional = is_positional

    def get_column(self, index: int) -> ArrowColumn:
        label = self.labels[index]
        return convert_values([record.get(label) for record in self._records])

    def take_rows(self, rows: NDArray[np.int64]) -> TableAdapter:
        return RecordsAdapter([self._records[row] for row in rows.tolist()], self.is_positional)

    def _append_columns(self, added: AddedColumns) -> Any:
        rows = zip(*map(convert_to_list, added.values()), strict=True)
        return [
            {**record, **dict(zip(added, row, strict=True))} for record, row in zip(self._records, rows, strict=True)
        ]


def adapt_table(data: Any) -> TableAdapter:
    if _is_instance(data, "pandas", "Series", "Index"):
        return PandasAdapter(data.to_frame(name=_DEFAULT_COLUMN if data.name is None else data.name))
    if _is_instance(data, "pandas", "DataFrame"):
        return PandasAdapter(data)
    if _is_instance(data, "polars", "Series"):
        return PolarsAdapter(data.to_frame(data.name or _DEFAULT_COLUMN))
    if _is_instance(data, "polars", "DataFrame", "LazyFrame"):
        return PolarsAdapter(data)
    if isinstance(data, ArrowColumn):
        return ArrowAdapter(pa.table({_DEFAULT_COLUMN: data}))
    if isinstance(data, pa.Table | pa.RecordBatch):
        return ArrowAdapter(data)
    if isinstance(data, Mapping):
        return ColumnsAdapter(data)
    # Iterating over another library's table could yield its column names, which would then be scored as texts.
    if not isinstance(data, Iterable) or isinstance(data, str | bytes) or hasattr(type(data), "columns"):
        raise InputError(
            f"Cannot read rows from an object of type {type(data).__name__}. "
            "Pass a path, a list, a dict of columns, or a pandas, Polars or Arrow table."
        )
    if hasattr(data, "read"):
        raise InputError("Cannot read rows from an open file. Pass its path.")
    return _adapt_rows(data.tolist() if isinstance(data, np.ndarray) and not data.dtype.names else list(data))


def _adapt_rows(rows: list[Any]) -> TableAdapter:
    """Adapt `rows` as texts, tuples or dicts, according to the first row that is not missing."""
    first_row = next((row for row in rows if not is_missing(row)), "")
    if not isinstance(first_row, (Mapping, *_SEQUENCE_TYPES)):
        return RecordsAdapter([{_DEFAULT_COLUMN: row} for row in rows], is_positional=True)
    records = [_convert_to_record(row, first_row, index) for index, row in enumerate(rows)]
    return RecordsAdapter(records, is_positional=not isinstance(first_row, Mapping) and not _get_fields(first_row))


def _convert_to_record(row: Any, first_row: Any, index: int) -> Mapping[Any, Any]:
    if isinstance(first_row, Mapping):
        if isinstance(row, Mapping):
            return row
    elif isinstance(row, _SEQUENCE_TYPES) and len(row) == len(first_row):
        names = _get_fields(first_row) or [f"column_{position}" for position in range(1, len(row) + 1)]
        return dict(zip(names, row, strict=True))
    if is_missing(row):
        return {}
    expected = "a dict" if isinstance(first_row, Mapping) else f"a sequence of {len(first_row)} values"
    raise InputError(f"The row at index {index} is {row!r:.60}, but the first row is {expected}. Make all rows alike.")


def _get_fields(row: Any) -> Sequence[str]:
    """Return the field names of a named tuple or a NumPy record."""
    return (row.dtype.names or ()) if isinstance(row, np.void) else getattr(row, "_fields", ())


def _is_instance(value: object, module_name: str, *class_names: str) -> bool:
    # Another thread may be importing the module, in which case it does not have its classes yet.
    module = sys.modules.get(module_name)
    return any(isinstance(value, getattr(module, name, ())) for name in class_names)
