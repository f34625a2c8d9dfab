"""A linear classifier on the product and the difference of two sentence vectors."""

from collections.abc import Sequence

import numpy as np
from safetensors.numpy import load_file

from sentmill.jobs.inference.device import Precision
from sentmill.jobs.inference.engine import ProgressCallback
from sentmill.jobs.inference.model import Model, ModelOutputs
from sentmill.jobs.inference.pair_features import compute_pair_features, standardize_vectors
from sentmill.jobs.inference.tokenization.texts import Input, TextColumns
from sentmill.jobs.inference.tokenization.tokenizer import LongTextMode
from sentmill.jobs.inference.weights import Floats

HEAD_FILE = "relevance.safetensors"


def build_features(vectors: Floats) -> Floats:
    """Return one row for each pair. `vectors` has every first text, then every second text."""
    first, second = np.split(standardize_vectors(vectors), 2)
    return compute_pair_features(first, second, np)


def run_pair_head(
    model: Model, inputs: Sequence[Input], precision: Precision, long: LongTextMode, progress: ProgressCallback | None
) -> ModelOutputs:
    """Return the logits of the pairs `inputs`. A text that occurs in several pairs is embedded once."""
    head = load_file(model.model_config.directory / HEAD_FILE)
    outputs = model.run(TextColumns.from_rows(inputs).stack_columns(), precision, long, progress=progress)
    logits = build_features(outputs.values) @ head["weight"].T + head["bias"]
    return ModelOutputs(logits, np.logical_or(*np.split(outputs.truncated, 2)))
