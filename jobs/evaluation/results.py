"""The rows of `evaluate -o`: the input's cells, each model's prediction, and how the predictions compare."""

from collections.abc import Sequence

import pyarrow as pa

from sentmill.jobs.evaluation.spec import EvaluationSpec
from sentmill.jobs.models.config import ModelConfig


def build_added_schema(spec: EvaluationSpec, model_configs: Sequence[ModelConfig], task: str) -> pa.Schema:
    """Return the columns that precede `truncated` and `error`. The --against model's config is the second."""
    fields = [
        field.with_name(prefix + field.name)
        for prefix, name, config in zip(("", "against_"), (spec.model, spec.against), model_configs, strict=False)
        for field in spec.build_scoring_spec(str(name), config, task).build_output_schema(config)
    ]
    if task != "relatedness":
        fields += [("correct", pa.bool_()), *([("change", pa.string())] if spec.against else [])]
    return pa.schema([*fields, ("overlap", pa.bool_())])
