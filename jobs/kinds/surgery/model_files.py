"""Read and write a model's files for surgery. Files without edits are copied unchanged."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save_file

from sentmill.jobs.inference.model_cache import ModelCache, load_tokenizer
from sentmill.jobs.inference.static_engine import load_token_vectors
from sentmill.jobs.inference.tokenization.lexicon import Lexicon, write_lexicon
from sentmill.jobs.inference.weights import Floats, Weights, open_tensor_file
from sentmill.jobs.kinds.surgery.token_vocabulary import TokenVocabulary
from sentmill.jobs.kinds.surgery.vocabulary import Vocabulary
from sentmill.jobs.kinds.surgery.word_vocabulary import WordVocabulary
from sentmill.jobs.models.config import ModelConfig
from sentmill.jobs.models.files import list_weight_files
from sentmill.storage.errors import InputError

_EMBEDDING_TENSOR = re.compile(
    r"(.*\.)?(word_embeddings?|wte|shared|embed_tokens|tok_embeddings|embedding)\.weight|embeddings"
)
# A language-model head, which has a row or a bias for each token.
_LM_HEAD_TENSOR = re.compile(r"(.*\.)?(\w*lm_head|predictions|vocab_projector)\.(decoder\.)?(weight|bias)")
_TOKENIZER_FILES = ("vocab.*", "merges.txt", "*.model", "added_tokens.json", "special_tokens_map.json", "tokenizer*")
_CLASS_SETTINGS = ("model_input_names", "padding_side", "truncation_side")
_WORD_BATCH_SIZE = 65_536


def load_vocabulary(model_config: ModelConfig, cache_directory: Path) -> Vocabulary:
    if model_config.is_skip_thought:
        return WordVocabulary.from_network(model_config.network)
    return TokenVocabulary(load_tokenizer(model_config, ModelCache(cache_directory)).backend)


def read_embedding_matrix(model_config: ModelConfig) -> Floats:
    """Return the token embedding matrix, with one row per token ID."""
    if model_config.is_static:
        return load_token_vectors(Weights(model_config.network.directory))
    if model_config.is_skip_thought:
        return Lexicon(model_config.network.directory).vectors
    for path in list_weight_files(model_config.network.directory):
        with open_tensor_file(path) as file:
            if name := next(filter(_EMBEDDING_TENSOR.fullmatch, file.keys()), None):
                return file.get_tensor(name).astype(np.float32, copy=False)
    raise InputError("Sentmill cannot find this architecture's token embedding matrix. Choose another model.")


def write_model(
    model_config: ModelConfig,
    output_directory: Path,
    source_matrix: Floats,
    matrix: Floats,
    vocabulary: Vocabulary,
    has_new_words: bool,
) -> None:
    weight_paths = (
        [*model_config.network.directory.glob("lexicon-*")]
        if model_config.is_skip_thought
        else list_weight_files(model_config.network.directory)
    )
    for path in model_config.list_files():
        destination = output_directory / path.relative_to(model_config.directory)
        destination.parent.mkdir(parents=True, exist_ok=True)
        if path not in weight_paths:
            shutil.copyfile(path, destination)
    network_directory = output_directory / model_config.network.directory.relative_to(model_config.directory)
    if isinstance(vocabulary, WordVocabulary):
        batches = (slice(start, start + _WORD_BATCH_SIZE) for start in range(0, len(matrix), _WORD_BATCH_SIZE))
        write_lexicon(network_directory, ((vocabulary.words[batch], matrix[batch]) for batch in batches))
        _update_json(network_directory / "config.json", {"terms": sorted(vocabulary.terms)})
        return
    for path in weight_paths:
        with open_tensor_file(path) as file:
            metadata = file.metadata()
        tensors = load_file(path)
        if model_config.is_static and tensors.keys() & {"mapping", "weights"}:
            tensors = {"embeddings": matrix}  # `read_embedding_matrix` has already applied both.
        else:
            tensors = {name: _edit_tensor(name, tensor, source_matrix, matrix) for name, tensor in tensors.items()}
        save_file(tensors, network_directory / path.name, metadata)
    if len(matrix) != len(source_matrix) and "vocab_size" in model_config.network.config:
        _update_json(network_directory / "config.json", {"vocab_size": len(matrix)})
    if has_new_words and isinstance(vocabulary, TokenVocabulary):
        _write_tokenizer(model_config, network_directory, json.loads(vocabulary.tokenizer.to_str()))


def _edit_tensor(name: str, tensor: Any, source_matrix: Floats, matrix: Floats) -> Any:
    if not (_EMBEDDING_TENSOR.fullmatch(name) or _LM_HEAD_TENSOR.fullmatch(name)) or len(tensor) != len(source_matrix):
        return tensor
    if np.array_equal(tensor, source_matrix):
        return matrix.astype(tensor.dtype)
    # The head was not trained on the new tokens, so give them a near-zero probability.
    fill_value = tensor.min() if tensor.ndim == 1 else tensor.astype(np.float32).mean(0)
    return np.concatenate(
        [tensor, np.full((len(matrix) - len(source_matrix), *tensor.shape[1:]), fill_value, tensor.dtype)]
    )


def _write_tokenizer(model_config: ModelConfig, directory: Path, tokenizer_json: dict[str, Any]) -> None:
    if model_config.is_transformer:
        from transformers import AutoTokenizer

        # Delete legacy tokenizer files, because some loaders prefer their vocabularies to tokenizer.json.
        for path in {path for pattern in _TOKENIZER_FILES for path in directory.glob(pattern)}:
            path.unlink()
        tokenizer = AutoTokenizer.from_pretrained(model_config.network.directory, trust_remote_code=False)
        tokenizer.save_pretrained(directory)
        original_json = json.loads(tokenizer.backend_tokenizer.to_str())
        if any(tokenizer_json[component] != original_json[component] for component in ("normalizer", "pre_tokenizer")):
            # A model-specific class rebuilds these components. The generic class loads tokenizer.json unchanged.
            settings = {name: getattr(tokenizer, name) for name in _CLASS_SETTINGS}
            _update_json(directory / "tokenizer_config.json", settings | {"tokenizer_class": "PreTrainedTokenizerFast"})
    # Preserve the saved truncation and padding settings, which `TokenVocabulary` disables.
    saved_json = json.loads((directory / "tokenizer.json").read_bytes())
    length_settings = {name: saved_json.get(name) for name in ("truncation", "padding")}
    _update_json(directory / "tokenizer.json", tokenizer_json | length_settings, indent=None)


def _update_json(path: Path, values: dict[str, Any], indent: int | None = 2) -> None:
    content = json.loads(path.read_bytes()) | values
    path.write_text(json.dumps(content, indent=indent, ensure_ascii=False), encoding="utf-8")
