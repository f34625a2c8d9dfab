"""A model directory's configuration, read from its JSON files alone so that submission is fast."""

import json
import os
import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from sentmill.jobs.models import supported_settings
from sentmill.jobs.models.files import (
    CHAT_TEMPLATE_FILES,
    TRANSFORMER_SETTINGS_FILES,
    list_model_files,
    list_weight_files,
)
from sentmill.jobs.models.files import METADATA_FILE as METADATA_FILE
from sentmill.jobs.models.supported_settings import UnsupportedModelError
from sentmill.storage.errors import InputError, summarize_error
from sentmill.storage.payloads import ModelSignature, NetworkSignature
from sentmill.storage.records import Json

Config = Json

SKIP_THOUGHT = "SkipThought"

_NETWORK_MODULES = {"Transformer", "StaticEmbedding", SKIP_THOUGHT}
_VECTOR_MODULES = {"Dense", "Normalize", "LayerNorm", "Dropout"}
_ADAPTER = "a PEFT adapter (adapter_config.json)"


@dataclass(frozen=True)
class ModuleConfig:
    """One module of a sentence-transformers pipeline."""

    kind: str
    directory: Path
    config: Config


@dataclass(frozen=True)
class ModelConfig:
    directory: Path
    # The transformer, a static table of token vectors, or a skip-thought encoder.
    network: ModuleConfig
    # `sentence_bert_config.json` and `config_sentence_transformers.json` together, with `max_seq_length` resolved.
    # `num_labels` and `unit_length` are derived from the last module, which a signature does not include.
    settings: Config
    # Empty if the transformer has a classification head.
    pooling: tuple[str, ...] = ()
    pools_prompt: bool = True
    # Pooling, and the modules after it.
    modules: tuple[ModuleConfig, ...] = ()
    # What Sentmill recorded if it trained the model: its task, labels and thresholds.
    metadata: Config = field(default_factory=dict)

    def build_signature(self) -> ModelSignature:
        """Return the fields that determine which jobs accept the model. An upstream job stores them in its plan."""
        network = NetworkSignature(self.network.kind, self.network.config)
        return ModelSignature(network, self.settings, self.pooling, self.metadata)

    @classmethod
    def from_signature(cls, signature: ModelSignature) -> Self:
        """Return the config of a model that has no files yet."""
        null_path = Path(os.devnull)
        network = ModuleConfig(signature.network.kind, null_path, signature.network.config)
        return cls(null_path, network, signature.settings, signature.pooling, metadata=signature.metadata)

    @property
    def task(self) -> str | None:
        return self.metadata.get("task")

    @property
    def compound_text_columns(self) -> list[str]:
        """The text columns of its training if one joins columns or is a nested field, and otherwise none."""
        columns: list[str] = self.metadata.get("text_columns", [])
        return columns if {"+", "."} & set("".join(columns)) else []

    @property
    def has_head(self) -> bool:
        """Whether the transformer itself gives logits, and so needs no pooling."""
        return not self.pooling

    @property
    def is_modular_cross_encoder(self) -> bool:
        """Whether the modules after pooling give a pair's logits."""
        return not self.has_head and not self.task and self.settings.get("model_type") == "CrossEncoder"

    @property
    def has_pair_head(self) -> bool:
        """Whether the model gives a vector for each text, and a separate head gives a pair's logits."""
        return self.task == "relevance" and not self.has_head

    @property
    def is_classifier(self) -> bool:
        return self.has_head or self.is_modular_cross_encoder or "labels" in self.metadata

    @property
    def activation(self) -> str | None:
        """The class name of the activation that a cross-encoder was saved with."""
        config = self.network.config
        path = (
            self.settings.get("activation_fn")
            or (config.get("sentence_transformers") or {}).get("activation_fn")
            or config.get("sbert_ce_default_activation_function")
        )
        return path and path.rpartition(".")[2]

    @property
    def is_regression(self) -> bool:
        """Whether the outputs are already on the scale that the model was trained on."""
        is_declared = self.has_head and self.network.config.get("problem_type") == "regression"
        return is_declared and self.activation != "Sigmoid"

    @property
    def similarity(self) -> str:
        """The declared similarity function. The dot product of unit vectors is their cosine."""
        name = (self.settings.get("similarity_fn_name") or "cosine").removesuffix("_product")
        return "cosine" if name == "dot" and self.settings.get("unit_length") else name

    @property
    def is_static(self) -> bool:
        return self.network.kind == "StaticEmbedding"

    @property
    def is_skip_thought(self) -> bool:
        return self.network.kind == SKIP_THOUGHT

    @property
    def is_transformer(self) -> bool:
        return self.network.kind == "Transformer"

    @property
    def is_encoder_decoder(self) -> bool:
        """Whether the transformer is an encoder-decoder, or the encoder of one, as those of T5 are."""
        return bool(self.network.config.get("is_encoder_decoder")) or "d_kv" in self.network.config

    @property
    def hidden_size(self) -> int:
        """The size of the transformer's hidden states, or 0 if unknown."""
        return self.network.config.get("hidden_size") or self.network.config.get("dim", 0)

    @property
    def layer_count(self) -> int:
        return self.network.config.get("num_hidden_layers") or self.network.config.get("n_layers", 0)

    @property
    def labels(self) -> list[str]:
        if not self.has_head and not self.is_modular_cross_encoder:
            return self.metadata.get("labels", [])
        config = self.network.config if self.has_head else {"num_labels": self.settings.get("num_labels", 1)}
        names = config.get("id2label") or {str(index): f"LABEL_{index}" for index in range(config.get("num_labels", 2))}
        return [str(names[index]) for index in sorted(names, key=int)]

    @property
    def is_multi_label(self) -> bool:
        is_declared = self.network.config.get("problem_type") == "multi_label_classification"
        has_sigmoids = self.activation == "Sigmoid" and len(self.labels) > 1
        return is_declared or has_sigmoids or self.metadata.get("scheme", {}).get("multi_label", False)

    @property
    def description(self) -> str:
        if self.task == "relatedness":
            return "a relatedness cross-encoder" if self.has_head else "an encoder with a relatedness head"
        if not self.is_classifier:
            return "a skip-thought encoder" if self.is_skip_thought else "a sentence encoder"
        if self.task:
            return "a relevance model" if self.task == "relevance" else f"a topic model with {len(self.labels)} labels"
        if self.is_regression and len(self.labels) > 1:
            return f"a regression model with {len(self.labels)} outputs (problem_type=regression)"
        return f"a classifier with {len(self.labels)} labels" if len(self.labels) > 1 else "a cross-encoder"

    def get_prompt(self, name: str | None) -> str:
        """Return the prefix for each input: the prompt `name`, or else the model's default."""
        prompts = self.settings.get("prompts") or {}
        if name and name not in prompts:
            hint = f"Its prompts are {', '.join(prompts)}." if prompts else "It defines none: leave --prompt out."
            raise InputError(f"The model has no prompt named {name!r}. {hint}")
        return prompts.get(name or self.settings.get("default_prompt_name")) or ""

    def list_files(self) -> list[Path]:
        """Return the model's files, excluding checkpoints, exports and data in its directory."""
        return list_model_files(
            self.directory, ((module.kind, module.directory) for module in (self.network, *self.modules))
        )

    def copy_to(self, directory: Path) -> None:
        for path in self.list_files():
            target = directory / path.relative_to(self.directory)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, target)


def build_transformer_signature(labels: list[str], metadata: Config, pooling: tuple[str, ...] = ()) -> ModelSignature:
    """Return the signature of a transformer that is yet to be trained."""
    return ModelSignature(NetworkSignature("Transformer", {"id2label": dict(enumerate(labels))}), {}, pooling, metadata)


def read_model_config(directory: Path, name: str, check_settings: bool = True) -> ModelConfig:
    """Raise `UnsupportedModelError` for a setting that Sentmill does not implement, unless `check_settings` is off."""
    try:
        model_config = replace(_read_model_config(directory, name), metadata=_read_json(directory / METADATA_FILE))
        # A head that Sentmill trained was fitted to Sentmill's own outputs, whatever its base declares.
        if check_settings and not model_config.task:
            _check_settings(model_config, name)
        return model_config
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"The files of {name} are damaged: {summarize_error(error)}. Save or download it again."
        ) from error


def _read_model_config(directory: Path, name: str) -> ModelConfig:
    entries = _read_json(directory / "modules.json") or _list_default_modules(_read_json(directory / "config.json"))
    network, *modules = (_read_module_config(directory, entry) for entry in entries)
    kinds = [module.kind for module in modules]
    if unknown := {network.kind} - _NETWORK_MODULES or {*kinds} - {"Pooling", *_VECTOR_MODULES}:
        raise UnsupportedModelError(name, f"a {min(unknown)} module")
    if (network.directory / "adapter_config.json").is_file() and not network.config:
        raise UnsupportedModelError(name, _ADAPTER)
    if network.kind == "Transformer" and not network.config:
        raise InputError(
            f"{name} is not a model: it has no config.json. Name the directory that the model was saved to."
        )
    for module in (network, *(module for module in modules if module.kind in ("Dense", "LayerNorm"))):
        if not list_weight_files(module.directory):
            raise InputError(
                f"{name} has no {(module.directory / 'model.safetensors').relative_to(directory)}, "
                f"and pickled weights are "
                "not loaded because they can run code. If you trust it, load it with its library and call "
                "save_pretrained() to convert it."
            )
    settings = _read_settings(directory, network, modules)
    if network.kind == "StaticEmbedding":
        return ModelConfig(directory, network, settings, ("mean",), modules=tuple(modules))
    if network.kind == SKIP_THOUGHT:
        return ModelConfig(directory, network, settings, tuple(network.config["pooling"]), modules=tuple(modules))
    if "vocab_size" not in network.config:
        raise InputError(f"{name} is not a text model. Choose a sentence encoder or a sequence classifier.")
    if "Pooling" in kinds:
        config = modules[kinds.index("Pooling")].config
        flagged_modes = [mode for flag, mode in supported_settings.POOLING_FLAGS.items() if config.get(flag)]
        modes = config.get("pooling_mode") or flagged_modes
        pooling = (modes,) if isinstance(modes, str) else tuple(modes) or ("mean",)
        return ModelConfig(directory, network, settings, pooling, config.get("include_prompt", True), tuple(modules))
    architecture = (network.config.get("architectures") or [""])[0]
    if architecture.endswith("ForSequenceClassification"):
        return ModelConfig(directory, network, settings)
    # A bare transformer is pooled as sentence-transformers would pool it.
    is_causal = architecture.endswith("ForCausalLM") and network.config.get("is_causal", True)
    return ModelConfig(directory, network, settings, ("lasttoken" if is_causal else "mean",), modules=tuple(modules))


def _list_default_modules(config: Config) -> list[Config]:
    """Return the entries that a missing modules.json would have."""
    if config.get("model_type") != "model2vec":
        return [{"type": "Transformer", "path": ""}]
    normalize = [{"type": "Normalize", "path": "1_Normalize"}] if config.get("normalize") else []
    return [{"type": "StaticEmbedding", "path": ""}, *normalize]


def _read_settings(directory: Path, network: ModuleConfig, modules: list[ModuleConfig]) -> Config:
    settings = _read_transformer_settings(network)[1] | _read_json(directory / "config_sentence_transformers.json")
    is_static = network.kind == "StaticEmbedding"
    if max_length := network.config.get("max_length") if is_static else supported_settings.get_max_length(settings):
        settings["max_seq_length"] = max_length
    if modules and modules[-1].kind == "Normalize" and not settings.get("truncate_dim"):
        settings["unit_length"] = True
    if modules and settings.get("model_type") == "CrossEncoder":
        settings["num_labels"] = modules[-1].config.get("out_features", 1)
    return settings


def _read_transformer_settings(network: ModuleConfig) -> tuple[str, Config]:
    """Return the name and the content of the file that sentence-transformers would read."""
    candidates = TRANSFORMER_SETTINGS_FILES if network.kind == "Transformer" else ()
    files = ((file_name, _read_json(network.directory / file_name)) for file_name in candidates)
    return next(((file_name, config) for file_name, config in files if config), ("", {}))


def _check_settings(model_config: ModelConfig, name: str) -> None:
    def check_config(file_name: str, config: Config, schema: supported_settings.Schema) -> None:
        if setting := supported_settings.find_unsupported_setting(config, schema):
            raise UnsupportedModelError(name, f"the setting {setting} in {file_name}")

    network, entries = model_config.network, _read_json(model_config.directory / "modules.json")
    for entry in entries:
        if not entry["type"].startswith(("sentence_transformers.", "sentmill.")):
            raise UnsupportedModelError(name, f"the custom module {entry['type']}")
    settings_file = "config_sentence_transformers.json"
    check_config(settings_file, _read_json(model_config.directory / settings_file), supported_settings.MODEL_SCHEMA)
    if model_config.is_transformer:
        if _uses_chat_template(model_config, has_modules_file=bool(entries)):
            raise UnsupportedModelError(name, "a chat template (chat_template, or `message` in modality_config)")
        check_config(
            *_read_transformer_settings(network), supported_settings.build_transformer_schema(model_config.has_head)
        )
        # transformers reads the other keys, and each engine is compared with transformers.
        checked_keys = {*supported_settings.CROSS_ENCODER_SCHEMA, "transformers_weights"} & {*network.config}
        checked_config = {key: network.config[key] for key in checked_keys}
        check_config("config.json", checked_config, supported_settings.CROSS_ENCODER_SCHEMA)
        if (network.directory / "adapter_config.json").is_file():
            raise UnsupportedModelError(name, _ADAPTER)
    modules = [_read_module_config(model_config.directory, entry) for entry in entries] or [network]
    for module in modules:
        gives_scores = model_config.is_modular_cross_encoder and module is modules[-1] and module.kind == "Dense"
        schema = (
            supported_settings.SCORE_MODULE_SCHEMA
            if gives_scores
            else supported_settings.MODULE_SCHEMAS.get(module.kind)
        )
        if schema:
            check_config(
                (module.directory / "config.json").relative_to(model_config.directory).as_posix(), module.config, schema
            )
    _check_module_order(model_config, [module.kind for module in modules[1:]], name)
    if model_config.is_transformer and (
        unknown := {*model_config.pooling} - {*supported_settings.POOLING_FLAGS.values()}
    ):
        raise UnsupportedModelError(name, f"the setting pooling_mode={min(unknown)!r}")


def _check_module_order(model_config: ModelConfig, kinds: list[str], name: str) -> None:
    """Raise `UnsupportedModelError` unless `kinds` is a transformer's Pooling followed by vector modules."""
    if model_config.is_transformer and kinds and kinds[0] != "Pooling":
        features = "scores" if model_config.has_head else "token_embeddings"
        raise UnsupportedModelError(name, f"a {kinds[0]} module on the transformer's {features}")
    if "Pooling" in kinds[model_config.is_transformer :]:
        raise UnsupportedModelError(name, "a Pooling module on vectors that are already pooled")
    last_config = model_config.modules[-1].config if model_config.modules else {}
    if model_config.is_modular_cross_encoder and last_config.get("module_output_name") != "scores":
        raise UnsupportedModelError(name, "model_type='CrossEncoder' without a last Dense module that outputs scores")


def _uses_chat_template(model_config: ModelConfig, has_modules_file: bool) -> bool:
    """Return whether sentence-transformers applies a chat template.

    It does if modality_config has `message`, or if a model without modules has a template.
    """
    if has_modules_file:
        return "message" in (model_config.settings.get("modality_config") or {})
    if len(model_config.labels) > 1:  # The reference is transformers' pipeline, which applies none.
        return False
    directory = model_config.network.directory
    has_file = any((directory / file_name).is_file() for file_name in CHAT_TEMPLATE_FILES)
    return has_file or bool(_read_json(directory / "tokenizer_config.json").get("chat_template"))


def _read_module_config(directory: Path, entry: Config) -> ModuleConfig:
    if Path(entry["path"]).is_absolute() or ".." in Path(entry["path"]).parts:
        raise ValueError("modules.json points outside the model's directory")
    path = directory / entry["path"]
    return ModuleConfig(entry["type"].rpartition(".")[2], path, _read_json(path / "config.json"))


def _read_json(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.is_file() else {}
