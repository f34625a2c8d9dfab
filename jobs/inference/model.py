"""A loaded model, which maps each input to one vector or one row of logits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from pathlib import Path
from typing import cast

import numpy as np
from numpy.typing import NDArray

from sentmill.jobs.inference.backends import choose_backend
from sentmill.jobs.inference.device import Device, Precision
from sentmill.jobs.inference.engine import ClassifierEngine, ProgressCallback, run_windows
from sentmill.jobs.inference.model_cache import ModelCache, load_tokenizer
from sentmill.jobs.inference.pooling import Layer, load_vector_layers
from sentmill.jobs.inference.tokenization.texts import Input, TextColumns
from sentmill.jobs.inference.tokenization.tokenizer import LongTextMode
from sentmill.jobs.inference.tokenization.windows import Windows
from sentmill.jobs.inference.weights import Floats
from sentmill.jobs.models.config import read_model_config


@dataclass(frozen=True)
class ModelOutputs:
    # NaN for an input that the model cannot read.
    values: Floats
    truncated: NDArray[np.bool_]


class Model:
    def __init__(self, directory: Path, cache_directory: Path, device: Device) -> None:
        self.model_config = read_model_config(directory, directory.name)
        self.cache = ModelCache(cache_directory)
        self.tokenizer = load_tokenizer(self.model_config, self.cache)
        self.backend = choose_backend(self.model_config, self.tokenizer, device, self.cache)
        self._layers = load_vector_layers(self.model_config.modules)

    def choose_feature_precision(self, requested: str) -> Precision:
        """Return the precision of the vectors that a head is trained on."""
        return "half" if requested == "auto" and "half" in self.backend.precisions else "fp32"

    def run(
        self,
        inputs: Sequence[Input],
        precision: Precision,
        long: LongTextMode = "cut",
        prompt_name: str | None = None,
        best_window: Callable[[Floats], Floats] | None = None,
        progress: ProgressCallback | None = None,
        feature_layer: Layer | None = None,
    ) -> ModelOutputs:
        """Return one row for each input. Duplicate inputs are computed once.

        An input's windows are averaged by length, unless `best_window` is given: then its highest-scoring one is used.
        A classifier's features are the input of its output layer. The columns of `feature_layer(features)` are appended
        to the logits.
        """
        distinct, inverse = TextColumns.from_rows(inputs).deduplicate()
        engine, prompt = self.backend.engine(precision), self.model_config.get_prompt(prompt_name)
        apply_layers: Layer = self._apply_layers
        if feature_layer:
            engine = cast(ClassifierEngine, engine).with_features() if self.model_config.has_head else engine
            apply_layers = partial(self._apply_with_features, feature_layer)
        prompt_length = 0 if self.model_config.pools_prompt else self.tokenizer.count_prompt_tokens(prompt)
        windows = self.tokenizer.build_windows(distinct, long, prompt)
        if not len(windows):  # One placeholder window determines the output dimension.
            placeholder = run_windows(engine, self.tokenizer.build_placeholder(), 0, None, apply_layers)
            values = np.full((len(distinct), placeholder.shape[1]), np.nan, np.float32)
        elif np.array_equal(windows.input_indices, np.arange(len(distinct))):
            values = run_windows(engine, windows, prompt_length, progress, apply_layers)
        else:
            values = run_windows(engine, windows, prompt_length, progress)
            values = apply_layers(join_windows(values, windows, best_window))
        order = slice(None) if inverse is None else inverse
        return ModelOutputs(values[order], windows.truncated[order])

    def _apply_with_features(self, feature_layer: Layer, values: Floats) -> Floats:
        if self.model_config.has_head:
            logits, features = np.hsplit(values, [len(self.model_config.labels)])
        else:
            features = reduce(lambda vectors, layer: layer(vectors), self._layers[:-1], values)
            logits = self._layers[-1](features)
        return np.hstack([logits, feature_layer(features)])

    def _apply_layers(self, values: Floats) -> Floats:
        for layer in self._layers:
            values = layer(values)
        return (
            values if self.model_config.is_classifier else values[:, : self.model_config.settings.get("truncate_dim")]
        )


def join_windows(values: Floats, windows: Windows, best_window: Callable[[Floats], Floats] | None) -> Floats:
    """Return one row for each input, which is NaN if it has no window."""
    inputs, starts, counts = np.unique(windows.input_indices, return_index=True, return_counts=True)
    joined = np.full((len(windows.truncated), values.shape[1]), np.nan, np.float32)
    if best_window:
        joined[inputs] = values[np.lexsort((-best_window(values), windows.input_indices))[starts]]
        return joined
    joined[inputs] = values[starts]
    if (is_chunked := counts > 1).any():
        chunks = np.repeat(is_chunked, counts)
        weights, first_chunks = windows.lengths[chunks, None], np.cumsum(counts[is_chunked]) - counts[is_chunked]
        totals = np.add.reduceat(values[chunks] * weights, first_chunks)
        joined[inputs[is_chunked]] = totals / np.add.reduceat(weights, first_chunks)
    return joined
