"""Accuracy of a fine-tuned topic model on texts above its maximum length: truncated, and scored in windows.

The model is trained on truncated texts. The scored rows are validation rows that training never reads.
"""

import csv
import random
from pathlib import Path
from tempfile import TemporaryDirectory

from common import SENTMILL, create_argument_parser, read_columns, run_timed

BASE = "sentence-transformers/all-MiniLM-L6-v2"
BOOKS = ["35-0.txt", "55.txt", "74-0.txt", "84-0.txt", "120-0.txt", "1342-0.txt"]
MAX_LENGTH, PASSAGE_WORDS, TRAIN_ROWS, VALID_ROWS = 24, 70, 400, 400

Rows = list[tuple[str, str]]


def read_news(data: Path) -> Rows:
    """Return AG News rows with the headline first, which favors truncation."""
    labels, titles, descriptions = read_columns(data / "ag_news/test.csv", header=False)
    return [(f"{title}. {text}", label) for label, title, text in zip(labels, titles, descriptions, strict=True)]


def read_passages(data: Path) -> Rows:
    """Return disjoint passages, labeled by book. The offsets skip the header and the license."""
    rows = []
    for name in BOOKS:
        words = (data / "gutenberg" / name).read_text(encoding="utf-8-sig").split()
        rows += [(" ".join(words[start : start + PASSAGE_WORDS]), name) for start in range(1000, 30_000, PASSAGE_WORDS)]
    return rows


def main() -> None:
    data = create_argument_parser(__doc__).parse_args().data
    print("| Data | `cut` | `chunks` | Rows fixed | Rows broken |\n| --- | ---: | ---: | ---: | ---: |")
    for name, rows in (("AG News", read_news(data)), ("Gutenberg passages by book", read_passages(data))):
        random.Random(0).shuffle(rows)
        valid_rows = rows[TRAIN_ROWS : TRAIN_ROWS + VALID_ROWS]
        with TemporaryDirectory() as scratch:
            home, train, valid, output = (Path(scratch, file) for file in ("home", "train.csv", "valid.csv", "out.csv"))
            for path, content in ((train, rows[:TRAIN_ROWS]), (valid, valid_rows)):
                with path.open("w", newline="") as file:
                    csv.writer(file).writerows([("text", "label"), *content])
            options = ("--model", BASE, "--max-length", MAX_LENGTH, "--epochs", 3, "--batch-size", 16)
            options += ("--learning-rate", 2e-4, "--valid-share", 0)
            run_timed(*SENTMILL, "train", "topics", train, "--name", "m", *options, home=home)
            correct = []
            for long_text_mode in ("cut", "chunks"):
                options = (
                    "--model",
                    "m",
                    "--text",
                    "text",
                    "--long",
                    long_text_mode,
                    "--precision",
                    "fp32",
                    "--overwrite",
                )
                run_timed(*SENTMILL, "score", "topics", valid, "-o", output, *options, home=home)
                _, labels, predicted, *_ = read_columns(output)
                correct.append([label == topic for label, topic in zip(labels, predicted, strict=True)])
        changes = [chunks - cut for cut, chunks in zip(*correct, strict=True)]
        accuracies = " | ".join(f"{sum(flags) / VALID_ROWS:.3f}" for flags in correct)
        print(f"| {name} | {accuracies} | {changes.count(1)} | {changes.count(-1)} |", flush=True)


if __name__ == "__main__":
    main()
