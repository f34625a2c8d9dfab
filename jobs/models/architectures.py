"""The architectures of the OpenVINO and packed engines: the BERT family, and ModernBERT."""

from dataclasses import dataclass, replace

from sentmill.jobs.models.config import ModelConfig


@dataclass(frozen=True)
class Architecture:
    """The weight names of each component in a checkpoint."""

    prefix: str = "bert."
    layer: str = "encoder.layer.{}."
    query: str = "attention.self.query"
    key: str = "attention.self.key"
    value: str = "attention.self.value"
    attention_output: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    intermediate: str = "intermediate.dense"
    # In a gated feed-forward block, the layer whose output multiplies the activation.
    gate: str | None = None
    feed_forward_output: str = "output.dense"
    output_norm: str = "output.LayerNorm"
    # A classifier's dense layers over the first token, each with its activation.
    head: tuple[tuple[str, str], ...] = (("pooler.dense", "Tanh"), ("classifier", "Identity"))
    # Whether positions are counted from after the padding token's id.
    offsets_positions: bool = False


_ROBERTA = Architecture(
    prefix="roberta.", head=(("classifier.dense", "Tanh"), ("classifier.out_proj", "Identity")), offsets_positions=True
)
ARCHITECTURES = {
    "bert": Architecture(),
    "electra": Architecture(
        prefix="electra.", head=(("classifier.dense", "GELU"), ("classifier.out_proj", "Identity"))
    ),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "camembert": _ROBERTA,
    "mpnet": replace(
        _ROBERTA,
        prefix="mpnet.",
        query="attention.attn.q",
        key="attention.attn.k",
        value="attention.attn.v",
        attention_output="attention.attn.o",
        attention_norm="attention.LayerNorm",
    ),
    "distilbert": Architecture(
        prefix="distilbert.",
        layer="transformer.layer.{}.",
        query="attention.q_lin",
        key="attention.k_lin",
        value="attention.v_lin",
        attention_output="attention.out_lin",
        attention_norm="sa_layer_norm",
        intermediate="ffn.lin1",
        feed_forward_output="ffn.lin2",
        output_norm="output_layer_norm",
        head=(("pre_classifier", "ReLU"), ("classifier", "Identity")),
    ),
}
# `name#1/3` is the second third of the outputs of layer `name`. The encoder computes the head up to its last layer.
MODERNBERT = Architecture(
    prefix="model.",
    layer="layers.{}.",
    query="attn.Wqkv#0/3",
    key="attn.Wqkv#1/3",
    value="attn.Wqkv#2/3",
    attention_output="attn.Wo",
    attention_norm="attn_norm",
    intermediate="mlp.Wi#0/2",
    gate="mlp.Wi#1/2",
    feed_forward_output="mlp.Wo",
    output_norm="mlp_norm",
    head=(("classifier", "Identity"),),
)


def get_engine_architecture(model_config: ModelConfig) -> Architecture | None:
    """Return the architecture of a model that the OpenVINO and packed engines can run."""
    is_modernbert = model_config.network.config.get("model_type") == "modernbert"
    return MODERNBERT if is_modernbert else get_architecture(model_config)


def get_architecture(model_config: ModelConfig) -> Architecture | None:
    """Return the architecture of a model of the BERT family."""
    return ARCHITECTURES.get(model_config.network.config.get("model_type", ""))


def get_position_offset(model_config: ModelConfig) -> int:
    """Return the index of the first token's row in the position embedding table."""
    architecture = get_architecture(model_config)
    return (
        model_config.network.config.get("pad_token_id", 1) + 1 if architecture and architecture.offsets_positions else 0
    )
