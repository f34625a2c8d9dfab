"""Compare a default skip-thought encoder's training and encoding speed with plain PyTorch at the same sizes."""

import csv
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow.parquet as pq
from common import PEERS, SENTMILL, create_argument_parser, read_distinct_sentences, run_timed

from sentmill.jobs.inference.pooling import compute_cosines
from sentmill.jobs.kinds.skipthought.corpus import build_corpus
from sentmill.jobs.kinds.skipthought.documents import find_documents, read_sentences
from sentmill.jobs.kinds.skipthought.spec import SkipThoughtSpec


def compare_training(data: Path, scratch: Path) -> None:
    """Train on every tenth span of 100 sentences. --min-count 1 keeps the full vocabulary size."""
    spec, books = SkipThoughtSpec(name="m", min_count=1), find_documents([data / "gutenberg"])
    sentences = [sentence for book in books for sentence in read_sentences(book, "wrapped", None, "en")]
    spans = ("\n".join(sentences[start : start + 100]) for start in range(0, len(sentences), 1000))
    (text := scratch / "corpus.txt").write_text("\n\n".join(spans))
    word_count = build_corpus(text, scratch, spec.vocabulary, spec.min_count, lambda: None)["vocabulary"]
    baseline = float(run_timed(sys.executable, PEERS / "skipthought_training.py", scratch).stdout)
    flags = ("--name", "m", "--epochs", 1, "--min-count", 1, "--lines", "sentences", "--json")
    run = run_timed(*SENTMILL, "train", "skipthought", text, *flags, home=scratch / "home")
    candidate = run.json_output["metrics"]["training"]["rows_per_second"]
    print(
        f"Training with {word_count:,} words: "
        f"{candidate:.0f} triples/s against {baseline:.0f}, {candidate / baseline:.1f}x."
    )


def compare_encoding(data: Path, scratch: Path, row_count: int) -> None:
    source, model, outputs = scratch / "texts.csv", scratch / "model", [scratch / f"{name}.parquet" for name in "ab"]
    with source.open("w", newline="") as file:
        csv.writer(file).writerows([text] for text in ["text", *read_distinct_sentences(data, row_count)])
    run_timed(*SENTMILL, "models", "export", "m", model, home=scratch / "home")
    candidate = run_timed(*SENTMILL, "embed", source, "--model", "m", "-o", outputs[0], home=scratch / "home").seconds
    for ordering, flags in {"in the file's order": (), "sorted by length": ("--sort",)}.items():
        baseline = run_timed(
            sys.executable, PEERS / "skipthought_encoding.py", model, source, outputs[1], *flags
        ).seconds
        tables = [pq.read_table(output) for output in outputs]
        scored = tables[0]["error"].is_null()  # Sentmill rejects a text with no known word.
        first, second = (np.stack(table["embedding"].filter(scored).to_numpy()) for table in tables)
        print(
            f"Encoding {row_count:,} sentences: {candidate:.1f} s against {baseline:.1f} s "
            f"for padded batches {ordering}, {baseline / candidate:.1f}x; "
            f"the mean cosine is {compute_cosines(first, second).mean():.5f}."
        )


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--rows", type=int, default=50_000)
    options = parser.parse_args()
    with TemporaryDirectory() as scratch:
        compare_training(options.data, Path(scratch))
        compare_encoding(options.data, Path(scratch), options.rows)


if __name__ == "__main__":
    main()
