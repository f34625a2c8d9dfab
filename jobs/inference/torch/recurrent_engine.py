"""A skip-thought encoder on torch, which uses cuDNN's fused GRU on a GPU."""

import numpy as np
import torch
from safetensors.torch import load_file

from sentmill.jobs.inference.device import Device, Precision
from sentmill.jobs.inference.tokenization.lexicon import Lexicon
from sentmill.jobs.inference.tokenization.windows import Batch
from sentmill.jobs.inference.torch.recurrent import Packing, ThoughtEncoder
from sentmill.jobs.inference.torch.runtime import TorchEngineBase
from sentmill.jobs.models.config import ModelConfig


class TorchThoughtEngine(TorchEngineBase):
    tokens_per_batch = 32768

    def __init__(self, model_config: ModelConfig, device: Device, precision: Precision) -> None:
        super().__init__(device, precision)
        # The table stays on disk: it may hold millions of words.
        self._table = Lexicon(model_config.network.directory).vectors
        self._encoder = ThoughtEncoder(
            self._table.shape[1], model_config.network.config["readers"], model_config.pooling
        )
        self._encoder.load_state_dict(load_file(model_config.network.directory / "model.safetensors"))
        self._encoder.to(self._device, self._dtype).eval()

    def _forward(self, batches: list[Batch], prompt_length: int) -> torch.Tensor:
        [batch] = batches
        distinct, inverse = np.unique(batch.ids.ravel(), return_inverse=True)
        words = self._copy_to_device(self._table[distinct]).to(self._dtype)[self._copy_to_device(inverse)]
        return torch.cat(self._encoder(words, Packing.from_lengths(np.full(*batch.ids.shape))), 1)
