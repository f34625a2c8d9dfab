from pydantic import Field

from sentmill.jobs.corpus.spec import VectorSpec
from sentmill.jobs.models.config import ModelConfig
from sentmill.storage.tables.formats import Format


class EmbeddingSpec(VectorSpec):
    """Turn each text into a vector."""

    scorer = "sentmill.jobs.corpus.scorer:EmbeddingScorer"
    formats = (Format.PARQUET, Format.JSON_LINES, Format.JSON, Format.NUMPY)

    prompt: str | None = Field(None, description="One of the model's named prompts. Default: the model's own.")

    def check_model(self, model_config: ModelConfig) -> None:
        super().check_model(model_config)
        model_config.get_prompt(self.prompt)
