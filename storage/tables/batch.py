"""Batches of consecutive table rows, bounded in row count and size."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import pyarrow as pa

BATCH_ROWS = 2048
BATCH_BYTES = 4 << 20

Row = TypeVar("Row")


@dataclass(frozen=True)
class Batch:
    cells: pa.Table
    # The parse error of each row, or None.
    errors: list[str | None]


def split_into_batches(rows: Iterable[Row], get_size: Callable[[Row], int]) -> Iterator[list[Row]]:
    """Yield lists of `rows`. The last may be empty, so that a table without rows still yields its columns."""
    batch: list[Row] = []
    size = 0
    for row in rows:
        batch.append(row)
        size += get_size(row)
        if len(batch) == BATCH_ROWS or size > BATCH_BYTES:
            yield batch
            batch, size = [], 0
    yield batch


def deduplicate_names(names: Iterable[str]) -> list[str]:
    """Return `names` with a numeric suffix on each duplicate: a, a becomes a, a_2."""
    counts: dict[str, int] = {}
    for name in names:
        candidate = name
        while candidate in counts:
            counts[name] += 1
            candidate = f"{name}_{counts[name]}"
        counts[candidate] = 1
    return list(counts)
