"""The engine for static models: a sparse matrix product averages each window's token vectors."""

from collections.abc import Iterable, Iterator

import numpy as np
from scipy.sparse import csr_array

from sentmill.jobs.inference.engine import BatchOutput
from sentmill.jobs.inference.tokenization.windows import Batch
from sentmill.jobs.inference.weights import Floats, Weights
from sentmill.storage.parallel import map_in_threads


def load_token_vectors(weights: Weights) -> Floats:
    """Return one vector for each token id. model2vec may share vectors (`mapping`) and scale them (`weights`)."""
    if "embedding.weight" in weights:
        return weights["embedding.weight"]
    table = weights["embeddings"]
    if "mapping" in weights:
        table = table[weights["mapping"].astype(np.int64)]
    return table * weights["weights"][:, None] if "weights" in weights else table


class StaticEngine:
    name = "static-fp32"
    tokens_per_batch = 32768

    def __init__(self, weights: Weights) -> None:
        self._table = load_token_vectors(weights)

    def run(self, batches: Iterable[Batch], prompt_length: int) -> Iterator[BatchOutput]:
        return map_in_threads(self._average_tokens, batches)

    def _average_tokens(self, batch: Batch) -> BatchOutput:
        window_count, length = batch.ids.shape
        if batch.ids.max() >= len(self._table):  # SciPy does not check column indices.
            raise IndexError(f"token id {batch.ids.max()} is outside the model's {len(self._table)} token vectors")
        factors = np.full(batch.ids.size, 1 / length, np.float32)
        offsets = np.arange(window_count + 1, dtype=np.int32) * length
        return batch.rows, csr_array(
            (factors, batch.ids.ravel(), offsets), (window_count, len(self._table))
        ) @ self._table
