"""Plain transformers on torch. It runs every architecture, on CPU or CUDA, and is the reference for other engines."""

from functools import partial
from typing import Any

import torch
import transformers

from sentmill.jobs.inference.device import Device, Precision
from sentmill.jobs.inference.pooling import pool_states
from sentmill.jobs.inference.tokenization.windows import Batch
from sentmill.jobs.inference.torch.runtime import TorchEngineBase
from sentmill.jobs.models.config import ModelConfig
from sentmill.storage.errors import InputError, summarize_error


def get_output_layer(network: torch.nn.Module) -> torch.nn.Linear:
    return [module for module in network.modules() if isinstance(module, torch.nn.Linear)][-1]


class TorchEngine(TorchEngineBase):
    def __init__(self, model_config: ModelConfig, device: Device, precision: Precision, uses_types: bool) -> None:
        super().__init__(device, precision)
        self.tokens_per_batch = 32768 if device.is_gpu else 1024 * device.threads
        self._network = load_network(model_config, self._dtype).to(self._device)
        self._pooling = model_config.pooling
        self._uses_types = uses_types

    def _forward(self, batches: list[Batch], prompt_length: int) -> torch.Tensor:
        [batch] = batches
        types = {"token_type_ids": self._copy_to_device(batch.types).long()} if self._uses_types else {}
        run_network = partial(self._network, input_ids=self._copy_to_device(batch.ids).long(), **types)
        if self._appends_features:
            features: list[torch.Tensor] = []
            output_layer = get_output_layer(self._network)
            with output_layer.register_forward_pre_hook(lambda _, inputs: features.append(inputs[0])):
                return torch.cat([run_network().logits, *features], 1).float()
        output = run_network()
        if not self._pooling:
            return output.logits.float()
        return pool_states(output.last_hidden_state.float(), self._pooling, prompt_length, torch)


def load_network(model_config: ModelConfig, dtype: torch.dtype) -> Any:
    if model_config.has_head:
        loader = transformers.AutoModelForSequenceClassification
    elif model_config.network.config.get("model_type") in ("t5", "mt5", "umt5"):
        loader = transformers.AutoModelForTextEncoding
    else:
        loader = transformers.AutoModel
    try:
        network, loading = loader.from_pretrained(
            model_config.network.directory,
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    except MemoryError:
        raise
    except Exception as error:  # transformers and safetensors raise many kinds.
        raise InputError(
            f"transformers cannot load the model: {summarize_error(error)} Choose another model."
        ) from error
    # transformers fills missing weights with random ones. An encoder's pooler is never used, so it may be missing.
    missing = sorted(key for key in loading["missing_keys"] if model_config.has_head or not key.startswith("pooler."))
    if missing:
        raise InputError(f"The model's files lack the weights {missing[0]}. Save or download it again.")
    if model_config.has_head and network.config.pad_token_id is None:
        network.config.pad_token_id = -1  # Decoders refuse batches without one, although nothing here is padded.
    return network.eval()
