"""The baseline for a scoring job: CSV to Parquet with sentence-transformers or a transformers pipeline.

Prints its batch size, and the seconds from reading to writing, which exclude start-up.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import torch

INT8_FILE = "openvino/openvino_model_qint8_quantized.xml"
ENCODER_JOBS = ("embed", "relatedness")
# Maps the text columns and a batch size to the added columns.
Scorer = Callable[[list[list[str]], int | None], dict]


def load_scorer(job: str, model: str, backend: str) -> Scorer:
    if job == "topics":
        return _load_pipeline(model, backend)
    from sentence_transformers import CrossEncoder, SentenceTransformer

    options = {"backend": "openvino"} if backend.startswith("openvino") else {}
    if backend == "fp16":
        options = {"model_kwargs": {"dtype": torch.float16}}
    if job == "relevance":
        ranker = CrossEncoder(model, activation_fn=torch.nn.Sigmoid(), **options)
        return lambda texts, batch_size: {
            "relevance": ranker.predict([*zip(*texts, strict=True)], batch_size=batch_size or 32)
        }
    if backend == "openvino-int8":
        options["model_kwargs"] = {"file_name": INT8_FILE}
    encoder = SentenceTransformer(model, **options)

    def score(texts: list[list[str]], batch_size: int | None) -> dict:
        vectors = encoder.encode([text for column in texts for text in column], batch_size=batch_size or 32).astype(
            "f4"
        )
        if job == "embed":
            return {"embedding": pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])}
        return {"relatedness": 1 + 4 * encoder.similarity_pairwise(*np.split(vectors, 2)).numpy().clip(0, 1)}

    return score


def _load_pipeline(model: str, backend: str) -> Scorer:
    from transformers import AutoTokenizer, pipeline

    network = model
    if backend.startswith("openvino"):
        from optimum.intel import OVModelForSequenceClassification

        network = OVModelForSequenceClassification.from_pretrained(model)
    dtype_options = {"dtype": torch.float16} if backend == "fp16" else {}
    classify = pipeline("text-classification", network, tokenizer=AutoTokenizer.from_pretrained(model), **dtype_options)

    def score(texts: list[list[str]], batch_size: int | None) -> dict:
        # A pipeline does not sort by length, so the tuned variant does it here.
        order = np.argsort([len(text) for text in texts[0]]) if batch_size else np.arange(len(texts[0]))
        results = classify([texts[0][row] for row in order], batch_size=batch_size, truncation=True)
        rows = [results[index] for index in np.argsort(order)]
        return {"topic": [row["label"] for row in rows], "topic_score": [row["score"] for row in rows]}

    return score


def convert_model(job: str, model: str, backend: str, texts: list[list[str]], directory: Path) -> None:
    """Export `model` to OpenVINO in `directory`. int8 is calibrated on the first 300 rows."""
    from datasets import Dataset
    from optimum.intel import OVConfig, OVModelForSequenceClassification, OVQuantizationConfig, OVQuantizer
    from sentence_transformers import SentenceTransformer, export_static_quantized_openvino_model
    from transformers import AutoTokenizer

    sample = [column[:300] for column in texts]
    if job in ENCODER_JOBS:
        (directory / "calibration").mkdir(parents=True)
        pyarrow.csv.write_csv(pa.table({"text": sample[0]}), directory / "calibration" / "train.csv")
        exported = SentenceTransformer(model, backend="openvino")
        exported.save(str(directory))
        data = {"dataset_config_name": "default", "dataset_split": "train", "column_name": "text"}
        export_static_quantized_openvino_model(
            exported, OVQuantizationConfig(), str(directory), dataset_name=str(directory / "calibration"), **data
        )
        return
    tokenizer = AutoTokenizer.from_pretrained(model)
    network = OVModelForSequenceClassification.from_pretrained(model, export=True)
    if backend == "openvino-int8":
        rows = Dataset.from_dict({name: ids for name, ids in tokenizer(*sample).items() if name in network.input_names})
        settings = OVConfig(quantization_config=OVQuantizationConfig())
        OVQuantizer.from_pretrained(network).quantize(calibration_dataset=rows, ov_config=settings)
    network.save_pretrained(directory)
    tokenizer.save_pretrained(directory)


def find_best_batch_size(score: Scorer, texts: list[list[str]]) -> int:
    """Return the fastest batch size, timed on enough rows for a few of the largest batches."""
    character_count = 2_000_000 if torch.cuda.is_available() else 50_000
    row_count = character_count * len(texts[0]) // sum(len(text) for column in texts for text in column)
    sizes = [2**power for power in range(row_count.bit_length() - 2)][-4:]

    def time_scoring(batch_size: int) -> float:
        started = time.perf_counter()
        score([column[:row_count] for column in texts], batch_size)
        return time.perf_counter() - started

    time_scoring(sizes[-1])
    return min(sizes, key=time_scoring)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=[*ENCODER_JOBS, "relevance", "topics"])
    parser.add_argument("backend", choices=["default", "fp16", "openvino-bf16", "openvino-int8"])
    for name in ("model", "input", "output"):
        parser.add_argument(name)
    parser.add_argument("--tune", action="store_true", help="convert into OUTPUT if missing; print the best batch size")
    parser.add_argument("--batch-size", help="a number, or auto to tune it first")
    options = parser.parse_args()
    if options.tune:
        texts, model = [*pyarrow.csv.read_csv(options.input).to_pydict().values()], options.model
        if options.backend.startswith("openvino") and not Path(model := options.output).exists():
            convert_model(options.job, options.model, options.backend, texts, Path(model))
        print(find_best_batch_size(load_scorer(options.job, model, options.backend), texts))
        return
    score = load_scorer(options.job, options.model, options.backend)
    if options.batch_size == "auto":
        options.batch_size = find_best_batch_size(score, [*pyarrow.csv.read_csv(options.input).to_pydict().values()])
    started = time.perf_counter()
    table = pyarrow.csv.read_csv(options.input)
    added = score([*table.to_pydict().values()], options.batch_size and int(options.batch_size))
    columns = dict(zip(table.column_names, table.columns, strict=True))
    pyarrow.parquet.write_table(pa.table(columns | added), options.output, use_dictionary=False)
    print(options.batch_size, time.perf_counter() - started)


if __name__ == "__main__":
    main()
