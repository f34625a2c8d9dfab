"""Convert an exported relevance model to the one logit that sentence-transformers' `CrossEncoder` expects."""

import json
from pathlib import Path

from safetensors.numpy import load_file, save_file

from sentmill.jobs.models.config import ModelConfig
from sentmill.jobs.models.files import WEIGHTS_FILE


def convert_to_single_logit(model_config: ModelConfig, directory: Path) -> bool:
    """Rewrite `directory`, a copy of the model, if that is a relevance model with two logits. Return whether it is.

    The new logit is their difference, so its sigmoid equals the softmax probability of the relevant label.
    """
    if model_config.task != "relevance" or not model_config.has_head or len(model_config.labels) != 2:
        return False
    tensors = load_file(directory / WEIGHTS_FILE)
    [bias_name] = (name for name, tensor in tensors.items() if name.endswith(".bias") and tensor.shape == (2,))
    for name in (bias_name, f"{bias_name.removesuffix('bias')}weight"):
        tensors[name] = tensors[name][1:] - tensors[name][:1]
    save_file(tensors, directory / WEIGHTS_FILE, {"format": "pt"})
    config = {key: value for key, value in model_config.network.config.items() if key != "problem_type"} | {
        "id2label": {"0": model_config.labels[1]},
        "label2id": {model_config.labels[1]: 0},
        "sentence_transformers": {"activation_fn": "torch.nn.modules.activation.Sigmoid"},
    }
    (directory / "config.json").write_text(json.dumps(config, indent=2))
    if (card := directory / "README.md").is_file():  # The cards of earlier releases describe the two logits.
        card.write_bytes(card.read_bytes().replace(b"logits.softmax(-1)", b"logits.sigmoid()"))
    return True
