"""Compare whole output files with sentence-transformers and transformers, for real models of each family."""

import csv
import random
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow.parquet
import torch
from common import SENTMILL, create_argument_parser, read_columns, read_distinct_sentences, run_timed
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from sentmill.jobs.inference.pooling import compute_cosines
from sentmill.jobs.scoring.spec import DEFAULT_ENCODER

CASES = [
    ("BERT", "embed", DEFAULT_ENCODER),
    ("RoBERTa", "embed", "sentence-transformers/all-distilroberta-v1"),
    ("MPNet", "embed", "sentence-transformers/all-mpnet-base-v2"),
    ("XLM-R tokenizer", "embed", "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"),
    ("BERT", "relatedness", DEFAULT_ENCODER),
    ("RoBERTa", "relatedness", "cross-encoder/stsb-distilroberta-base"),
    ("BERT", "relevance", "cross-encoder/ms-marco-MiniLM-L6-v2"),
    ("DistilBERT", "topics", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"),
    ("BERT", "listed topics", DEFAULT_ENCODER),
]


def compute_expected(
    job: str, model: str, rows: list[tuple[str, ...]], topics: list[str]
) -> tuple[np.ndarray, list | None]:
    """Return the reference library's scores, and its labels if `job` has any."""
    first_texts = [row[0] for row in rows]
    if job == "topics":
        network = AutoModelForSequenceClassification.from_pretrained(model)
        tokenizer = AutoTokenizer.from_pretrained(model)
        with torch.inference_mode():
            logits = [network(**tokenizer(text, return_tensors="pt", truncation=True)).logits for text in first_texts]
        best = torch.cat(logits).softmax(1).max(1)
        return best.values.numpy(), [network.config.id2label[index] for index in best.indices.tolist()]
    if model.startswith("cross-encoder/"):
        scores = CrossEncoder(model).predict(rows, activation_fn=torch.nn.Sigmoid())
        return (scores, (scores >= 0.5).tolist()) if job == "relevance" else (1 + 4 * scores, None)
    encoder = SentenceTransformer(model)
    vectors = encoder.encode(first_texts)
    if job == "relatedness":
        return 1 + 4 * compute_cosines(vectors, encoder.encode([row[1] for row in rows])).clip(0, 1), None
    if job == "listed topics":
        similarities = encoder.similarity(
            vectors, encoder.encode([topic.replace("_", " ") for topic in topics])
        ).numpy()
        return similarities.max(1), [topics[index] for index in similarities.argmax(1)]
    return vectors, None


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--rows", type=int, default=2000)
    options = parser.parse_args()
    sentences = [(text,) for text in read_distinct_sentences(options.data, options.rows)]
    questions, intents = read_columns(options.data / "banking77/test.csv")
    topics = sorted(set(intents))
    wikiqa = read_columns(options.data / "wikiqa/WikiQA-test.tsv")
    inputs = {
        "relatedness": list(
            zip(*read_columns(options.data / "stsbenchmark/sts-train.csv", header=False)[5:7], strict=True)
        ),
        "relevance": list(zip(wikiqa[1], wikiqa[5], strict=True)),
        "listed topics": [(text,) for text in questions],
    }
    print("| Job | Family | Model | fp32: largest difference | auto: engine | auto: agreement |")
    print("| --- | --- | --- | ---: | --- | --- |")
    with TemporaryDirectory() as scratch:
        source, output = Path(scratch, "in.csv"), Path(scratch, "out.parquet")
        for family, job, model in CASES:
            rows = random.Random(0).sample(inputs.get(job, sentences), options.rows)
            with source.open("w", newline="") as file:
                csv.writer(file).writerows([("first", "second")[: len(rows[0])], *rows])
            command = ["embed"] if job == "embed" else ["score", job.split()[-1], "--long", "cut"]
            command += ["--topics", ",".join(topics)] if job == "listed topics" else []
            scores, labels = compute_expected(job, model, rows, topics)
            outputs_by_precision = {}
            for precision in ("fp32", "auto"):
                flags = ("--model", model, "--precision", precision, "--overwrite", "--json")
                run = run_timed(*SENTMILL, *command, source, "-o", output, *flags, home=Path(scratch, "home"))
                outputs_by_precision[precision] = pyarrow.parquet.read_table(output).to_pydict()
            column = {"embed": "embedding", "relatedness": job, "relevance": job}.get(job, "topic_score")
            fp32_scores, auto_scores = (
                np.array(outputs_by_precision[precision][column]) for precision in outputs_by_precision
            )
            if job == "embed":
                agreement = f"mean cosine {compute_cosines(auto_scores, scores).mean():.4f}"
            else:
                agreement = f"mean difference {abs(auto_scores - scores).mean():.4f}"
            if labels:
                candidate = np.array(outputs_by_precision["auto"]["relevant" if job == "relevance" else "topic"])
                matches = candidate == np.array(labels)
                agreement += f", {matches.mean():.2%} same labels"
                if job == "relevance":
                    agreement += f" ({matches[candidate | np.array(labels)].mean():.2%} of the relevant)"
            engine = ", ".join(run.json_output["ran_on"]["engines"])
            max_difference = abs(fp32_scores - scores).max()
            print(
                f"| {job} | {family} | {model.split('/')[1]} | {max_difference:.0e} | {engine} | {agreement} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
