"""Allow-lists of the sentence-transformers and model2vec settings for which Sentmill gives those libraries' outputs."""

from collections.abc import Mapping
from typing import Any

from sentmill.storage.errors import InputError
from sentmill.storage.records import Json

# Maps each allowed key to a tuple of its allowed values, to the schema of a nested object, or to `_ANY`.
Schema = Mapping[str, Any]

# In the order that sentence-transformers concatenates them, by the flags of its older files.
POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
DENSE_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "Sigmoid", "SiLU", "GELU")

_ANY = object()


def _allow_any(*keys: str) -> Json:
    return dict.fromkeys(keys, _ANY)


def _list_torch_paths(*class_names: str) -> tuple[str, ...]:
    packages = ("torch.nn", "torch.nn.modules.activation", "torch.nn.modules.linear")
    return tuple(f"{package}.{class_name}" for package in packages for class_name in class_names)


_SCORE_ACTIVATIONS = _list_torch_paths("Identity", "Sigmoid")
_TOKENIZER_CALL = {"truncation": (True, "longest_first"), "add_special_tokens": (True,)} | _allow_any(
    "max_length", "padding", "pad_to_multiple_of"
)
_VECTOR_FEATURES = {"module_input_name": ("sentence_embedding",), "module_output_name": ("sentence_embedding",)}

# config_sentence_transformers.json
MODEL_SCHEMA: Schema = {
    "model_type": ("SentenceTransformer", "CrossEncoder"),
    "similarity_fn_name": ("cosine", "dot", "dot_product", "euclidean", "manhattan"),
    "activation_fn": _SCORE_ACTIVATIONS,
    **_allow_any("prompts", "default_prompt_name", "truncate_dim"),
    **_allow_any("__version__", "requirements", "keep_in_fp32_modules"),
}
# The keys that sentence-transformers adds to a cross-encoder's config.json.
CROSS_ENCODER_SCHEMA: Schema = {
    "sentence_transformers": {"activation_fn": _SCORE_ACTIVATIONS, "version": _ANY},
    "sbert_ce_default_activation_function": _SCORE_ACTIVATIONS,
}
MODULE_SCHEMAS: Mapping[str, Schema] = {
    "StaticEmbedding": _allow_any(
        *("normalize", "max_length", "model_type", "architectures", "tokenizer_name", "hidden_dim", "seq_length"),
        *("apply_pca", "apply_zipf", "sif_coefficient", "pooling", "embedding_dtype", "vocabulary_quantization"),
    ),
    "Pooling": _allow_any(
        "embedding_dimension", "word_embedding_dimension", "pooling_mode", "include_prompt", *POOLING_FLAGS
    ),
    "Dense": {
        **_VECTOR_FEATURES,
        "activation_function": _list_torch_paths(*DENSE_ACTIVATIONS),
        **_allow_any("in_features", "out_features", "bias", "use_residual"),
    },
    "Normalize": _VECTOR_FEATURES,
    "LayerNorm": _allow_any("dimension"),
    "Dropout": _allow_any("dropout"),
}
# The last module of a cross-encoder that pools its tokens.
SCORE_MODULE_SCHEMA: Schema = {**MODULE_SCHEMAS["Dense"], "module_output_name": ("scores",)}


class UnsupportedModelError(InputError):
    """The model's files are intact, but Sentmill would not give its reference library's outputs."""

    def __init__(self, model_name: str, setting: str) -> None:
        super().__init__(
            f"{model_name} has {setting}, which Sentmill does not implement, so its outputs would be wrong. "
            "Choose another model."
        )


def build_transformer_schema(has_head: bool) -> Schema:
    """Return the schema of sentence_bert_config.json."""
    task, method_output, module_output = (
        ("sequence-classification", "logits", "scores")
        if has_head
        else ("feature-extraction", "last_hidden_state", "token_embeddings")
    )
    model_options = _allow_any("trust_remote_code", "attn_implementation", "dtype", "torch_dtype")
    return {
        "transformer_task": (task,),
        "modality_config": {"text": {"method": ("forward",), "method_output_name": (method_output,)}},
        "module_output_name": (module_output,),
        "processing_kwargs": {"text": _TOKENIZER_CALL, "common": _TOKENIZER_CALL},
        **_allow_any("max_seq_length", "do_lower_case", "unpad_inputs", "backend"),
        **dict.fromkeys(("model_args", "model_kwargs"), model_options),
        **dict.fromkeys(("config_args", "config_kwargs"), _allow_any("trust_remote_code", "use_cache")),
        **dict.fromkeys(("tokenizer_args", "processor_kwargs"), _allow_any("trust_remote_code", "model_max_length")),
    }


def find_unsupported_setting(config: Json, schema: Schema, prefix: str = "") -> str | None:
    """Return the first setting in `config` that `schema` does not allow, as `key.key=value`. Null means unset."""
    for key, value in config.items():
        allowed = schema.get(key, ())
        if value is None or value == {} or allowed is _ANY:
            continue
        if isinstance(allowed, dict) and isinstance(value, dict):
            if setting := find_unsupported_setting(value, allowed, f"{prefix}{key}."):
                return setting
        elif not isinstance(allowed, tuple) or value not in allowed:
            return f"{prefix}{key}={value!r:.80}"
    return None


def get_max_length(settings: Json) -> int | None:
    """Return the token limit in sentence_bert_config.json, with the precedence that sentence-transformers uses."""
    processing = settings.get("processing_kwargs") or {}
    call_options = (processing.get("text") or {}) | (processing.get("common") or {})
    tokenizer_options = settings.get("tokenizer_args") or settings.get("processor_kwargs") or {}
    return call_options.get("max_length") or tokenizer_options.get("model_max_length") or settings.get("max_seq_length")
