"""The model card that is stored, and exported, with a trained model."""

import json

from sentmill.jobs.models.config import ModelConfig
from sentmill.storage.records import Json

_WITH_TRANSFORMERS = """\
from transformers import AutoModelForSequenceClassification, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(directory)
model = AutoModelForSequenceClassification.from_pretrained(directory)
logits = model(**tokenizer({texts}, truncation=True, return_tensors="pt")).logits"""

_WITH_SENTENCE_TRANSFORMERS = """\
from sentence_transformers import SentenceTransformer

logits = SentenceTransformer(directory).encode(["a text"], convert_to_tensor=True)"""

# `models export` converts the stored model's two logits to one.
_WITH_CROSS_ENCODER = """\
```python
from sentence_transformers import CrossEncoder

model = CrossEncoder(directory)
relevance = model.predict([("a query", "a passage")])
ranking = model.rank("a query", ["a passage", "another passage"])
```

The model has one logit, whose sigmoid is the calibrated relevance. `sentmill.json` has the threshold."""

_WITH_SENTMILL = """\
```sh
sentmill {command} --model DIRECTORY -o out.{extension}
```"""


def render_model_card(name: str, model_config: ModelConfig, record: Json) -> str:
    metric_rows = [f"| {key} | {value:.4f} |" for key, value in record["metrics"].items() if isinstance(value, float)]
    metrics_section = (
        f"On {record['data'].get('valid_rows', 0):,} validation rows, which also chose the epoch or the penalty.\n\n"
        "| Metric | Value |\n| --- | ---: |\n" + "\n".join(metric_rows)
    )
    details = {key: record[key] for key in ("base", "parents", "data", "parameters")}
    library = (
        "transformers"
        if model_config.has_head
        else "sentmill"
        if model_config.is_skip_thought or model_config.has_pair_head
        else "sentence-transformers"
    )
    origin = f" from `{record['base']}`, whose license still applies" if record["base"] else ""
    return f"""\
---
library_name: {library}
pipeline_tag: {"text-classification" if model_config.is_classifier else "sentence-similarity"}
---

# {name}

{model_config.description.capitalize()}, made with Sentmill{origin}.

## Use

{_render_usage(model_config)}

## Quality

{metrics_section if metric_rows else "It was not measured on held-out rows."}

## Origin

```json
{json.dumps(details, indent=2, ensure_ascii=False)}
```
"""


def _render_usage(model_config: ModelConfig) -> str:
    if model_config.is_skip_thought or model_config.has_pair_head or not model_config.is_classifier:
        command = f"score {model_config.task} FILE" if model_config.task else "embed FILE"
        return _WITH_SENTMILL.format(command=command, extension="csv" if model_config.task else "parquet")
    if model_config.task == "relevance" and model_config.has_head:
        return _WITH_CROSS_ENCODER
    is_rated = "labels" not in model_config.metadata
    texts = '"a text", "another text"' if is_rated else '"a text"'
    loading_code = _WITH_TRANSFORMERS.format(texts=texts) if model_config.has_head else _WITH_SENTENCE_TRANSFORMERS
    if is_rated:
        clamp = f".clamp{tuple(model_config.metadata['scale'])}" if "scale" in model_config.metadata else ""
        return f"```python\n{loading_code}\nrelatedness = logits{clamp}\n```"
    activation = "sigmoid()" if model_config.is_multi_label else "softmax(-1)"
    return (
        f"```python\n{loading_code}\nprobabilities = logits.{activation}\n```\n\n"
        "Calibration is part of the weights. `sentmill.json` lists the labels in order, and any thresholds."
    )
