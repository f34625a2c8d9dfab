"""A sentence-transformers pipeline as a torch module whose transformer is trained."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from safetensors.torch import load_file
from torch.nn import functional

from sentmill.jobs.inference.pooling import pool_states
from sentmill.jobs.inference.tokenization.tokenizer import Tokenizer
from sentmill.jobs.models.config import ModelConfig, ModuleConfig
from sentmill.jobs.models.files import WEIGHTS_FILE
from sentmill.jobs.training.cuda_graphs import copy_to_device
from sentmill.jobs.training.modules import OutputModule, write_modules
from sentmill.jobs.training.network import create_encoder, save_network
from sentmill.jobs.training.transformer_objective import EncodedInput, split_windows

# The padded tokens in one pass through the transformer. Small passes have little padding; a GPU needs large ones.
_TOKENS_PER_PASS = {"cpu": 2048, "cuda": 32_768}


@dataclass(frozen=True)
class EncodedText:
    sequence: EncodedInput
    # The leading tokens that pooling skips.
    prompt_length: int


def encode_texts(tokenizer: Tokenizer, texts: Sequence[str], prompt: str, pools_prompt: bool) -> list[EncodedText]:
    prompt_length = 0 if pools_prompt else tokenizer.count_prompt_tokens(prompt)
    sequences = split_windows(tokenizer.build_windows([*zip(texts)], "cut", prompt))
    return [EncodedText(sequence, prompt_length) for sequence in sequences]


class _FrozenModule(torch.nn.Module):
    """A Dense or LayerNorm module after pooling."""

    def __init__(self, module: ModuleConfig) -> None:
        super().__init__()
        self._module, self._tensors = module, load_file(module.directory / WEIGHTS_FILE)
        self._activation = getattr(torch.nn, module.config.get("activation_function", "Tanh").rpartition(".")[2])()

    def forward(self, vectors: torch.Tensor) -> torch.Tensor:
        self._tensors = tensors = {
            name: tensor.to(vectors.device, torch.float32) for name, tensor in self._tensors.items()
        }
        if self._module.kind == "LayerNorm":
            return functional.layer_norm(vectors, vectors.shape[1:], tensors["norm.weight"], tensors["norm.bias"])
        output = self._activation(functional.linear(vectors, tensors["linear.weight"], tensors.get("linear.bias")))
        if not self._module.config.get("use_residual"):
            return output
        return output + (vectors @ tensors["residual.weight"].T if "residual.weight" in tensors else vectors)


class SentenceEncoder(torch.nn.Module):
    def __init__(self, base: ModelConfig, uses_types: bool, uses_dropout: bool = False) -> None:
        """Without `uses_dropout`, a text's two forward passes give the same vector, as a split batch requires."""
        super().__init__()
        self._base, self._uses_types, self._uses_dropout = base, uses_types, uses_dropout
        self.transformer: Any = create_encoder(base, 0).eval()
        self._layers = [
            functional.normalize if module.kind == "Normalize" else _FrozenModule(module)
            for module in base.modules
            if module.kind not in ("Pooling", "Dropout")
        ]

    def train(self, mode: bool = True) -> Self:
        return super().train(mode and self._uses_dropout)

    def forward(self, texts: Sequence[EncodedText]) -> torch.Tensor:
        """Return unit vectors."""
        sequences = [text.sequence for text in texts]
        order = sorted(range(len(sequences)), key=lambda index: -len(sequences[index].ids))
        pooled = {}
        while order:
            size = max(1, _TOKENS_PER_PASS[self.transformer.device.type] // len(sequences[order[0]].ids))
            indices, order = order[:size], order[size:]
            for index, states in zip(indices, self._compute_states([sequences[i] for i in indices]), strict=True):
                states = states[None, : len(sequences[index].ids)]
                pooled[index] = pool_states(states, self._base.pooling, texts[index].prompt_length, torch)
        vectors = torch.cat([pooled[index] for index in range(len(sequences))])
        for layer in self._layers:
            vectors = layer(vectors)
        return functional.normalize(vectors[:, : self._base.settings.get("truncate_dim")].float())

    def _compute_states(self, sequences: Sequence[EncodedInput]) -> tuple[torch.Tensor, ...]:
        lengths = np.array([len(sequence.ids) for sequence in sequences])
        mask = np.arange(lengths.max()) < lengths[:, None]
        pad_token_id = self.transformer.config.pad_token_id or 0
        arrays = {"input_ids": np.full(mask.shape, pad_token_id), "attention_mask": mask.astype(np.int64)}
        arrays["input_ids"][mask] = np.concatenate([sequence.ids for sequence in sequences])
        if self._uses_types:
            arrays["token_type_ids"] = np.zeros(mask.shape, np.int64)
            arrays["token_type_ids"][mask] = np.concatenate([sequence.types for sequence in sequences])
        inputs = {
            name: copy_to_device(torch.from_numpy(array), self.transformer.device) for name, array in arrays.items()
        }
        return self.transformer(**inputs).last_hidden_state.float().unbind()

    def save(self, directory: Path, max_length: int) -> None:
        """Write a sentence-transformers directory with the base model's modules, prompts and length limit."""
        base = self._base
        save_network(self.transformer.cpu(), base, max_length, directory)
        pooling = {
            "embedding_dimension": base.hidden_size,
            "pooling_mode": base.pooling,
            "include_prompt": base.pools_prompt,
        }
        write_modules(directory, [("Transformer", "")], [OutputModule("Pooling", pooling), *self._copy_modules()])
        kept = {
            name: base.settings[name]
            for name in ("prompts", "default_prompt_name", "truncate_dim")
            if name in base.settings
        }
        (directory / "config_sentence_transformers.json").write_text(
            json.dumps(kept | {"similarity_fn_name": "cosine"})
        )

    def _copy_modules(self) -> list[OutputModule]:
        return [
            OutputModule(module.kind, module.config, _read_tensors(module))
            for module in self._base.modules
            if module.kind != "Pooling"
        ]


def _read_tensors(module: ModuleConfig) -> dict[str, Any]:
    path = module.directory / WEIGHTS_FILE
    return {name: tensor.float().numpy() for name, tensor in load_file(path).items()} if path.is_file() else {}
