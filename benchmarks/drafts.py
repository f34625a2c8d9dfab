"""CPU seconds and agreement of `score topics` with and without a draft, on CLINC150's distinct texts.

Without --model, a classifier of the 10 domains is first fine-tuned on the validation split, which is not scored.
"""

import gzip
import json
import random
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from common import SENTMILL, create_argument_parser, get_child_cpu_seconds, run_timed

BASE_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def train_domain_classifier(data: Path, rows: list[list[str]], directory: Path, home: Path) -> str:
    domains = json.loads((data / "clinc150/domains.json").read_text())
    labels = {intent: domain for domain, intents in domains.items() for intent in intents}
    table = pa.Table.from_pylist([{"text": text, "label": labels[intent]} for text, intent in rows])
    pq.write_table(table, path := directory / "train.parquet")
    run_timed(*SENTMILL, "train", "topics", path, "--name", "domains", "--model", BASE_MODEL, home=home)
    return "domains"


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--model", help="a topic classifier's directory or Hugging Face id")
    parser.add_argument("--rows", type=int, help="score only this many texts")
    arguments = parser.parse_args()
    splits = json.loads(gzip.decompress((arguments.data / "clinc150/data_full.json.gz").read_bytes()))
    texts = sorted({text for split in ("train", "test") for text, _ in splits[split]})
    random.Random(0).shuffle(texts)
    texts = texts[: arguments.rows]

    with tempfile.TemporaryDirectory() as name:
        directory, home = Path(name), Path(name) / "home"
        model = arguments.model or train_domain_classifier(arguments.data, splits["val"], directory, home)

        def score_texts(row_count: int, *options: str) -> tuple[float, dict, dict]:
            source, output = directory / "in.parquet", directory / "out.parquet"
            pq.write_table(pa.table({"text": texts[:row_count]}), source)
            output.unlink(missing_ok=True)
            started = get_child_cpu_seconds()
            run = run_timed(
                *SENTMILL, "score", "topics", source, "-o", output, "--model", model, "--json", *options, home=home
            )
            columns = pq.read_table(output).to_pydict()
            return get_child_cpu_seconds() - started, run.json_output["metrics"], columns

        score_texts(10, "--precision", "int8")  # Fills the model's cache.
        full_seconds, _, full = score_texts(len(texts), "--no-draft")
        draft_seconds, metrics, drafted = score_texts(len(texts))

    same_count = sum(first == second for first, second in zip(full["topic"], drafted["topic"], strict=True))
    difference = sum(
        abs(first - second) for first, second in zip(full["topic_score"], drafted["topic_score"], strict=True)
    )
    print("| Rows | CPU s, --no-draft | CPU s | Speedup | Drafted | Same labels as --no-draft | Mean difference |")
    print("| ---: | ---: | ---: | ---: | ---: | ---: | ---: |")
    print(
        f"| {len(texts):,} | {full_seconds:.1f} | {draft_seconds:.1f} | {full_seconds / draft_seconds:.2f}x "
        f"| {metrics.get('drafted_fraction', 0):.1%} | {same_count / len(texts):.2%} | {difference / len(texts):.4f} |"
    )
    print(f"\nAgreement with fp32: {json.dumps(metrics['checks'])}")


if __name__ == "__main__":
    main()
