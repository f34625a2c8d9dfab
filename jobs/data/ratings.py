"""Rating parsing and scale inference."""

import math
import re
from collections.abc import Sequence
from typing import Annotated

import numpy as np
from pydantic import BeforeValidator, Field

from sentmill.storage.errors import InputError

Scale = tuple[float, float]

_NUMBER = re.compile(r"[-+]?(?:\d+[.,]?\d*|[.,]\d+)(?:[eE][-+]?\d{1,2})?")
_RANGE = re.compile(rf"\s*({_NUMBER.pattern})\s*(?:-|\.\.|to|:)\s*({_NUMBER.pattern})\s*")
_MAX_LEVELS = 11
# Metrics over fewer rows would choose an epoch at random.
MIN_VALID_ROWS = 10


def parse_rating(cell: str) -> float | None:
    """Parse a number with a decimal point or comma. Return None if `cell` is not a number."""
    cell = cell.strip()
    return float(cell.replace(",", ".")) if _NUMBER.fullmatch(cell) else None


def _parse_scale(value: object) -> object:
    if not isinstance(value, str):
        return value
    bounds = [parse_rating(bound) or 0 for bound in match.groups()] if (match := _RANGE.fullmatch(value)) else [0, 0]
    if bounds[0] >= bounds[1]:
        raise ValueError("give the lowest and the highest rating, such as 1-5")
    return bounds


ScaleOption = Annotated[
    Scale | None,
    BeforeValidator(_parse_scale),
    Field(description="The lowest and highest rating, as 1-5. Rows outside it are left out. Default: from the data."),
]


def infer_scale(ratings: Sequence[float], column: str) -> Scale:
    """Return the integer bounds of `ratings`. Raise `InputError` if they are constant or have an outlier."""
    values, counts = np.unique(ratings, return_counts=True)
    if len(values) < 2:
        raise InputError(f"Every row has the same rating in {column!r}. Check --label.")
    # A sentinel for "unrated", or a typo, is an outlier that would widen the scale.
    outliers = _find_high_outliers(values, counts) + [
        -value for value in _find_high_outliers(-values[::-1], counts[::-1]) if value > 0
    ]
    if len(values) > 3 and values[0] < 0 <= values[1] and values[-1] > -values[0]:
        outliers.append(values[0])
    if outliers:
        raise InputError(
            f"The rating {outliers[0]:g} in {column!r} stands apart from the others. "
            "Name the scale, as in --scale 1-5: rows outside it are then left out."
        )
    return math.floor(values[0]), math.ceil(values[-1])


def _find_high_outliers(values: np.ndarray, counts: np.ndarray) -> list[float]:
    """Return the values above a wide gap.

    The gap must have three values below it, and either 75% of the rows or all other values.
    """
    is_wide_gap = np.diff(values) > np.maximum(1, 0.4 * (np.ceil(values[1:]) - math.floor(values[0])))
    is_minority = (counts.cumsum()[:-1] >= 0.75 * counts.sum()) | (values[1:] == values[-1])
    return values[3:][(is_wide_gap & is_minority)[2:]].tolist()


def is_same_scale(model_scale: Scale | None, scale: Scale, is_inferred: bool) -> bool:
    """Return whether ratings on `scale` are comparable with scores on `model_scale`.

    A sample's ratings may not reach the bounds of their scale. So either scale may differ by a tenth of the range at
    each end, and an inferred `scale` need only cover over half of `model_scale`.
    """
    if model_scale is None:
        return False
    (model_low, model_high), (low, high) = model_scale, scale
    tolerance = 0.1 * (model_high - model_low)
    if is_inferred:
        is_inside = model_low - tolerance <= low and high <= model_high + tolerance
        return is_inside and high - low > (model_high - model_low) / 2
    return max(abs(low - model_low), abs(high - model_high)) <= tolerance


def can_validate(ratings: np.ndarray) -> bool:
    return len(ratings) >= MIN_VALID_ROWS and bool(ratings.std())


def compute_levels(scale: Scale) -> list[float]:
    """Return a head's score levels: the integers of `scale`, or 6 levels if those are too few or too many."""
    low, high = scale
    count = high - low + 1
    return np.linspace(low, high, int(count) if count in range(3, _MAX_LEVELS + 1) else 6).tolist()
