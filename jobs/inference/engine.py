"""The engine interface: batches of token ids map to one output row for each window."""

from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

import numpy as np

from sentmill.jobs.inference.tokenization.ragged import Indices
from sentmill.jobs.inference.tokenization.windows import Batch, Windows
from sentmill.jobs.inference.weights import Floats

# Receives the completed fraction of the work.
ProgressCallback = Callable[[float], None]
# Window indices, and the pooled vector or the logits of each.
BatchOutput = tuple[Indices, Floats]


def scale_progress(progress: ProgressCallback, done: int, size: int, total: int) -> ProgressCallback:
    """Return a callback for a batch of `size` units that starts after `done` of `total` units."""
    return lambda fraction: progress((done + fraction * size) / total)


class Engine(Protocol):
    name: str
    tokens_per_batch: int

    def run(self, batches: Iterable[Batch], prompt_length: int) -> Iterable[BatchOutput]:
        """Return the outputs of all windows, in any order and grouping."""


class ClassifierEngine(Engine, Protocol):
    """The engine of a transformer with a classification head."""

    def with_features(self) -> Engine:
        """Return an engine that shares these weights, and appends the output layer's input to each row of logits."""


def run_windows(
    engine: Engine,
    windows: Windows,
    prompt_length: int = 0,
    progress: ProgressCallback | None = None,
    transform: Callable[[Floats], Floats] = lambda values: values,
) -> Floats:
    """Return one row for each window. `transform` is applied to each batch's output while later batches run."""

    def iterate_batches() -> Iterator[Batch]:
        token_count = 0
        for batch in windows.iterate_batches(engine.tokens_per_batch):
            yield batch
            token_count += batch.ids.size
            if progress:
                progress(token_count / len(windows.token_ids))

    outputs, is_computed = None, np.zeros(len(windows), bool)
    for rows, values in engine.run(iterate_batches(), prompt_length):
        values = transform(values)
        if outputs is None:
            outputs = np.empty((len(windows), values.shape[1]), np.float32)
        outputs[rows], is_computed[rows] = values, True
    assert outputs is not None
    outputs[~is_computed] = np.nan
    return outputs
