"""The geometry of a map of texts in colored groups, in the units of its SVG."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

_MARGIN = 16
_CHARACTER_WIDTH, _LINE_HEIGHT = 7.2, 17
_MAX_LABEL_CHARACTERS = 32
# Consecutive hues are far apart.
_GOLDEN_ANGLE = 137.508


@dataclass(frozen=True)
class PointGroup:
    name: str
    hue: int
    # Each text with its x and y.
    points: list[tuple[str, float, float]]


@dataclass(frozen=True)
class MapLabel:
    text: str
    hue: int
    # Of the label's center.
    x: float
    y: float

    @property
    def width(self) -> float:
        return _CHARACTER_WIDTH * sum(1 + (unicodedata.east_asian_width(character) == "W") for character in self.text)

    def overlaps(self, other: "MapLabel") -> bool:
        return abs(self.x - other.x) < (self.width + other.width) / 2 and abs(self.y - other.y) < _LINE_HEIGHT


@dataclass(frozen=True)
class PointMap:
    groups: list[PointGroup]
    labels: list[MapLabel]

    width, height = 1080, 680


def build_point_map(
    coordinates: NDArray[np.floating], group_indices: NDArray[np.integer], names: Sequence[str], texts: Sequence[str]
) -> PointMap:
    """Each group is labeled at its most central point, unless the label of an earlier group is in the way."""
    size = np.array([PointMap.width, PointMap.height])
    fractions = (coordinates - coordinates.min(0)) / np.maximum(np.ptp(coordinates, axis=0), 1e-9)
    positions = (_MARGIN + fractions * (size - 2 * _MARGIN)).round(1)
    point_map = PointMap([], [])
    for index in np.unique(group_indices).tolist():
        rows, name, hue = np.flatnonzero(group_indices == index), names[index], round(index * _GOLDEN_ANGLE + 210) % 360
        points = [(texts[row], x, y) for row, (x, y) in zip(rows.tolist(), positions[rows].tolist(), strict=True)]
        point_map.groups.append(PointGroup(name, hue, points))
        offsets = positions[rows] - np.median(positions[rows], 0)
        _, x, y = points[np.linalg.norm(offsets, axis=1).argmin()]
        text = name if len(name) <= _MAX_LABEL_CHARACTERS else f"{name[: _MAX_LABEL_CHARACTERS - 1]}…"
        half_width = MapLabel(text, hue, x, y).width / 2
        label = MapLabel(text, hue, round(min(max(x, half_width), PointMap.width - half_width), 1), y)
        if not any(map(label.overlaps, point_map.labels)):
            point_map.labels.append(label)
    return point_map
