"""Files of named arrays that are read as memory maps."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray

from sentmill.jobs.data import shards

Arrays = dict[str, NDArray[Any]]


def write_arrays(path: Path, /, **arrays: ArrayLike) -> Path:
    """Write numeric or boolean `arrays` of any shape, as a one-row Arrow table of their bytes."""
    fields, columns = [], []
    for name, value in arrays.items():
        array = np.asarray(value, order="C")
        data = pa.array(array.reshape(-1).view(np.uint8))
        columns.append(pa.LargeListArray.from_arrays([0, len(data)], data))
        fields.append(pa.field(name, columns[-1].type, metadata={"layout": json.dumps([array.dtype.str, array.shape])}))
    return shards.write_shard(pa.table(columns, schema=pa.schema(fields)), path)


def read_arrays(path: Path) -> Arrays:
    """Return the arrays in `path`, which are read-only."""
    table, arrays = shards.read_shard(path), {}
    for field, column in zip(table.schema, table.columns, strict=True):
        dtype, shape = json.loads(field.metadata[b"layout"])
        arrays[field.name] = column.chunk(0).values.to_numpy().view(dtype).reshape(shape)
    return arrays
