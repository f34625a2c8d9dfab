"""Adapt a sentence encoder to labeled rows: train it to move each text towards a proxy vector of its class."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from sentmill.jobs.core.progress import ProgressReporter
from sentmill.jobs.data.examples import Indicators
from sentmill.jobs.inference.device import Device
from sentmill.jobs.inference.pooling import normalize_vectors
from sentmill.jobs.inference.weights import Floats
from sentmill.jobs.training import loop
from sentmill.jobs.training.cuda_graphs import copy_to_device
from sentmill.jobs.training.entrypoints import load_base_model
from sentmill.jobs.training.inputs import TrainingInputs
from sentmill.jobs.training.sentence_encoder import EncodedText, SentenceEncoder, encode_texts
from sentmill.jobs.training.transformer_objective import create_length_grouped_sampler
from sentmill.storage.records import Json

# An additive-margin softmax. The margin keeps a gradient for correctly classified rows.
_LOGIT_SCALE, _COSINE_MARGIN = 16.0, 0.2
# Only a proxy's direction counts, so a small norm makes Adam move it faster than the encoder's weights.
_PROXY_NORM = 0.1
# For six layers.
_LEARNING_RATE = 7e-5


class _ProxyClassifier(torch.nn.Module):
    def __init__(self, encoder: SentenceEncoder, class_means: Floats) -> None:
        super().__init__()
        self.encoder = encoder
        self.proxies = torch.nn.Parameter(_PROXY_NORM * torch.from_numpy(normalize_vectors(class_means)))

    def forward(self, texts: Sequence[EncodedText]) -> torch.Tensor:
        """Return the cosine of each text with each proxy."""
        return self.encoder(texts) @ functional.normalize(self.proxies).T


class _ProxyObjective:
    def __init__(self, network: torch.nn.Module, texts: list[EncodedText], truth: Indicators) -> None:
        self.network, self.row_count = network, len(texts)
        self._texts, self._truth = texts, torch.from_numpy(truth)

    def create_epoch_sampler(self, batch_size: int, rng: np.random.Generator) -> Callable[[int], list[int]]:
        rows = rng.permutation(self.row_count).tolist()
        return create_length_grouped_sampler(rows, lambda row: len(self._texts[row].sequence.ids), batch_size, rng)

    def compute_loss(self, network: torch.nn.Module, rows: list[int], rng: np.random.Generator) -> torch.Tensor:
        """A row with several labels divides its target among them, and a row with none has no loss."""
        cosines = network([self._texts[row] for row in rows]).float()
        truth = copy_to_device(self._truth[rows], cosines.device).float()
        targets = truth / truth.sum(1, keepdim=True).clamp(min=1)
        return functional.cross_entropy(_LOGIT_SCALE * (cosines - _COSINE_MARGIN * truth), targets, reduction="sum")

    def validate(self) -> dict[str, float]:
        return {}


class EncoderAdapter:
    def __init__(
        self, training_inputs: TrainingInputs, texts: list[str], vectors: Floats, truth: Indicators, device: Device
    ) -> None:
        """`vectors` are the base model's vectors of `texts`. Their class means are the initial proxies."""
        self._inputs, self._vectors, self._truth = training_inputs, normalize_vectors(vectors), truth
        base, request = training_inputs.base, training_inputs.request
        base.settings.pop("truncate_dim", None)  # `vectors` are not truncated either.
        self._accelerator = loop.start_accelerator(device, training_inputs.spec, request)
        self._texts = encode_texts(training_inputs.tokenizer, texts, base.get_prompt(None), base.pools_prompt)
        self._max_length = load_base_model(request, None)[1].max_length

    def train_encoder(
        self, rows: NDArray[np.int_], directory: Path, progress: ProgressReporter, is_trial: bool
    ) -> Json:
        """Train a copy of the base model on `rows`, and save it to `directory`. Return the training metadata."""
        spec, base, truth = self._inputs.spec, self._inputs.base, self._truth[rows]
        encoder = SentenceEncoder(base, self._inputs.tokenizer.uses_types, uses_dropout=True)
        # Frozen token embeddings keep the tokens of the training rows comparable with all others.
        encoder.transformer.get_input_embeddings().requires_grad_(False)
        network = _ProxyClassifier(encoder, truth.T.astype(np.float32) @ self._vectors[rows])
        objective = _ProxyObjective(network, [self._texts[row] for row in rows], truth)
        epochs = spec.epochs or _choose_epoch_count(len(self._texts))
        learning_rate = spec.learning_rate or _LEARNING_RATE * min(1, 6 / encoder.transformer.config.num_hidden_layers)
        schedule = loop.Schedule(epochs, learning_rate, is_trial)
        metadata = loop.run_training_loop(self._accelerator, objective, spec, schedule, self._inputs.request, progress)
        self._accelerator.free_memory()
        encoder.save(directory, self._max_length)
        return metadata


def _choose_epoch_count(row_count: int) -> int:
    """Return 4, or up to 10 for fewer than about 700 rows, or down to 2 for more than about 11,000."""
    return max(2, min(4, round(40_000 / row_count)), min(10, round(3200 / row_count)))
