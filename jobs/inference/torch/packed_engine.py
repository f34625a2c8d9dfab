"""The GPU engine for the BERT family: windows of any lengths packed without padding, and no import of transformers."""

import numpy as np
import torch
from torch.nn import functional

from sentmill.jobs.inference.device import Device, Precision
from sentmill.jobs.inference.encoder import build_inputs
from sentmill.jobs.inference.pooling import pool_states
from sentmill.jobs.inference.tokenization.windows import Batch
from sentmill.jobs.inference.torch.packed_encoder import ACTIVATIONS, PackedEncoder
from sentmill.jobs.inference.torch.runtime import TorchEngineBase
from sentmill.jobs.models.architectures import Architecture
from sentmill.jobs.models.config import ModelConfig


class PackedEngine(TorchEngineBase):
    _packs_batches = True

    def __init__(
        self, model_config: ModelConfig, architecture: Architecture, device: Device, precision: Precision
    ) -> None:
        super().__init__(device, precision)
        self.tokens_per_batch = 131_072 if device.is_gpu else 1024 * device.threads
        self._model_config = model_config
        self._encoder = PackedEncoder(model_config, architecture, self._device, self._dtype)
        self._head = [
            ([torch.from_numpy(array).to(self._device) for array in self._encoder.weights.read_layer(name)], activation)
            for name, activation in (architecture.head if model_config.has_head else ())
        ]

    def _forward(self, batches: list[Batch], prompt_length: int) -> torch.Tensor:
        encoder = self._encoder
        inputs = np.concatenate([np.reshape(build_inputs(self._model_config, batch), (3, -1)) for batch in batches], 1)
        encoder.shapes = [batch.ids.shape for batch in batches]
        states = encoder.encode(self._copy_to_device(inputs).unbind()).float()
        if not encoder.first_token_only:
            runs = encoder.split_runs(states)
            return torch.cat([pool_states(run, self._model_config.pooling, prompt_length, torch) for run in runs])
        for parameters, activation in self._head:
            features, states = states, ACTIVATIONS[activation](functional.linear(states, *parameters))
        return torch.cat([states, features], 1) if self._appends_features else states
