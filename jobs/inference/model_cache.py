"""Files that are computed once for each model and host, so that later jobs start without importing torch."""

import hashlib
import json
import random
from collections.abc import Callable
from contextlib import suppress
from importlib import metadata, resources
from pathlib import Path
from typing import Any

import tokenizers
from filelock import FileLock
from tokenizers import normalizers

from sentmill.jobs.inference.tokenization.texts import Input
from sentmill.jobs.inference.tokenization.tokenizer import NO_LIMIT, Tokenizer
from sentmill.jobs.inference.tokenization.windows import Windows
from sentmill.jobs.inference.tokenization.word_tokenizer import WordTokenizer
from sentmill.jobs.inference.weights import Weights
from sentmill.jobs.models.architectures import get_position_offset
from sentmill.jobs.models.config import ModelConfig
from sentmill.jobs.models.files import METADATA_FILE
from sentmill.storage.errors import InputError, summarize_error
from sentmill.storage.files import write_atomically

# Increment when the graph, the calibration texts, the relatedness calibration or any cached file's meaning changes.
_CACHE_VERSION = 5
# Of the config and tokenizer files.
_STRUCTURE_SUFFIXES = (".json", ".txt", ".model")
# A head over a frozen encoder changes only these.
_HEAD_FILES = (METADATA_FILE, "modules.json", "config_sentence_transformers.json")


class ModelCache:
    def __init__(self, directory: Path) -> None:
        versions = (metadata.version(library) for library in ("transformers", "openvino"))
        self._directory = directory / "-".join([f"recipe{_CACHE_VERSION}", *versions])

    def get_or_create_file(self, name: str, write: Callable[[Path], object]) -> Path:
        """Return the path of the cached file `name`. If it is missing, `write` creates it under a file lock."""
        path = self._directory / name
        if not path.exists():
            self._directory.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{path}.lock"):
                if not path.exists():
                    with write_atomically(path) as temporary_path:
                        write(temporary_path)
        return path

    def get_or_compute(self, name: str, compute: Callable[[], Any]) -> Any:
        return json.loads(
            self.get_or_create_file(f"{name}.json", lambda path: path.write_text(json.dumps(compute()))).read_bytes()
        )

    def get_or_compute_by_structure(self, name: str, model_config: ModelConfig, compute: Callable[[], Any]) -> Any:
        """Cache a value that does not depend on the weights' values, such as the tokenizer.

        It is copied from the cache of any model with the same structure, such as the version before a retraining.
        """

        def copy_or_compute() -> Any:
            structure_name = f"{name}-{_hash_structure(model_config)}"
            for path in self._directory.parents[1].glob(f"*/{self._directory.name}/{structure_name}.marker"):
                with suppress(OSError):  # That model was removed.
                    if value := json.loads(path.with_name(f"{name}.json").read_bytes()):
                        break
            else:
                value = compute()
            (self._directory / f"{structure_name}.marker").touch()
            return value

        return self.get_or_compute(name, copy_or_compute)


def _hash_structure(model_config: ModelConfig) -> str:
    """Hash the network's config, its tokenizer files, its settings, and its tensors' names and shapes."""
    directory = model_config.network.directory
    paths = sorted(
        path for path in directory.iterdir() if path.suffix in _STRUCTURE_SUFFIXES and path.name not in _HEAD_FILES
    )
    files = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in paths}
    settings = [model_config.settings.get(name) for name in ("max_seq_length", "do_lower_case")]
    settings += [model_config.pooling, model_config.has_head, model_config.is_modular_cross_encoder]
    return hashlib.sha256(repr((files, settings, Weights(directory).list_shapes())).encode()).hexdigest()


def load_tokenizer(model_config: ModelConfig, cache: ModelCache) -> Tokenizer:
    if model_config.is_skip_thought:
        return WordTokenizer(model_config.network)
    if model_config.is_static:
        backend = tokenizers.Tokenizer.from_file(str(model_config.network.directory / "tokenizer.json"))
        if max_length := model_config.settings.get("max_seq_length"):
            backend.enable_truncation(max_length)
        weights = Weights(model_config.network.directory)
        table_name = next(name for name in ("embedding.weight", "mapping", "embeddings") if name in weights)
        return Tokenizer.from_static(backend, weights.get_row_count(table_name))
    description = cache.get_or_compute_by_structure(
        "tokenizer", model_config, lambda: _describe_tokenizer(model_config)
    )
    backend = tokenizers.Tokenizer.from_str(description.pop("backend"))
    backend.encode_special_tokens = description.pop("split_special_tokens")
    embedding_count = model_config.network.config.get("vocab_size")
    return Tokenizer(backend, **description, adds_special_tokens=True, embedding_count=embedding_count)


def load_sample_pairs() -> list[Input]:
    """Return the packaged (query, passage) pairs, which cover general topics."""
    lines = resources.files(__package__).joinpath("calibration.tsv").read_text(encoding="utf-8").splitlines()
    return [tuple(line.split("\t")) for line in lines]


def build_calibration_windows(model_config: ModelConfig, tokenizer: Tokenizer, stride: int = 1) -> list[Windows]:
    """Return windows of every `stride`-th calibration text, and for a classifier also related and unrelated pairs."""
    pairs = _load_readable_pairs(tokenizer)
    passages = [passage for _, passage in pairs]
    long_texts = [" ".join(passages[start : start + count]) for start, count in ((0, 30), (30, 9), (40, 5), (50, 4))]
    singles: list[Input] = [(text,) for text in (*long_texts, *(text for pair in pairs for text in pair))]
    if not model_config.has_head and not model_config.is_modular_cross_encoder:
        return [tokenizer.build_windows(singles[::stride], "cut", model_config.get_prompt(None))]
    unrelated = [(query, passages[index - 7]) for index, (query, _) in enumerate(pairs[::3])]
    all_pairs = [(pairs[3][0], long_texts[0]), *pairs, *unrelated]
    return [tokenizer.build_windows(inputs[::stride], "cut") for inputs in (singles, all_pairs)]


def _load_readable_pairs(tokenizer: Tokenizer) -> list[Input]:
    """Return the sample pairs, or texts of random tokens if the model's vocabulary does not cover most of them."""
    pairs = load_sample_pairs()
    if 2 * len(tokenizer.build_windows(pairs, "cut")) > len(pairs):
        return pairs
    rng, token_ids = random.Random(0), range(tokenizer.backend.get_vocab_size())
    return [
        tuple(tokenizer.backend.decode(rng.choices(token_ids, k=len(text.split()))) for text in pair) for pair in pairs
    ]


def _describe_tokenizer(model_config: ModelConfig) -> dict[str, Any]:
    """Return the tokenizer and its settings as transformers loads them, which can differ from tokenizer.json."""
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(model_config.network.directory, trust_remote_code=False)
        backend = tokenizer.backend_tokenizer
    except Exception as error:  # transformers and tokenizers raise many exception types.
        raise InputError(
            f"Cannot load the model's tokenizer: "
            f"{summarize_error(error)} Save a tokenizer.json into the model's directory."
        ) from error
    # Without tokenizer files, transformers creates one that maps every word to the unknown token.
    if backend.get_vocab_size() <= len(tokenizer.all_special_ids):
        raise InputError("The model's directory contains no tokenizer. Save it there with tokenizer.save_pretrained().")
    if model_config.settings.get("do_lower_case"):
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [backend.normalizer])])
    config = model_config.network.config
    position_count = config.get("max_position_embeddings") or config.get("n_positions") or -1
    max_length = min(
        model_config.settings.get("max_seq_length") or tokenizer.model_max_length,
        position_count - get_position_offset(model_config) if position_count > 0 else NO_LIMIT,
    )
    return {
        "backend": backend.to_str(),
        "split_special_tokens": bool(tokenizer.split_special_tokens),
        "max_length": int(max_length) if max_length < NO_LIMIT else 512,
        "uses_types": "token_type_ids" in tokenizer.model_input_names,
        "cuts_left": tokenizer.truncation_side == "left",
    }
