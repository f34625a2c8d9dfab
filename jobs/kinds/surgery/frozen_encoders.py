"""Each model type as a differentiable function from token embeddings to sentence vectors."""

from collections.abc import Callable

import numpy as np
import torch
from safetensors.torch import load_file

from sentmill.jobs.inference.torch.recurrent import Packing, ThoughtEncoder
from sentmill.jobs.inference.weights import Floats
from sentmill.jobs.kinds.surgery.token_vocabulary import TokenVocabulary
from sentmill.jobs.kinds.surgery.vocabulary import Vocabulary
from sentmill.jobs.models.config import ModelConfig

# Maps a [tokens, hidden_size] tensor per sentence to [sentences, pooled vectors, hidden_size].
Encoder = Callable[[list[torch.Tensor]], torch.Tensor]


def create_frozen_encoder(
    model_config: ModelConfig, vocabulary: Vocabulary, matrix: Floats, device: torch.device
) -> Encoder:
    if model_config.is_static:
        return lambda sentences: torch.stack([sentence.mean(0, keepdim=True) for sentence in sentences])
    if isinstance(vocabulary, TokenVocabulary):
        return _create_transformer_encoder(model_config, vocabulary, matrix, device)
    encoder = ThoughtEncoder(matrix.shape[1], model_config.network.config["readers"], model_config.pooling)
    encoder.load_state_dict(load_file(model_config.network.directory / "model.safetensors"))
    encoder.requires_grad_(False).to(device)

    def encode(sentences: list[torch.Tensor]) -> torch.Tensor:
        packing = Packing.from_lengths(np.array([len(sentence) for sentence in sentences]))
        return torch.cat(encoder(torch.cat(sentences), packing), 1)[:, None]

    return encode


def _create_transformer_encoder(
    model_config: ModelConfig, vocabulary: TokenVocabulary, matrix: Floats, device: torch.device
) -> Encoder:
    from sentmill.jobs.inference.torch.engine import load_network

    network = load_network(model_config, torch.float32).base_model.requires_grad_(False).to(device)
    network = network.get_encoder() if network.config.is_encoder_decoder else network
    scale = getattr(network.get_input_embeddings(), "embed_scale", 1)
    template = vocabulary.tokenizer.encode("a")
    text_indices = [index for index, sequence_id in enumerate(template.sequence_ids) if sequence_id == 0]
    template_vectors = torch.tensor(matrix[template.ids], device=device)
    prefix, suffix = template_vectors[: text_indices[0]], template_vectors[text_indices[-1] + 1 :]

    def encode(sentences: list[torch.Tensor]) -> torch.Tensor:
        """Return the first, mean and last hidden states, which are what poolers and heads use."""
        sequences = [torch.cat([prefix, sentence, suffix]) for sentence in sentences]
        inputs = torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True) * scale
        lengths = torch.tensor([len(sentence) for sentence in sequences], device=device)
        mask = torch.arange(inputs.shape[1], device=device) < lengths[:, None]
        states = network(inputs_embeds=inputs, attention_mask=mask.long()).last_hidden_state
        mean = (states * mask[..., None]).sum(1) / lengths[:, None]
        return torch.stack([states[:, 0], mean, states[torch.arange(len(states)), lengths - 1]], 1)

    return encode
