"""A student without attention: the mean of its tokens' vectors, and one hidden layer."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.numpy import save_file
from torch.nn import functional

from sentmill.jobs.distillation.objectives import SoftLabels
from sentmill.jobs.inference.tokenization.texts import Input
from sentmill.jobs.inference.tokenization.tokenizer import Tokenizer
from sentmill.jobs.inference.weights import Floats
from sentmill.jobs.training.loop import create_shuffled_sampler
from sentmill.jobs.training.modules import OutputModule, create_dense_module, write_modules

_HIDDEN_SIZE, _DROPOUT = 512, 0.1


class StaticNetwork(torch.nn.Module):
    def __init__(self, token_vectors: Floats, label_count: int) -> None:
        super().__init__()
        self.embedding = torch.nn.EmbeddingBag.from_pretrained(torch.from_numpy(token_vectors), freeze=False)
        self.hidden = torch.nn.Linear(token_vectors.shape[1], _HIDDEN_SIZE)
        self.output = torch.nn.Linear(_HIDDEN_SIZE, label_count)
        # Scales a unit vector's components to a magnitude of about 1.
        self.gain = token_vectors.shape[1] ** 0.5

    def forward(self, ids: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        vectors = functional.normalize(self.embedding(ids, offsets)) * self.gain
        hidden = self.hidden(functional.dropout(vectors, _DROPOUT, self.training)).relu()
        return self.output(functional.dropout(hidden, _DROPOUT, self.training))


class StaticObjective:
    def __init__(
        self,
        labels: SoftLabels,
        label_count: int,
        token_vectors: Floats,
        tokenizer: Tokenizer,
        train: Sequence[Input],
        valid: Sequence[Input],
    ) -> None:
        self._labels, self._table, self._backend, self.row_count = labels, token_vectors, tokenizer.backend, len(train)
        windows = Tokenizer.from_static(tokenizer.backend).build_windows([*train, *valid], "cut")
        # Only tokens that occur are trained, so the optimizer skips most of the embedding table.
        self._used_token_ids, token_indices = np.unique(windows.token_ids, return_inverse=True)
        self._rows = np.split(token_indices, windows.offsets[1:-1])
        self.network: Any = StaticNetwork(token_vectors[self._used_token_ids], label_count)

    def create_epoch_sampler(self, batch_size: int, rng: np.random.Generator) -> Callable[[int], list[int]]:
        return create_shuffled_sampler(self.row_count, batch_size, rng)

    def compute_loss(self, network: torch.nn.Module, rows: list[int], rng: np.random.Generator) -> torch.Tensor:
        return self._labels.compute_loss(self._compute_logits(network, [self._rows[row] for row in rows]), rows)

    @torch.no_grad()
    def validate(self) -> dict[str, float]:
        self.network.eval()
        return self._labels.compute_metrics(
            self._compute_logits(self.network, self._rows[self.row_count :]).cpu().numpy()
        )

    def save(self, directory: Path) -> None:
        """Save a sentence-transformers model whose last module outputs the logits."""
        weights = {name: weight.numpy() for name, weight in self.network.cpu().state_dict().items()}
        self._table[self._used_token_ids] = weights["embedding.weight"]
        directory.mkdir()
        save_file({"embedding.weight": self._table}, directory / "model.safetensors")
        self._backend.save(str(directory / "tokenizer.json"))
        hidden = create_dense_module(
            weights["hidden.weight"] * self.network.gain, weights["hidden.bias"], "activation.ReLU"
        )
        output = create_dense_module(weights["output.weight"], weights["output.bias"])
        write_modules(directory, [("StaticEmbedding", "")], [OutputModule("Normalize"), hidden, output])

    def _compute_logits(self, network: torch.nn.Module, rows: list[np.ndarray]) -> torch.Tensor:
        offsets = np.cumsum([0, *map(len, rows[:-1])])
        device = self.network.output.weight.device
        return network(*(torch.from_numpy(array).to(device) for array in (np.concatenate(rows), offsets))).float()
