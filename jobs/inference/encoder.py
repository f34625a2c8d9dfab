"""The forward passes of the BERT family and ModernBERT, over operations that OpenVINO and torch implement."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from sentmill.jobs.inference.tokenization.ragged import TokenIds
from sentmill.jobs.inference.tokenization.windows import Batch
from sentmill.jobs.inference.weights import Floats, Weights
from sentmill.jobs.models.architectures import MODERNBERT, Architecture, get_position_offset
from sentmill.jobs.models.config import Config, ModelConfig

Tensor = TypeVar("Tensor")
# By the name in config.json.
_ACTIVATIONS = {
    "gelu": "gelu_erf",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
}
_EMBEDDING_TABLES = ("word_embeddings", "position_embeddings", "token_type_embeddings")


def build_inputs(model_config: ModelConfig, batch: Batch) -> list[TokenIds]:
    """Return the token ids, positions and token types, each as [windows, tokens]."""
    if offset := get_position_offset(model_config):
        is_counted = batch.ids != offset - 1  # A text may contain the padding token, which takes no position.
        positions = is_counted.cumsum(1) * is_counted + offset - 1
    else:
        positions = np.broadcast_to(np.arange(batch.ids.shape[1]), batch.ids.shape)
    return [batch.ids, positions.astype(np.int32, order="C"), batch.types]


class _AttentionSettings(NamedTuple):
    rotary_base: float
    # The largest distance at which a token attends to another, or None for global attention.
    radius: int | None


def _read_attention_settings(config: Config, layer_index: int) -> _AttentionSettings:
    """Return the settings of a ModernBERT layer, from config.json as transformers 4 or 5 writes it."""
    if layer_types := config.get("layer_types"):
        is_local = layer_types[layer_index] == "sliding_attention"
    else:
        is_local = layer_index % config.get("global_attn_every_n_layers", 3) != 0
    rotary = (config.get("rope_parameters") or {}).get("sliding_attention" if is_local else "full_attention") or {}
    if config.get("rope_scaling") or rotary.get("rope_type", "default") != "default":
        raise KeyError("rope_type")
    base = rotary.get("rope_theta") or config["local_rope_theta" if is_local else "global_rope_theta"]
    return _AttentionSettings(base, config["local_attention"] // 2 if is_local else None)


class Encoder(ABC, Generic[Tensor]):
    """Hidden states are one unpadded [tokens, hidden_size] matrix. An unsupported variant raises `KeyError`."""

    def __init__(self, model_config: ModelConfig, architecture: Architecture) -> None:
        config = model_config.network.config
        self.weights = Weights(model_config.network.directory, architecture.prefix)
        self._config, self._names, self._layer_count = config, architecture, model_config.layer_count
        self._has_head, self._is_modernbert = model_config.has_head, architecture is MODERNBERT
        self._hidden_size = model_config.hidden_size
        self._head_count = config.get("num_attention_heads") or config["n_heads"]
        self._head_size = self._hidden_size // self._head_count
        if self._is_modernbert:
            self._epsilon, activation = config["norm_eps"], config["hidden_activation"]
        else:
            self._epsilon = config.get("layer_norm_eps", 1e-12)
            activation = config.get("hidden_act") or config["activation"]
        self._activation = _ACTIVATIONS[activation]
        self._position_bias = self._build_position_bias(config["max_position_embeddings"])
        # Whether `encode` returns one row for each window, not one for each token.
        self.first_token_only = self._has_head or (model_config.pooling == ("cls",) and model_config.pools_prompt)

    def encode(self, inputs: Sequence[Tensor]) -> Tensor:
        """Return the last layer's states, or a ModernBERT classifier's features, for flattened `build_inputs`."""
        return self._encode_modernbert(*inputs[:2]) if self._is_modernbert else self._encode_bert(inputs)

    def _encode_bert(self, inputs: Sequence[Tensor]) -> Tensor:
        tables = zip((f"embeddings.{table}.weight" for table in _EMBEDDING_TABLES), inputs, strict=True)
        states, *others = (self._look_up(table, indices) for table, indices in tables if table in self.weights)
        for other in others:
            states = self._add(states, other)
        states = self._normalize(states, "embeddings.LayerNorm")
        if "embeddings_project.weight" in self.weights:
            [states] = self._project(states, "embeddings_project", exact=True)
        for index in range(self._layer_count):
            layer = self._names.layer.format(index)
            # If only each window's first state is used, the last layer computes no other.
            first_only = self.first_token_only and index == self._layer_count - 1
            context = self._attend(*self._project_attention_inputs(states, layer, first_only), first_only)
            states = self._add_attention_output(context, states, layer, first_only)
            states = self._normalize(states, layer + self._names.attention_norm)
            output = self._feed_forward(states, layer, exact=first_only)
            states = self._normalize(self._add(output, states), layer + self._names.output_norm)
        return states

    def _encode_modernbert(self, token_ids: Tensor, positions: Tensor) -> Tensor:
        pools_mean = self._has_head and self._config["classifier_pooling"] == "mean"
        states = self._normalize(self._look_up("embeddings.tok_embeddings.weight", token_ids), "embeddings.norm")
        settings = [_read_attention_settings(self._config, index) for index in range(self._layer_count)]
        rotations = {
            base: [self._look_up(f"{function}#{base}", positions) for function in ("cos", "sin")]
            for base in {layer_settings.rotary_base for layer_settings in settings}
        }
        for index, (base, radius) in enumerate(settings):
            layer = self._names.layer.format(index)
            first_only = self.first_token_only and not pools_mean and index == self._layer_count - 1
            normalized = self._normalize(states, layer + self._names.attention_norm) if index else states
            query, key, value = self._project_attention_inputs(normalized, layer, first_only)
            if not first_only:  # The rotation at position 0 is the identity.
                query = self._rotate(query, *rotations[base])
            context = self._attend(query, self._rotate(key, *rotations[base]), value, first_only, radius)
            states = self._add_attention_output(context, states, layer, first_only)
            output = self._feed_forward(self._normalize(states, layer + self._names.output_norm), layer, first_only)
            states = self._add(output, states)
        states = self._normalize(states, "final_norm")
        if not self._has_head:
            return states
        [pooled] = self._project(self._average_tokens(states) if pools_mean else states, "head.dense", exact=True)
        pooled = self._activate(pooled, _ACTIVATIONS[self._config["classifier_activation"]])
        return self._normalize(pooled, "head.norm")

    def _project_attention_inputs(self, states: Tensor, layer: str, first_only: bool) -> tuple[Tensor, Tensor, Tensor]:
        names = self._names
        # One token for each window is too few to calibrate int8 on, and too little work to matter, so it stays exact.
        if first_only:
            key, value = self._project(states, layer + names.key, layer + names.value)
            [query] = self._project(self._select_first_tokens(states), layer + names.query, exact=True)
        else:
            key, value, query = self._project(states, layer + names.key, layer + names.value, layer + names.query)
        return query, key, value

    def _add_attention_output(self, context: Tensor, residual: Tensor, layer: str, first_only: bool) -> Tensor:
        [output] = self._project(context, layer + self._names.attention_output, exact=first_only)
        return self._add(output, self._select_first_tokens(residual) if first_only else residual)

    def _read_dense_weights(self, name: str) -> tuple[Floats, Floats]:
        """Return a dense layer's weight and bias. The query's include the attention scale."""
        stored_name, _, fraction = name.partition("#")
        index, split_count = map(int, (fraction or "0/1").split("/"))
        weight, bias = (np.split(array, split_count)[index] for array in self.weights.read_layer(stored_name))
        if not name.endswith(self._names.query):
            return weight, bias
        return weight * self._head_size**-0.5, bias * self._head_size**-0.5

    def _read_table(self, name: str) -> Floats:
        """Return a stored table, or for `cos#BASE` and `sin#BASE` the rotary one, as [positions, head_size]."""
        function, _, base = name.partition("#")
        if not base:
            return self.weights[name]
        # In float32, as in transformers: the rounding of large angles is visible in the output.
        frequencies = 1 / np.float32(base) ** (np.arange(0, self._head_size, 2, dtype=np.float32) / self._head_size)
        angles = np.arange(self._config["max_position_embeddings"], dtype=np.float32)[:, None] * frequencies
        return np.tile(np.cos(angles) if function == "cos" else np.sin(angles), 2)

    def _build_position_bias(self, max_length: int) -> Floats | None:
        """Return MPNet's learned bias for the distance between two tokens, as [1, heads, tokens, tokens]."""
        if (name := "encoder.relative_attention_bias.weight") not in self.weights:
            return None
        # Each direction has 16 buckets: one for each distance below 8, then logarithmic ones up to 128.
        relative = np.arange(max_length) - np.arange(max_length)[:, None]
        distance = np.abs(relative)
        logarithmic = np.minimum(8 + (2 * np.log2(np.maximum(distance, 8) / 8)).astype(int), 15)
        buckets = np.where(distance < 8, distance, logarithmic) + 16 * (relative > 0)
        return self.weights[name][buckets].transpose(2, 0, 1)[None]

    @abstractmethod
    def _look_up(self, table: str, indices: Tensor) -> Tensor: ...

    @abstractmethod
    def _add(self, temporary: Tensor, other: Tensor) -> Tensor:
        """Return the sum, which may overwrite `temporary`."""

    @abstractmethod
    def _normalize(self, states: Tensor, name: str) -> Tensor: ...

    @abstractmethod
    def _project(self, states: Tensor, *names: str, exact: bool = False) -> Sequence[Tensor]:
        """Apply dense layers that share their input. `exact` rules out int8."""

    @abstractmethod
    def _activate(self, states: Tensor, activation: str) -> Tensor: ...

    @abstractmethod
    def _feed_forward(self, states: Tensor, layer: str, exact: bool) -> Tensor:
        """Apply the intermediate layer, the activation, any gate, and the output layer."""

    @abstractmethod
    def _rotate(self, states: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
        """Return `[a, b] * cosines + [-b, a] * sines` for the halves a and b of each attention head."""

    @abstractmethod
    def _attend(self, query: Tensor, key: Tensor, value: Tensor, first_only: bool, radius: int | None = None) -> Tensor:
        """Apply unscaled attention in each window, up to distance `radius`. `first_only`: one query for each window."""

    @abstractmethod
    def _select_first_tokens(self, states: Tensor) -> Tensor: ...

    @abstractmethod
    def _average_tokens(self, states: Tensor) -> Tensor: ...
