"""The allow-list of files that belong to a model. No other file in its directory is read, stored or exported."""

import json
import re
from collections.abc import Iterable
from pathlib import Path

from sentmill.storage.errors import InputError

METADATA_FILE, PROFILE_FILE = "sentmill.json", "validation.safetensors"
WEIGHTS_FILE, _WEIGHTS_INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
CHAT_TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json")
# sentence-transformers reads the first of these that is not empty.
TRANSFORMER_SETTINGS_FILES = tuple(
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)

_DOCUMENT_FILES = ("README.md", "LICENSE", "LICENSE.md", "LICENSE.txt", "NOTICE")
_ROOT_FILES = (
    *_DOCUMENT_FILES,
    *("modules.json", "config_sentence_transformers.json"),
    *(METADATA_FILE, PROFILE_FILE, "surgery.json", "relatedness.safetensors", "relevance.safetensors"),
)
# In addition to each module's config.json and weights.
_FILES_BY_MODULE_KIND = {
    "Transformer": (
        *TRANSFORMER_SETTINGS_FILES,
        *CHAT_TEMPLATE_FILES,
        *("adapter_config.json", "generation_config.json"),
        *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
        *("vocab.txt", "vocab.json", "merges.txt", "entity_vocab.json", "tekken.json"),
        *("tokenizer.model", "spiece.model", "spm.model", "sentencepiece.model", "sentencepiece.bpe.model"),
    ),
    "StaticEmbedding": ("tokenizer.json",),
    "SkipThought": ("lexicon-words.txt", "lexicon-vectors.npy", "lexicon-index.npy"),
}
_HUB_BLOB_NAME = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")


def list_download_patterns() -> list[str]:
    """Return glob patterns for the model's files in a Hub repository, whose module directories are not yet known."""
    module_files = ["config.json", WEIGHTS_FILE, _WEIGHTS_INDEX_FILE, "model*-of-*.safetensors"]
    module_files += [name for names in _FILES_BY_MODULE_KIND.values() for name in names]
    return [*_ROOT_FILES, *module_files, *(f"*/{name}" for name in module_files)]


def list_weight_files(directory: Path) -> list[Path]:
    """Return the files that transformers loads: `model.safetensors`, or else the shards in its index."""
    if (directory / WEIGHTS_FILE).is_file():
        return [directory / WEIGHTS_FILE]
    if not (directory / _WEIGHTS_INDEX_FILE).is_file():
        return []
    names = sorted({*json.loads((directory / _WEIGHTS_INDEX_FILE).read_bytes())["weight_map"].values()})
    for name in names:
        if Path(name).name != name or not name.endswith(".safetensors") or not (directory / name).is_file():
            raise ValueError(f"{_WEIGHTS_INDEX_FILE} lists {name!r}, which is not a safetensors file in its directory")
    return [directory / name for name in names]


def list_model_files(root: Path, modules: Iterable[tuple[str, Path]]) -> list[Path]:
    """Return the allow-listed files under `root`. `modules` holds each module's kind and directory."""
    paths = {root / name for name in _ROOT_FILES}
    weight_files = set()
    for kind, directory in modules:
        names = ["config.json", *_FILES_BY_MODULE_KIND.get(kind, ())]
        if not (directory / WEIGHTS_FILE).is_file():
            names.append(_WEIGHTS_INDEX_FILE)
        paths.update(directory / name for name in names)
        weight_files.update(list_weight_files(directory))
    return sorted(weight_files | {path for path in paths if path.is_file() and _check_link_target(path, root)})


def _check_link_target(path: Path, root: Path) -> bool:
    """Return whether to copy `path`. Raise `InputError` if a symbolic link disguises another file as the model's."""
    target = path.resolve()
    is_hub_blob = "blobs" in target.parts and _HUB_BLOB_NAME.fullmatch(target.name)
    if is_hub_blob or (target.name == path.name and target.is_relative_to(root.resolve())):
        return True
    if path.name in _DOCUMENT_FILES:
        return False
    if target.name == path.name:
        return True
    raise InputError(
        f"{path} is a symbolic link to {target}, which is not named as a model file. "
        "Remove the link, or replace it with a copy if the model needs it."
    )
