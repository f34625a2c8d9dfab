"""Relatedness objectives: a head over frozen embeddings (Kiros et al., 2015), or a cross-encoder."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from torch.nn import functional

from sentmill.jobs.data.examples import Examples
from sentmill.jobs.inference.pair_features import compute_pair_features, standardize_vectors
from sentmill.jobs.inference.tokenization.tokenizer import Tokenizer
from sentmill.jobs.inference.weights import Floats
from sentmill.jobs.metrics.correlation import compute_pearson
from sentmill.jobs.training.calibration import Calibration
from sentmill.jobs.training.cuda_graphs import copy_to_device
from sentmill.jobs.training.loop import create_shuffled_sampler
from sentmill.jobs.training.transformer_objective import CapturableObjective

_HIDDEN_SIZES = 128, 64
_FEATURE_DROPOUT, _HIDDEN_DROPOUT = 0.5, 0.1
_BLOCK_ROWS = 1024


def compute_soft_targets(ratings: torch.Tensor, levels: torch.Tensor) -> torch.Tensor:
    """Return a distribution over the two `levels` adjacent to each rating, whose expectation is the rating."""
    return (1 - (ratings[:, None] - levels).abs() / (levels[1] - levels[0])).clamp(min=0)


class HeadNetwork(torch.nn.Module):
    def __init__(self, embedding_size: int, levels: list[float], feature_mean: torch.Tensor) -> None:
        super().__init__()
        self.first = torch.nn.Linear(2 * embedding_size, _HIDDEN_SIZES[0])
        self.second = torch.nn.Linear(*_HIDDEN_SIZES)
        self.output = torch.nn.Linear(_HIDDEN_SIZES[1], len(levels))
        self.levels: torch.Tensor
        self.register_buffer("levels", torch.tensor(levels))
        # Dropout on features that are far from zero adds noise that is larger than their variation.
        self.feature_mean: torch.Tensor
        self.register_buffer("feature_mean", feature_mean, persistent=False)

    def forward(self, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
        features = compute_pair_features(first, second, torch) - self.feature_mean
        features = functional.dropout(features, _FEATURE_DROPOUT, self.training)
        hidden = functional.dropout(self.first(features).relu(), _HIDDEN_DROPOUT, self.training)
        return self.output(self.second(hidden).relu())

    def export_weights(self) -> dict[str, torch.Tensor]:
        """Return the weights, with the subtraction of `feature_mean` folded into the first bias."""
        weights = self.state_dict()
        return weights | {"first.bias": weights["first.bias"] - weights["first.weight"] @ self.feature_mean}


class HeadObjective:
    def __init__(
        self,
        device: torch.device,
        vectors: Floats,
        pairs: np.ndarray,
        train: Examples,
        valid: Examples,
        levels: list[float],
        centers_features: bool,
    ) -> None:
        """`pairs` has the two rows of `vectors` for each training row, then for each validation row."""
        self.row_count, self._valid_ratings = len(train), valid.get_ratings()
        self._vectors = torch.from_numpy(standardize_vectors(vectors)).to(device)
        self._pairs = torch.from_numpy(pairs).to(device)
        feature_mean = self._compute_feature_mean() if centers_features else torch.zeros(2 * vectors.shape[1])
        self.network: Any = HeadNetwork(vectors.shape[1], levels, feature_mean)
        self._targets = compute_soft_targets(torch.from_numpy(train.get_ratings()).float(), self.network.levels).to(
            device
        )

    def _compute_feature_mean(self) -> torch.Tensor:
        blocks = self._pairs[: self.row_count].split(_BLOCK_ROWS)
        sums = [
            compute_pair_features(self._vectors[pairs[:, 0]], self._vectors[pairs[:, 1]], torch).sum(0)
            for pairs in blocks
        ]
        return torch.stack(sums).sum(0) / self.row_count

    def create_epoch_sampler(self, batch_size: int, rng: np.random.Generator) -> Callable[[int], list[int]]:
        return create_shuffled_sampler(self.row_count, batch_size, rng)

    def compute_loss(self, network: torch.nn.Module, rows: list[int], rng: np.random.Generator) -> torch.Tensor:
        indices = copy_to_device(torch.tensor(rows), self._pairs.device)
        logits = network(*self._vectors[self._pairs[indices].T])
        return functional.cross_entropy(logits, self._targets[indices], reduction="sum")

    def validate(self) -> dict[str, float]:
        return _compute_metrics(self.compute_valid_scores(), self._valid_ratings)

    @torch.no_grad()
    def compute_valid_scores(self) -> Floats:
        self.network.eval()
        logits = [self.network(*self._vectors[pairs.T]) for pairs in self._pairs[self.row_count :].split(_BLOCK_ROWS)]
        return (torch.cat(logits).softmax(1) @ self.network.levels).cpu().numpy()


class CrossEncoderObjective(CapturableObjective):
    """Regress a single logit on the standardized rating."""

    def __init__(
        self,
        accelerator: Accelerator,
        network: Any,
        tokenizer: Tokenizer,
        batch_size: int,
        train: Examples,
        valid: Examples,
        send_heartbeat: Callable[[], None],
    ) -> None:
        super().__init__(accelerator, network, tokenizer, batch_size, train.inputs, valid.inputs, send_heartbeat)
        ratings, self._valid_ratings = train.get_ratings(), valid.get_ratings()
        self.mean, self.std = float(ratings.mean()), float(ratings.std()) or 1.0
        self.to_scale = Calibration(np.array([self.std]), np.array([self.mean]), [])
        self._targets = torch.from_numpy((ratings - self.mean) / self.std).float()

    def _compute_loss(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return functional.mse_loss(outputs[:, 0], targets, reduction="sum")

    def validate(self) -> dict[str, float]:
        return _compute_metrics(self.compute_valid_scores(), self._valid_ratings)

    def compute_valid_scores(self) -> Floats:
        return self.compute_valid_logits()[:, 0] * self.std + self.mean


def _compute_metrics(scores: Floats, ratings: np.ndarray) -> dict[str, float]:
    """R² is first, so it selects the epoch. Pearson ignores scale, and can peak while all scores are near the mean."""
    if not len(scores):
        return {}
    mse = float(np.square(scores - ratings).mean())
    return {"r2": 1 - mse / (float(ratings.var()) or 1.0), "pearson": compute_pearson(scores, ratings), "mse": mse}
