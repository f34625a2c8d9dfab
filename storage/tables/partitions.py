"""Hive partitions: directories named KEY=VALUE, whose values are columns of the files below them."""

import re
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa

from sentmill.storage.tables.columns import normalize_name

_PARTITION = re.compile(r"([\w% -]+)=(.*)")
_NULL_VALUE = "__HIVE_DEFAULT_PARTITION__"


def add_partition_columns(cells: pa.Table, path: Path) -> pa.Table:
    """Return `cells` with a column for each partition directory directly above `path`, unless it has that column."""
    columns, names = {}, set(map(normalize_name, cells.column_names))
    for directory in path.absolute().parents:
        if not (match := _PARTITION.fullmatch(directory.name)):
            break
        key, value = map(unquote, match.groups())
        if names and normalize_name(key) not in names:
            columns[key] = pa.repeat(pa.scalar(None if value == _NULL_VALUE else value, pa.string()), len(cells))
    for key, column in reversed(columns.items()):
        cells = cells.append_column(key, column)
    return cells
