"""L2-regularized logistic regression on fixed features, with soft targets, warm starts and a preconditioner.

scikit-learn's has no soft targets, and needs several times as many iterations on embeddings.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize

from sentmill.jobs.inference.pooling import sigmoid
from sentmill.jobs.inference.weights import Floats

_MAX_ITERATIONS = 200
# The relative decrease of the objective in one iteration below which a fit has converged.
_TOLERANCE = 2e-5
# The number of principal components that the preconditioner rescales.
_PRECONDITIONER_RANK = 96
# A typical second derivative of a row's loss, summed over the classes.
_CURVATURE = 0.3


class Head(NamedTuple):
    # [labels, features] and [labels].
    weight: Floats
    bias: Floats

    def compute_logits(self, features: Floats) -> Floats:
        return features @ self.weight.T + self.bias


class Regression:
    """Fits heads on subsets of the rows of `features`. The penalty is relative to the features' variance."""

    def __init__(self, features: Floats, multi_label: bool = False) -> None:
        self.features, self.multi_label = features, multi_label
        # The bias has no penalty, so centering does not change the solution.
        self._mean = features.mean(0)
        centered = features - self._mean
        self._variance = float(np.einsum("ij,ij->i", centered, centered).mean()) or 1.0
        self._components, self._component_variances = _find_principal_components(centered)

    def fit(
        self, rows: NDArray[np.int_], targets: Floats, inverse_regularization: float, initial: Head | None = None
    ) -> Head:
        """Return the head for `targets`, one row for each of `rows`. Without `multi_label`, its sum is a weight."""
        features, label_count = self.features[rows] - self._mean, targets.shape[1]
        row_weights = np.ones(len(rows), np.float32) if self.multi_label else targets.sum(1)
        penalty, curvature = self._variance / inverse_regularization, _CURVATURE * row_weights.sum() / label_count
        # Inverse square roots of the Hessian's estimated eigenvalues. All other directions get the last one.
        scales = (curvature * self._component_variances + penalty) ** -0.5
        scaled_components = self._components.T * (scales - scales[-1])

        def precondition(parameters: Floats) -> Floats:
            """Multiply [features + 1, labels] `parameters`, whose last row is the bias, by a symmetric matrix."""
            weight = scales[-1] * parameters[:-1] + scaled_components @ (self._components @ parameters[:-1])
            return np.vstack([weight, parameters[-1] * curvature**-0.5])

        start = np.zeros((features.shape[1] + 1, label_count), np.float32)
        if initial:
            start = np.vstack([initial.weight.T, initial.compute_logits(self._mean)])

        def apply_step(step: NDArray[np.float64]) -> Floats:
            return start + precondition(step.astype(np.float32).reshape(start.shape))

        def compute_objective(step: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
            parameters = apply_step(step)
            weight = parameters[:-1]
            loss, residuals = self._compute_loss(features @ weight + parameters[-1], targets, row_weights)
            gradient = precondition(np.vstack([features.T @ residuals + penalty * weight, residuals.sum(0)]))
            return loss + penalty / 2 * np.square(weight).sum(dtype=float), gradient.ravel().astype(float)

        options = {"maxiter": _MAX_ITERATIONS, "ftol": _TOLERANCE, "maxcor": 4}
        result = minimize(compute_objective, np.zeros(start.size), jac=True, method="L-BFGS-B", options=options)
        parameters = apply_step(result.x)
        return Head(parameters[:-1].T, parameters[-1] - self._mean @ parameters[:-1])

    def _compute_loss(self, logits: Floats, targets: Floats, row_weights: Floats) -> tuple[float, Floats]:
        """Return the cross-entropy, and its gradient with respect to `logits`, which are overwritten."""
        if self.multi_label:
            # A target above 1 is the weight of a positive row.
            negative_weights = np.maximum(1 - targets, 0)
            losses = (targets + negative_weights) * np.logaddexp(0, logits) - targets * logits
            return losses.sum(dtype=float), (targets + negative_weights) * sigmoid(logits) - targets
        logits -= logits.max(1, keepdims=True)
        target_logits = np.einsum("ij,ij->i", targets, logits)
        residuals = np.exp(logits, out=logits)
        totals = residuals.sum(1)
        residuals *= (row_weights / totals)[:, None]
        residuals -= targets
        return (row_weights * np.log(totals) - target_logits).sum(dtype=float), residuals


def _find_principal_components(centered: Floats) -> tuple[Floats, Floats]:
    """Return approximate leading components as orthonormal rows, and their variances, by a randomized SVD."""
    rank = min(_PRECONDITIONER_RANK, *centered.shape)
    basis = np.random.default_rng(0).standard_normal((centered.shape[1], rank), np.float32)
    for _ in range(2):
        basis = np.linalg.qr(centered.T @ (centered @ basis)).Q
    projected = centered @ basis
    variances, rotation = np.linalg.eigh(projected.T @ projected / len(centered))
    return (basis @ rotation).T[::-1].copy(), np.maximum(variances[::-1], 0)
