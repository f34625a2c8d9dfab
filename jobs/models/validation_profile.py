"""What a topic model stores about its held-out rows, for `--accuracy`, `--novelty` and the drift check.

It holds no text and no single row's embedding, so it is exported with the model.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from sentmill.jobs.models.files import PROFILE_FILE
from sentmill.storage.errors import InputError, summarize_error

MIN_ROWS_FOR_ACCURACY, MIN_ROWS_FOR_NOVELTY = 100, 20


@dataclass(frozen=True)
class ValidationProfile:
    # The label index and probability of each prediction: one for each row, or any number for a multi-label model.
    topics: NDArray[np.int64]
    confidences: NDArray[np.float64]
    # For each prediction, the accuracy that its confidence promises as a threshold. Empty if it is unknown.
    promised_accuracies: NDArray[np.float64]
    # The centroids of clusters of training rows, and the sorted distances of held-out rows to the nearest one.
    prototypes: NDArray[np.float32]
    distances: NDArray[np.float32]

    def save(self, directory: Path) -> None:
        save_file({name: np.ascontiguousarray(array) for name, array in vars(self).items()}, directory / PROFILE_FILE)

    @classmethod
    def load(cls, directory: Path) -> Self | None:
        """Return the profile of the model in `directory`, or None if it has none."""
        if not (path := directory / PROFILE_FILE).is_file():
            return None
        try:
            return cls(**load_file(path))
        except (SafetensorError, TypeError) as error:
            raise InputError(f"{path} is damaged: {summarize_error(error)} Export the model again.") from error


def choose_min_score(
    confidences: NDArray[np.float64], promised_accuracies: NDArray[np.float64], accuracy: float
) -> float | None:
    """Return the lowest confidence that promises `accuracy`, or None if none does."""
    candidates = confidences[promised_accuracies >= accuracy] if len(promised_accuracies) else ()
    return float(np.min(candidates)) if len(candidates) else None
