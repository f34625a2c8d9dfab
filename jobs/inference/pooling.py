"""Pooling of token states into one vector for each text, and the layers after pooling."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sentmill.jobs.inference.weights import Floats, Weights
from sentmill.jobs.models.config import ModuleConfig
from sentmill.storage.errors import InputError

Layer = Callable[[Floats], Floats]

_ACTIVATIONS: dict[str, Layer] = {
    "Identity": lambda x: x,
    "Tanh": np.tanh,
    "ReLU": lambda x: np.maximum(x, 0),
    "Sigmoid": lambda x: sigmoid(x),
    "SiLU": lambda x: x * sigmoid(x),
    "GELU": lambda x: x * (1 + np.vectorize(math.erf, otypes=[np.float32])(x / math.sqrt(2))) / 2,
}


def pool_states(states: Any, modes: Sequence[str], prompt_length: int, library: Any) -> Any:
    """Pool [texts, tokens, hidden_size] `states`, excluding `prompt_length` tokens. `library` is numpy or torch."""
    prompt_length = min(prompt_length, states.shape[1] - 1)
    states = states[:, prompt_length:]
    token_count = states.shape[1]

    def compute_weighted_mean() -> Any:
        positions = library.cumsum(library.ones_like(states[:1, :, :1]), 1) + prompt_length
        return (states * positions).sum(1) / positions.sum()

    poolers = {
        "cls": lambda: states[:, 0],
        "lasttoken": lambda: states[:, -1],
        "max": lambda: library.amax(states, 1),
        "mean": lambda: states.mean(1),
        "mean_sqrt_len_tokens": lambda: states.sum(1) / math.sqrt(token_count),
        "weightedmean": compute_weighted_mean,
    }
    return library.concatenate([poolers[mode]() for mode in modes], 1)


def load_vector_layers(modules: Sequence[ModuleConfig]) -> list[Layer]:
    """Return the layers that a sentence-transformers model applies after pooling."""
    loaders: dict[str, Callable[[ModuleConfig], Layer]] = {
        "Dense": _load_dense_module,
        "LayerNorm": _load_layer_norm,
        "Normalize": lambda _: normalize_vectors,
    }
    return [loaders[module.kind](module) for module in modules if module.kind in loaders]


def load_dense_layer(weights: Weights, name: str, activation: str = "Identity") -> Layer:
    if activation not in _ACTIVATIONS:
        raise InputError(f"The model uses the activation {activation}, which Sentmill cannot run. Use another model.")
    weight, bias = weights.read_layer(name)
    return lambda vectors: _ACTIVATIONS[activation](vectors @ weight.T + bias)


def normalize_vectors(vectors: Floats) -> Floats:
    return vectors / _compute_norms(vectors)[:, None]


def compute_cosines(first: Floats, second: Floats) -> Floats:
    """Return the cosine of each row of `first` with the same row of `second`."""
    return np.einsum("ij,ij->i", first, second) / (_compute_norms(first) * _compute_norms(second))


def compute_cosine_matrix(vectors: Floats, unit_vectors: Floats) -> Floats:
    """Return the cosine of each row of `vectors` with each row of `unit_vectors`, without copying `vectors`."""
    cosines = vectors @ unit_vectors.T
    cosines /= _compute_norms(vectors)[:, None]
    return cosines


def sigmoid(logits: Floats) -> Floats:
    return np.exp(-np.logaddexp(0, -logits))


def softmax(logits: Floats) -> Floats:
    exponentials = np.exp(logits - logits.max(1, keepdims=True))
    return exponentials / exponentials.sum(1, keepdims=True)


def _compute_norms(vectors: Floats) -> Floats:
    return np.maximum(np.sqrt(np.einsum("ij,ij->i", vectors, vectors)), 1e-12)


def _load_dense_module(module: ModuleConfig) -> Layer:
    weights = Weights(module.directory)
    layer = load_dense_layer(weights, "linear", module.config.get("activation_function", "Tanh").rpartition(".")[2])
    if not module.config.get("use_residual"):
        return layer
    shortcut = load_dense_layer(weights, "residual") if "residual.weight" in weights else _ACTIVATIONS["Identity"]
    return lambda vectors: layer(vectors) + shortcut(vectors)


def _load_layer_norm(module: ModuleConfig) -> Layer:
    scale, shift = Weights(module.directory).read_layer("norm")
    return lambda x: (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5) * scale + shift
