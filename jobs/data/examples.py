"""Texts with their labels, in memory and as a stored file."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sentmill.jobs.data.shards import read_shard, write_shard

NOT_RELEVANT, RELEVANT = "not_relevant", "relevant"
Indicators = NDArray[np.bool_]


@dataclass(frozen=True)
class Examples:
    inputs: list[tuple[str, ...]]
    # One label for each row, or any number of them if the task is multi-label. A rating is its number as text.
    labels: list[tuple[str, ...]]

    @classmethod
    def from_inputs(cls, inputs: list[tuple[str, ...]]) -> Self:
        return cls(inputs, [()] * len(inputs))

    def __len__(self) -> int:
        return len(self.inputs)

    def __add__(self, other: "Examples") -> "Examples":
        return Examples(self.inputs + other.inputs, self.labels + other.labels)

    def take(self, rows: Iterable[int]) -> "Examples":
        rows = list(rows)
        return Examples([self.inputs[row] for row in rows], [self.labels[row] for row in rows])

    def count_labels(self) -> Counter[str]:
        return Counter(label for labels in self.labels for label in labels)

    def get_ratings(self) -> NDArray[np.float64]:
        return np.array([float(rating) for (rating,) in self.labels])

    def build_indicators(self, names: list[str]) -> Indicators:
        """Return a boolean [rows, names] matrix of whether each row has each label."""
        columns = {name: column for column, name in enumerate(names)}
        matrix = np.zeros((len(self), len(names)), bool)
        for row, labels in enumerate(self.labels):
            matrix[row, [columns[label] for label in labels if label in columns]] = True
        return matrix

    def save(self, path: Path) -> Path:
        strings = pa.list_(pa.string())
        return write_shard(
            pa.table({"inputs": pa.array(self.inputs, strings), "labels": pa.array(self.labels, strings)}), path
        )

    @classmethod
    def load(cls, path: Path | str) -> Self:
        columns = read_shard(Path(path)).to_pydict()
        return cls([*map(tuple, columns["inputs"])], [*map(tuple, columns["labels"])])
