"""Sample the rows of unlabeled files."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from heapq import nsmallest
from pathlib import Path

from sentmill.jobs.data import shards
from sentmill.jobs.inference.tokenization.texts import Input
from sentmill.jobs.scoring.rows import RowReader


@dataclass
class Sample:
    inputs: list[Input] = field(default_factory=list)
    rows: int = 0
    rejected: int = 0
    first_error: str | None = None


def sample_rows(reader: RowReader, paths: Sequence[Path], size: int, progress: Callable[[int], None]) -> Sample:
    """Return the `size` distinct rows with the lowest hashes: a uniform sample in bounded memory."""
    sample = Sample()
    hashes: dict[Input, int] = {}
    for table in (table for path in paths for table in reader.read(path)):
        for texts, error in zip(shards.get_inputs(table), table[shards.ERROR].to_pylist(), strict=True):
            if error:
                sample.rejected += 1
                sample.first_error = sample.first_error or error
            else:
                hashes[texts] = zlib.crc32("\t".join(texts).encode())
        if len(hashes) > 2 * size:
            hashes = {texts: hashes[texts] for texts in nsmallest(size, hashes, hashes.__getitem__)}
        sample.rows += table.num_rows
        progress(sample.rows)
    sample.inputs = nsmallest(size, hashes, hashes.__getitem__)
    return sample
