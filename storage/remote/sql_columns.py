"""Names and types of the columns of an output table, for any database."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

import pyarrow as pa

from sentmill.storage.tables.cells import JSON, convert_column, infer_native_type
from sentmill.storage.tables.writing import TableStream


def quote_identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def choose_column_names(
    names: Iterable[str], normalize: Callable[[str], str], max_bytes: int | None = None, reserved: Collection[str] = ()
) -> list[str]:
    """Return `names`, cut to `max_bytes`, and numbered where they would equal another name after `normalize`."""
    taken, chosen = set(reserved), []
    for position, name in enumerate(names, start=1):
        encoded, suffix, count = (name.replace("\0", "") or f"column_{position}").encode(), "", 1
        while True:
            candidate = encoded[: max_bytes and max_bytes - len(suffix)].decode(errors="ignore") + suffix
            if normalize(candidate) not in taken:
                break
            count += 1
            suffix = f"_{count}"
        taken.add(normalize(candidate))
        chosen.append(candidate)
    return chosen


def choose_schema(table: TableStream, json_names: Collection[str] = ()) -> pa.Schema:
    """Return one type for each column. JSON values get a scalar type if one holds them all, except in `json_names`."""

    def choose_type(name: str) -> pa.DataType:
        data_types = table.columns[name] - {pa.null()}
        data_type = data_types.pop() if len(data_types) == 1 else pa.string()
        if data_type == JSON and name not in json_names:
            data_type = infer_native_type(lambda: (batch[name] for batch in table.read([name]) if batch.num_columns))
            return JSON if pa.types.is_nested(data_type) else data_type
        return data_type.value_type if pa.types.is_dictionary(data_type) else data_type

    return pa.schema({name: choose_type(name) for name in table.columns})


def iterate_columns(table: TableStream, schema: pa.Schema) -> Iterator[list[pa.ChunkedArray]]:
    """Yield the columns of each slice of `table`, in the order and the types of `schema`."""
    for batch in table.iterate_slices():
        present = set(batch.column_names)
        columns = [
            convert_column(batch[field.name], field.type) if field.name in present else pa.nulls(len(batch), field.type)
            for field in schema
        ]
        yield pa.table(columns, names=schema.names).columns


def find_sql_type(data_type: pa.DataType, sql_types: Mapping[Callable[[pa.DataType], bool], str], default: str) -> str:
    """Return the value of the first predicate in `sql_types` that `data_type` satisfies."""
    return next((sql_type for matches, sql_type in sql_types.items() if matches(data_type)), default)


def is_binary_type(data_type: pa.DataType) -> bool:
    return data_type in (pa.binary(), pa.large_binary()) or pa.types.is_fixed_size_binary(data_type)
