import pyarrow as pa

from sentmill.jobs.data.ratings import Scale
from sentmill.jobs.models.config import ModelConfig
from sentmill.jobs.scoring.spec import ReportColumns, ScoringSpec


class RelatednessSpec(ScoringSpec):
    """Score how related the two texts of each row are, from 1 to 5 or on the model's own scale."""

    text_count = 2
    scorer = "sentmill.jobs.kinds.relatedness.scorer:RelatednessScorer"
    report_columns = ReportColumns({"relatedness": "relatedness"})

    def check_model(self, model_config: ModelConfig) -> None:
        self.check_single_regression_output(model_config)
        if model_config.is_classifier and (len(model_config.labels) > 1 or model_config.task == "relevance"):
            raise self.create_wrong_model_error(
                model_config,
                f"Use it with `score {model_config.task or 'topics'}`, or choose a sentence encoder with --model.",
            )
        if model_config.is_classifier and model_config.activation == "Identity" and not model_config.is_regression:
            raise self.create_wrong_model_error(
                model_config, "It ranks passages and has no scale: use it with `score relevance`."
            )
        if compares_embeddings(model_config) and model_config.similarity == "dot":
            raise self.create_wrong_model_error(
                model_config,
                "It declares similarity_fn_name='dot' for vectors that are not normalized, so its similarity has no "
                "upper bound to map to 5. Use it with `embed` or `train relatedness`, or choose another --model.",
            )

    def build_output_schema(self, model_config: ModelConfig) -> pa.Schema:
        return pa.schema({"relatedness": pa.float64()})


def compares_embeddings(model_config: ModelConfig) -> bool:
    """Return whether relatedness is the calibrated similarity of two embeddings, not a head's output."""
    return not model_config.is_classifier and model_config.task != "relatedness"


def get_model_scale(model_config: ModelConfig) -> Scale | None:
    """Return the minimum and maximum score, or None for a third-party regression model."""
    if "scale" in model_config.metadata:
        low, high = model_config.metadata["scale"]
        return low, high
    return None if model_config.is_regression else (1, 5)
