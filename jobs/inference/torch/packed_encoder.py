"""The encoder's operations on torch, over windows of any lengths packed without padding."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch.nn import functional

from sentmill.jobs.inference.encoder import Encoder
from sentmill.jobs.inference.weights import Floats
from sentmill.jobs.models.architectures import Architecture
from sentmill.jobs.models.config import ModelConfig

ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "gelu_erf": functional.gelu,
    "gelu_tanh": lambda states: functional.gelu(states, approximate="tanh"),
    "relu": functional.relu,
    "silu": functional.silu,
    "Identity": lambda states: states,
    "Tanh": torch.tanh,
    "ReLU": functional.relu,
    "GELU": functional.gelu,
}


class PackedEncoder(Encoder[torch.Tensor]):
    """Copies each weight to the device on first use."""

    def __init__(
        self, model_config: ModelConfig, architecture: Architecture, device: torch.device, dtype: torch.dtype
    ) -> None:
        super().__init__(model_config, architecture)
        self._device, self._dtype = device, dtype
        self._tensors: dict[tuple[str, ...], list[torch.Tensor]] = {}
        self._attention_bias = None if self._position_bias is None else self._upload(self._position_bias)
        # The (window count, length) of each run of equally long windows in the current pass.
        self.shapes: list[tuple[int, int]] = []

    def split_runs(self, states: torch.Tensor, first_only: bool = False) -> list[torch.Tensor]:
        """Return a [windows, tokens, hidden_size] view of each run."""
        shapes = [(count, 1 if first_only else length) for count, length in self.shapes]
        runs = states.split([count * length for count, length in shapes])
        return [run.unflatten(0, shape) for run, shape in zip(runs, shapes, strict=True)]

    def _look_up(self, table: str, indices: torch.Tensor) -> torch.Tensor:
        [weight] = self._get_tensors((table,), lambda: [self._read_table(table)])
        return functional.embedding(indices, weight)

    def _add(self, temporary: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
        return temporary.add_(other)

    def _normalize(self, states: torch.Tensor, name: str) -> torch.Tensor:
        scale, shift = self._get_tensors((name,), lambda: self.weights.read_layer(name))
        return functional.layer_norm(states, scale.shape, scale, shift, self._epsilon)

    def _project(self, states: torch.Tensor, *names: str, exact: bool = False) -> Sequence[torch.Tensor]:
        return functional.linear(states, *self._get_dense_tensors(*names)).chunk(len(names), 1)

    def _activate(self, states: torch.Tensor, activation: str) -> torch.Tensor:
        return ACTIVATIONS[activation](states)

    def _feed_forward(self, states: torch.Tensor, layer: str, exact: bool) -> torch.Tensor:
        intermediate = layer + self._names.intermediate
        if self._names.gate:
            expanded, gate = self._project(states, intermediate, layer + self._names.gate)
            activated = self._activate(expanded, self._activation).mul_(gate)
        elif self._dtype == torch.float16 and self._activation != "silu":
            # cuBLAS applies the activation in the product's epilogue. Its GELU is the tanh form, within 5e-4 of erf.
            weight, bias = self._get_dense_tensors(intermediate)
            activated = torch._addmm_activation(bias, states, weight.T, use_gelu=self._activation != "relu")
        else:
            activated = self._activate(self._project(states, intermediate)[0], self._activation)
        return self._project(activated, layer + self._names.feed_forward_output)[0]

    def _rotate(self, states: torch.Tensor, cosines: torch.Tensor, sines: torch.Tensor) -> torch.Tensor:
        heads = states.unflatten(1, (self._head_count, -1))
        first, second = heads.chunk(2, 2)
        return torch.cat([-second, first], 2).mul_(sines[:, None]).addcmul_(heads, cosines[:, None]).flatten(1)

    def _attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, first_only: bool, radius: int | None = None
    ) -> torch.Tensor:
        contexts = []
        for run in zip(self.split_runs(query, first_only), self.split_runs(key), self.split_runs(value), strict=True):
            queries, keys, values = (states.unflatten(2, (self._head_count, -1)).transpose(1, 2) for states in run)
            query_count, key_count, mask = queries.shape[2], keys.shape[2], None
            if self._attention_bias is not None:
                mask = self._attention_bias[:, :, :query_count, :key_count].contiguous()
            elif radius is not None and key_count > radius + 1:
                mask = keys.new_ones((query_count, key_count), dtype=torch.bool).triu_(-radius).tril_(radius)
            context = functional.scaled_dot_product_attention(queries, keys, values, mask, scale=1)
            contexts.append(context.transpose(1, 2).reshape(-1, self._hidden_size))
        return torch.cat(contexts) if len(contexts) > 1 else contexts[0]

    def _average_tokens(self, states: torch.Tensor) -> torch.Tensor:
        return torch.cat([run.mean(1) for run in self.split_runs(states)])

    def _select_first_tokens(self, states: torch.Tensor) -> torch.Tensor:
        return torch.cat([run[:, 0] for run in self.split_runs(states)])

    def _get_dense_tensors(self, *names: str) -> list[torch.Tensor]:
        """Return the weight and the bias of one layer that computes all of `names`."""
        layers = map(self._read_dense_weights, names)
        return self._get_tensors(names, lambda: [np.concatenate(arrays) for arrays in zip(*layers, strict=True)])

    def _get_tensors(self, key: tuple[str, ...], read_arrays: Callable[[], Sequence[Floats]]) -> list[torch.Tensor]:
        if key not in self._tensors:
            self._tensors[key] = [self._upload(array) for array in read_arrays()]
        return self._tensors[key]

    def _upload(self, array: Floats) -> torch.Tensor:
        return torch.from_numpy(array).to(self._device).to(self._dtype)
