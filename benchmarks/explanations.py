"""Measure the faithfulness of `--explain`: remove its top words, or as many random ones, and rescore the rows."""

import csv
import random
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow.parquet
from common import SENTMILL, create_argument_parser, read_columns, run_timed

from sentmill.jobs.scoring.explanation import list_distinct_words, remove_words

REMOVED_WORD_COUNT = 2


def score_rows(scratch: Path, task: str, rows: list[tuple], *flags: object) -> dict:
    source, output = scratch / "in.csv", scratch / "out.parquet"
    with source.open("w", newline="") as file:
        csv.writer(file).writerows([("query", "passage")[: len(rows[0])], *rows])
    run_timed(*SENTMILL, "score", task, source, "--header", "-o", output, "--overwrite", *flags, home=scratch / "home")
    return pyarrow.parquet.read_table(output).to_pydict()


def build_ablations(rows: list[tuple], explanations: list[list], rng: random.Random) -> list[tuple]:
    """Return `rows` without their top words, then without random words. `explanations` has a column for each text."""
    top_words = [
        [{item["word"] for item in ranked_words[:REMOVED_WORD_COUNT]} for ranked_words in explanation]
        for explanation in zip(*explanations, strict=True)
    ]
    random_words = [
        [set(rng.sample(words, min(REMOVED_WORD_COUNT, len(words)))) for words in map(list_distinct_words, texts)]
        for texts in rows
    ]
    return [tuple(map(remove_words, *row)) for row in zip(rows * 2, top_words + random_words, strict=True)]


def print_result(title: str, original: list[float], ablated: list[float]) -> None:
    top, others = abs(np.reshape(ablated, (2, -1)) - original)
    print(
        f"{title}: the score changes by {top.mean():.3f} without the top words and by {others.mean():.3f} without "
        f"random ones. The top words change it more in {(top > others).mean():.1%} of {len(top)} rows."
    )


def measure_relevance(scratch: Path, data: Path, split: str, row_count: int) -> None:
    table, rng = read_columns(data / f"wikiqa/WikiQA-{split}.tsv"), random.Random(0)
    pairs = rng.sample(list(zip(table[1], table[5], strict=True)), row_count)
    explained = score_rows(scratch, "relevance", pairs, "--explain")
    ablations = build_ablations(pairs, [explained["first_words"], explained["second_words"]], rng)
    print_result("Relevance", explained["relevance"], score_rows(scratch, "relevance", ablations)["relevance"])


def measure_topics(scratch: Path, data: Path, row_count: int) -> None:
    (texts, labels), rng = read_columns(data / "banking77/test.csv"), random.Random(0)
    rows, topics = [(text,) for text in rng.sample(texts, row_count)], sorted(set(labels))
    train = ("train", "topics", data / "banking77/train.csv", "--frozen", "--name", "intents")
    run_timed(*SENTMILL, *train, home=scratch / "home")
    variants = {
        "Frozen topic model": ("--model", "intents"),
        "Listed topics": ("--topics", ",".join(topic.replace("_", " ") for topic in topics)),
    }
    for title, flags in variants.items():
        explained = score_rows(scratch, "topics", rows, *flags, "--explain")
        ablations = build_ablations(rows, [explained["topic_words"]], rng)
        ablated = score_rows(scratch, "topics", ablations, *flags, "--top-k", len(topics))
        results = zip(explained["topic"] * 2, ablated["topics"], ablated["topic_scores"], strict=True)
        print_result(title, explained["topic_score"], [scores[names.index(topic)] for topic, names, scores in results])


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--rows", type=int, default=300)
    parser.add_argument("--task", choices=["relevance", "topics"], default="relevance")
    parser.add_argument("--split", choices=["test", "dev"], default="test", help="of WikiQA; tune on dev only")
    options = parser.parse_args()
    with TemporaryDirectory() as scratch:
        if options.task == "relevance":
            measure_relevance(Path(scratch), options.data, options.split, options.rows)
        else:
            measure_topics(Path(scratch), options.data, options.rows)


if __name__ == "__main__":
    main()
