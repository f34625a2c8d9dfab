"""Create, prune and save the transformers networks used in training."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from sentmill.jobs.data.examples import RELEVANT
from sentmill.jobs.inference.torch.engine import get_output_layer
from sentmill.jobs.inference.weights import Floats
from sentmill.jobs.models.architectures import get_architecture
from sentmill.jobs.models.config import ModelConfig
from sentmill.jobs.training.calibration import Calibration
from sentmill.storage.errors import InputError, summarize_error

_SAFE_FP32 = {"dtype": torch.float32, "use_safetensors": True, "trust_remote_code": False}


def create_encoder(model_config: ModelConfig, layers: int) -> Any:
    network = transformers.AutoModel.from_pretrained(
        model_config.network.directory, config=_load_config(model_config, layers), **_SAFE_FP32
    )
    for name, weight in network.named_parameters():
        weight.requires_grad = not name.startswith("pooler.")  # Mean pooling does not use this layer.
    return network


def create_classifier(
    model_config: ModelConfig,
    labels: list[str],
    multi_label: bool,
    head_dropout: float,
    layers: int | None = None,
    initial_bias: Floats | None = None,
) -> Any:
    """Create a classifier, reusing the base model's head if its labels are compatible.

    Otherwise the output layer is random, with `initial_bias` or zero.
    """
    config = _load_config(model_config, layers)
    config.id2label, config.label2id = dict(enumerate(labels)), {name: index for index, name in enumerate(labels)}
    config.problem_type = "multi_label_classification" if multi_label else "single_label_classification"
    if len(labels) == 1 and not multi_label:
        config.problem_type = "regression"
    for name in ("seq_classif_dropout", "classifier_dropout", "cls_dropout"):
        if hasattr(config, name):
            setattr(config, name, head_dropout)
    loader = transformers.AutoModelForSequenceClassification
    try:
        network = loader.from_pretrained(
            model_config.network.directory, config=config, ignore_mismatched_sizes=True, **_SAFE_FP32
        )
    except (ValueError, OSError) as error:
        raise InputError(
            f"transformers cannot make a classifier of it: {summarize_error(error)} Choose another."
        ) from error
    if network.config.pad_token_id is None:
        raise InputError("The base model has no padding token. Choose an encoder, such as DistilBERT or RoBERTa.")
    output_layer = get_output_layer(network)
    if output_layer.bias is None:
        raise InputError("The base model is a decoder. Choose an encoder, such as DistilBERT or RoBERTa.")
    with torch.no_grad():
        if not multi_label and (mapping := _map_base_logits(model_config, labels)) is not None:
            base_output_layer = get_output_layer(loader.from_pretrained(model_config.network.directory, **_SAFE_FP32))
            output_layer.weight.copy_(mapping @ base_output_layer.weight)
            output_layer.bias.copy_(mapping @ base_output_layer.bias)
        elif (
            not model_config.has_head or model_config.labels != labels or len(labels) == 1
        ):  # A regression head encodes its old rating scale.
            output_layer.weight.normal_(std=0.02)
            output_layer.bias.copy_(torch.as_tensor(0 if initial_bias is None else initial_bias))
    return network


def _map_base_logits(base: ModelConfig, labels: list[str]) -> torch.Tensor | None:
    """Return the matrix that turns the logits of a cross-encoder `base` into those of two `labels`, if there is one."""
    if not base.has_head or len(labels) != 2:
        return None
    if len(base.labels) == 1:
        return torch.tensor([[-0.5], [0.5]])
    is_entailment = torch.tensor([label.lower() == "entailment" for label in base.labels])
    if labels[1] != RELEVANT or not is_entailment.any():
        return None
    return torch.stack([~is_entailment / (~is_entailment).sum(), is_entailment.float()])


def save_classifier(
    network: Any, calibration: Calibration, base: ModelConfig, max_length: int, directory: Path
) -> None:
    output_layer = get_output_layer(network.cpu())
    weight, bias = calibration.fold_into(output_layer.weight.detach().numpy(), output_layer.bias.detach().numpy())
    output_layer.load_state_dict({"weight": torch.from_numpy(weight), "bias": torch.from_numpy(bias)})
    save_network(network, base, max_length, directory)


def save_network(network: Any, base: ModelConfig, max_length: int, directory: Path) -> None:
    network.save_pretrained(directory)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base.network.directory, trust_remote_code=False)
    tokenizer.model_max_length = max_length
    tokenizer.save_pretrained(directory)
    if base.settings.get("do_lower_case"):
        (directory / "sentence_bert_config.json").write_text('{"do_lower_case": true}')


def _load_config(model_config: ModelConfig, layers: int | None) -> Any:
    """Load the transformers config, limited to the first `layers` layers if given."""
    config = transformers.AutoConfig.from_pretrained(model_config.network.directory, trust_remote_code=False)
    if layers:
        config.num_hidden_layers = layers
    for name in ("sbert_ce_default_activation_function", "sentence_transformers"):
        vars(config).pop(name, None)
    return config


class _PrunedEmbedding(torch.nn.Module):
    def __init__(self, table: torch.Tensor, ids: torch.Tensor) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(table[ids].detach())
        # Not buffers, which DistributedDataParallel would broadcast in each step.
        self._table, self._ids = table.detach(), ids
        self.row_indices: torch.Tensor
        self.register_buffer("row_indices", torch.zeros(len(table), dtype=torch.long), persistent=False)
        self.row_indices[ids] = torch.arange(len(ids))

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        indices = self.row_indices[ids]
        vectors = torch.nn.functional.embedding(indices, self.weight)
        if self.training:
            return vectors
        # The later windows of a long validation text can have other tokens, whose embeddings are not trained.
        self._table, self._ids = self._table.to(ids.device), self._ids.to(ids.device)
        return torch.where((self._ids[indices] == ids)[..., None], vectors, self._table[ids])


@contextmanager
def prune_unused_embeddings(network: Any, model_config: ModelConfig, token_ids: Iterable[int]) -> Iterator[None]:
    """Train only the embeddings of `token_ids` inside the block, with identical gradients.

    The optimizer skips unused embeddings (a third of DistilBERT's parameters), and the last layer's attention
    output and feed-forward block run only on the first token, which is the head's input.
    """
    architecture = get_architecture(model_config)
    if architecture is None:
        yield
        return
    full_embedding = network.get_input_embeddings()
    ids = torch.tensor(sorted({*token_ids, network.config.pad_token_id}))
    pruned_embedding = _PrunedEmbedding(full_embedding.weight, ids)
    network.set_input_embeddings(pruned_embedding.train(network.training))
    last_layer = architecture.layer.format(network.config.num_hidden_layers - 1)
    # The residual addition between these two modules broadcasts the first token over all positions again.
    names = architecture.attention_output, architecture.attention_norm
    modules = [network.base_model.get_submodule(last_layer + name) for name in names]
    hooks = [module.register_forward_pre_hook(lambda _, inputs: (inputs[0][:, :1],)) for module in modules]
    yield
    for hook in hooks:
        hook.remove()
    with torch.no_grad():
        full_embedding.weight[ids] = pruned_embedding.weight.cpu()
    network.set_input_embeddings(full_embedding.to(pruned_embedding.weight.device))
