"""The model card that is stored, and exported, with an edited model."""

from sentmill.jobs.models.config import ModelConfig
from sentmill.storage.records import Json


def render_model_card(name: str, model_config: ModelConfig, record: Json) -> str:
    counts = record["surgery"]
    return f"""\
# {name}

This is {model_config.description}, edited with Sentmill from `{record["base"]}`, whose license still applies.
It loads in the same way as that model.

Words added: {counts["added"]:,}. Words with new vectors: {counts["replaced"]:,}. No other weight has changed.
`surgery.json` lists each edit, with the word's neighbors before and after.
"""
