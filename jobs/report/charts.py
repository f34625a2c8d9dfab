"""The geometry of the charts, in the units of their SVG."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Self

Point = Sequence[float]


def choose_tick_step(minimum: float) -> float:
    """Return the smallest of 1, 2 or 5 times a power of ten that is at least `minimum`."""
    power = 10.0 ** math.floor(math.log10(minimum))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= minimum * (1 - 1e-9))


@dataclass(frozen=True)
class Axis:
    title: str
    ticks: list[float]

    @classmethod
    def from_values(cls, title: str, values: Iterable[float], integer_ticks: bool = False) -> Self:
        """Return an axis that spans `values`. Set `integer_ticks` for counts."""
        finite = [value for value in values if math.isfinite(value)] or [0]
        low, high = min(finite), max(finite)
        step = choose_tick_step(max((high - low or abs(high) or 1) / 6, integer_ticks))
        first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
        return cls(title, [round(tick * step, 12) for tick in range(first, max(last, first + 1) + 1)])

    def get_fraction(self, value: float) -> float:
        return (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])


@dataclass(frozen=True)
class Plot:
    # For "columns", each point is a column's left edge, its height and its right edge.
    style: Literal["lines", "dots", "columns"]
    x: Axis
    y: Axis
    series: Mapping[str, Sequence[Point]]

    left, right, top, bottom = 68, 460, 12, 262

    def scale_x(self, value: float) -> float:
        return round(self.left + self.x.get_fraction(value) * (self.right - self.left), 1)

    def scale_y(self, value: float) -> float:
        return round(self.bottom - self.y.get_fraction(value) * (self.bottom - self.top), 1)


def build_column_plot(x_title: str, y_title: str, edges: Sequence[float], heights: Sequence[float]) -> Plot:
    points = list(zip(edges, heights, edges[1:], strict=False))
    y = Axis.from_values(y_title, [0, *heights], integer_ticks=all(isinstance(height, int) for height in heights))
    return Plot("columns", Axis.from_values(x_title, edges), y, {y_title: points})


@dataclass(frozen=True)
class Matrix:
    labels: Sequence[str]
    # The true label's index, the predicted label's, and the rows.
    cells: Sequence[Sequence[int]]

    @property
    def cell_size(self) -> float:
        """The width and height of one cell."""
        return min(48, 800 / len(self.labels))

    @property
    def margin(self) -> float:
        """The space for the labels, which are omitted if they would be too small to read."""
        longest = min(max(map(len, self.labels)), 28) if self.cell_size >= 5 else 0
        return 32 + 0.62 * longest * min(13, self.cell_size)

    @property
    def totals(self) -> list[int]:
        totals = [0] * len(self.labels)
        for true, _, count in self.cells:
            totals[true] += count
        return totals
