"""Static int8 quantization of dense layers. Ranges come from calibration texts, so no score depends on other rows."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sentmill.jobs.inference.weights import Floats

_SMOOTHING_STRENGTHS = (0.5, 0.6, 0.7, 0.8, 0.9, 1.0)


class ActivationStatistics:
    """Running per-channel statistics of one layer's input."""

    def __init__(self) -> None:
        self._batches: list[Floats] = []
        self._row_count = 0

    def add(self, values: Floats) -> None:
        self._batches.append(np.stack([values.min(0), values.max(0), values.sum(0), np.square(values).sum(0)]))
        self._row_count += len(values)

    def summarize(self) -> Floats:
        """Return four rows: minimum, maximum, mean and variance."""
        low, high, total, squares = np.stack(self._batches, 1)
        mean = total.sum(0) / self._row_count
        return np.stack([low.min(0), high.max(0), mean, np.maximum(squares.sum(0) / self._row_count - mean**2, 0)])


@dataclass(frozen=True)
class QuantizationGrid:
    """Input channel c is stored as the byte round((x - low[c]) / step[c])."""

    low: Floats
    step: Floats
    mean: Floats

    def quantize(self, weight: Floats, bias: Floats, weight_limit: int) -> tuple[NDArray[np.int8], Floats, Floats]:
        """Return the int8 weights, their per-output scale, and the bias of a layer with this quantized input."""
        folded = weight * self.step
        scale = _compute_weight_steps(folded, weight_limit)[:, None]
        integers = np.round(folded / scale)
        # Bias correction: the mean input gives the exact output, which cancels most of the weights' rounding error.
        bias = bias + weight @ self.mean - scale[:, 0] * (integers @ ((self.mean - self.low) / self.step))
        return integers.astype(np.int8), scale, bias


def choose_grid(summary: Floats, weight: Floats, weight_limit: int) -> QuantizationGrid:
    """Return the grid whose smoothing strength minimizes the sum of the input's and the weights' rounding errors.

    Per-channel steps reduce the first and increase the second, as in SmoothQuant (Xiao et al., 2023).
    """
    minimum, maximum, mean, variance = summary
    below, above = _add_headroom(mean - minimum), _add_headroom(maximum - mean)
    span = np.maximum(below + above, 1e-4)
    weight_range = np.maximum(np.abs(weight).max(0), 1e-5)
    sensitivity = np.square(weight).sum(0)

    def compute_steps(strength: float) -> Floats:
        widths = span**strength / weight_range ** (1 - strength)
        return widths * (span / widths).max() / 255

    def estimate_rounding_error(step: Floats) -> float:
        weight_steps = _compute_weight_steps(weight * step, weight_limit)
        return float(np.square(step) @ sensitivity + np.square(weight_steps).sum() * (variance / np.square(step)).sum())

    step = min(map(compute_steps, _SMOOTHING_STRENGTHS), key=estimate_rounding_error)
    # Unused range is split in proportion to the two tails; after GELU nearly all of it is above the mean.
    start = mean - below / span * 255 * step
    # Most GELU outputs are near zero, so zero must be a grid point or their rounding would be biased.
    return QuantizationGrid(np.round(start / step) * step, step, mean)


def _compute_weight_steps(weight: Floats, weight_limit: int) -> Floats:
    """Return each row's smallest step at which no weight exceeds 127, and no pair's sum exceeds twice `weight_limit`.

    Without VNNI, the products of channels 2i and 2i + 1 are summed in 16 bits. Inputs are at most 255 and not negative,
    so that sum cannot saturate if the rounded weights add up to at most 128 in magnitude.
    """
    pair_sums = weight[:, :-1:2] + weight[:, 1::2]
    steps = np.maximum(np.abs(weight).max(1) / 127, np.abs(pair_sums).max(1, initial=0) / (2 * weight_limit))
    return np.maximum(steps, 1e-22)


def _add_headroom(extent: Floats) -> Floats:
    """Widen each channel to at least the 65th percentile: one that is inactive in calibration may be active later."""
    return (1.1 * np.maximum(extent, np.quantile(extent, 0.65))).astype(np.float32)
