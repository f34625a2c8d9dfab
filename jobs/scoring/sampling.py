"""A uniform sample of a job's texts, for the agreement check and for fitting a draft."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sentmill.jobs.data import shards
from sentmill.jobs.scoring import draft_sizing

# The rows of the agreement check. A draft is fitted on those that follow.
SAMPLE_ROWS = 1000
_KEY = "key"


class Sampler:
    """Keeps the rows with the lowest random keys, which are a uniform sample of those so far, in random order."""

    def __init__(self, allows_draft: bool, seed: int = 0) -> None:
        self._sample = pa.table({_KEY: pa.array([], pa.float64())})
        self._max_rows = SAMPLE_ROWS + (draft_sizing.MAX_TRAINING_ROWS if allows_draft else 0)
        self._random = np.random.default_rng(seed)

    def add_rows(self, shard: pa.Table, indices: NDArray[np.intp]) -> None:
        if not len(indices):
            return
        keys = self._random.random(len(indices))
        is_candidate = keys <= np.partition(keys, rank := min(self._max_rows, len(keys)) - 1)[rank]
        mask = np.zeros(shard.num_rows, np.bool_)
        mask[indices[is_candidate]] = True
        self.add_sample(shards.select_texts(shard).filter(mask).append_column(_KEY, pa.array(keys[is_candidate])))

    def add_sample(self, sample: pa.Table) -> None:
        """Add the `sample` of a sampler with another seed."""
        combined = pa.concat_tables([self._sample, sample], promote_options="default")
        order = np.argsort(combined[_KEY].to_numpy())[: self._max_rows]
        training_bytes = count_text_bytes(combined)[order[SAMPLE_ROWS:]].cumsum()
        training_count = np.searchsorted(training_bytes, draft_sizing.MAX_TRAINING_BYTES)
        self._sample = combined.take(order[: SAMPLE_ROWS + training_count])

    def get_sample(self, row_count: int) -> pa.Table:
        """Return the sample for a job that scores `row_count` rows."""
        return self._sample[: SAMPLE_ROWS + draft_sizing.count_training_rows(row_count)]


def has_draft_rows(sample: pa.Table) -> bool:
    return len(sample) >= SAMPLE_ROWS + draft_sizing.MIN_TRAINING_ROWS


def count_text_bytes(table: pa.Table) -> NDArray[np.int64]:
    sizes = np.zeros(table.num_rows, np.int64)
    for texts in shards.select_texts(table).columns:
        sizes += pc.binary_length(texts).fill_null(0).to_numpy()
    return sizes
