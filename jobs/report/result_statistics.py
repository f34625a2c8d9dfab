"""Streaming statistics over a scoring job's result shards, in constant memory."""

import math
import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sentmill.jobs.data import shards
from sentmill.jobs.report.charts import choose_tick_step
from sentmill.jobs.scoring.spec import ReportColumns

_FINE_BINS = 5000
_DISPLAY_BINS = 40
_MAX_REASONS = 30
_EXAMPLE_ROWS = 5
# What differs between rows that were rejected for the same reason.
_LOCATION = re.compile(r"\b(line|item) [\d,]*\d")
_PARSER_DETAIL = re.compile(r"(?<=is not a JSON object):.*", re.DOTALL)


class Histogram:
    """A histogram whose bins widen as needed, since a trained model's score range is not known in advance."""

    def __init__(self) -> None:
        self._width = 0.001
        self._bins: Counter[int] = Counter()
        self.count, self.sum, self.low, self.high = 0, 0.0, math.inf, -math.inf

    def add(self, scores: np.ndarray) -> None:
        if not len(scores := scores[np.isfinite(scores)]):
            return
        self.count, self.sum = self.count + len(scores), self.sum + float(scores.sum())
        self.low, self.high = min(self.low, float(scores.min())), max(self.high, float(scores.max()))
        while self.high - self.low > self._width * _FINE_BINS:
            self._width, self._bins = self._width * 10, self._merge_bins(10)
        bins, counts = np.unique(np.floor((scores / self._width).round(6)), return_counts=True)
        self._bins.update(dict(zip(map(int, bins), counts.tolist(), strict=True)))

    def compute_bins(self) -> tuple[list[float], list[int]]:
        factor = round(choose_tick_step(max((self.high - self.low) / self._width / _DISPLAY_BINS, 1)))
        bins, width = self._merge_bins(factor), self._width * factor
        first, last = min(bins), max(bins)
        if last > first and math.isclose(self.high, last * width):  # The top of the scale belongs to the last bin.
            bins[last - 1] += bins[last]
            last -= 1
        return [round(index * width, 9) for index in range(first, last + 2)], [
            bins[index] for index in range(first, last + 1)
        ]

    def _merge_bins(self, factor: int) -> Counter[int]:
        merged: Counter[int] = Counter()
        for index, count in self._bins.items():
            merged[index // factor] += count
        return merged


@dataclass
class Rejections:
    count: int = 0
    # Counted from 1, as in the output below its header.
    first_rows: list[int] = field(default_factory=list)


class ResultStatistics:
    def __init__(self, columns: ReportColumns) -> None:
        self._columns = columns
        self.rows = self.scored = self.unlabeled_count = 0
        self.score_column = ""
        self.scores = Histogram()
        self.labels: Counter[str] = Counter()
        self.rejections: dict[str, Rejections] = {}

    def add(self, path: Path, row_offset: int) -> None:
        shard = shards.read_shard(path, [*self._columns.scores, *self._columns.labels, shards.ERROR])
        scored = shard.filter(shard[shards.ERROR].is_null())
        self.rows, self.scored = self.rows + len(shard), self.scored + len(scored)
        for row in np.flatnonzero(shard[shards.ERROR].is_valid().to_numpy()).tolist():
            self._add_rejection(shard[shards.ERROR][row].as_py(), row_offset + row + 1)
        for name, column in zip(scored.column_names, scored.columns, strict=True):
            is_list = pa.types.is_list(column.type)
            if name in self._columns.scores:
                self.score_column = name
                self.scores.add((pc.list_flatten(pc.list_slice(column, 0, 1)) if is_list else column).to_numpy())
            elif pa.types.is_boolean(column.type):
                self.labels.update(name if value else f"not {name}" for value in column.to_pylist())
            elif name in self._columns.labels:
                self.labels.update((pc.list_flatten(column) if is_list else column).drop_null().to_pylist())
                self.unlabeled_count += sum(not labels for labels in column.to_pylist())

    def _add_rejection(self, error: str, row: int) -> None:
        reason = _LOCATION.sub(r"the \1", _PARSER_DETAIL.sub("", error))
        if reason not in self.rejections and len(self.rejections) >= _MAX_REASONS:
            reason = "other reasons"
        rejections = self.rejections.setdefault(reason, Rejections())
        rejections.count += 1
        if len(rejections.first_rows) < _EXAMPLE_ROWS:
            rejections.first_rows.append(row)
