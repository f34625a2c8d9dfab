"""Quality of `match`, by each method, on passage search, record linkage and paraphrase search."""

import csv
import random
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from common import SENTMILL, create_argument_parser, read_book_words, read_columns, run_timed


@dataclass(frozen=True)
class Task:
    queries: list[str]
    corpus: list[str]
    # The indices in `corpus` that are correct for each query.
    relevant: list[set[int]]
    # The metric is nDCG at this rank, which at rank 1 is the fraction of correct first matches.
    cutoff: int

    def measure(self, rankings: list[list[int]]) -> float:
        gains = 1 / np.log2(np.arange(self.cutoff) + 2)
        values = [
            sum(gain for gain, index in zip(gains, ranking, strict=False) if index in relevant)
            / gains[: len(relevant)].sum()
            for ranking, relevant in zip(rankings, self.relevant, strict=True)
        ]
        return float(np.mean(values))


def build_pair_task(pairs: list[tuple[str, str]], other_texts: list[str], cutoff: int) -> Task:
    corpus = sorted({*other_texts, *(text for _, text in pairs)})
    indices, relevant = {text: index for index, text in enumerate(corpus)}, defaultdict(set)
    for query, text in pairs:
        relevant[query].add(indices[text])
    return Task(list(relevant), corpus, list(relevant.values()), cutoff)


def build_scifact(data: Path, split: str) -> Task:
    ids, titles, abstracts = read_columns(data / "scifact/documents.csv.gz")
    claims = dict(zip(*read_columns(data / f"scifact/{split}-queries.csv"), strict=True))
    relevant = defaultdict(set)
    for query, document in zip(*read_columns(data / f"scifact/{split}-judgements.csv"), strict=True):
        relevant[query].add(ids.index(document))
    corpus = [f"{title} {abstract}" for title, abstract in zip(titles, abstracts, strict=True)]
    return Task([claims[query] for query in relevant], corpus, list(relevant.values()), 10)


def build_abt_buy(data: Path, query_rows: slice, column_count: int = 1) -> Task:
    """Match Abt's products to Buy's by name, or with `column_count` 2 by name and description."""
    abt, buy = (
        {row[0]: " ".join(filter(None, row[1 : 1 + column_count])) for row in zip(*read_columns(path), strict=True)}
        for path in (data / "abt-buy/abt.csv", data / "abt-buy/buy.csv")
    )
    pairs = list(zip(*read_columns(data / "abt-buy/gt.csv"), strict=True))[query_rows]
    buy_ids = list(buy)
    return Task([abt[id] for id, _ in pairs], list(buy.values()), [{buy_ids.index(id)} for _, id in pairs], 1)


def build_wikiqa(data: Path, split: str) -> Task:
    _, questions, _, _, _, sentences, labels = read_columns(data / f"wikiqa/WikiQA-{split}.tsv")
    rows = zip(questions, sentences, labels, strict=True)
    return build_pair_task([(question, text) for question, text, label in rows if label == "1"], sentences, 10)


def build_banking(data: Path) -> Task:
    """A training text is correct for a test text with the same intent."""
    texts, intents = (column[::5] for column in read_columns(data / "banking77/train.csv"))
    queries, expected = (column[::3] for column in read_columns(data / "banking77/test.csv"))
    indices = {intent: {index for index, other in enumerate(intents) if other == intent} for intent in set(intents)}
    return Task(queries, texts, [indices[intent] for intent in expected], 1)


def build_headlines(data: Path) -> Task:
    _, titles, descriptions = (column[:3000] for column in read_columns(data / "ag_news/test.csv", header=False))
    return build_pair_task(list(zip(titles, descriptions, strict=True))[:1000], descriptions, 10)


def build_paraphrases(data: Path, language: str) -> Task:
    first, second, ratings = read_columns(data / f"stsb-multi-mt/stsb-{language}-test.csv", header=False)
    rows = zip(first, second, ratings, strict=True)
    return build_pair_task([(query, text) for query, text, rating in rows if float(rating) >= 4], second, 1)


def build_noisy_names(data: Path) -> Task:
    """Generate personal names from the books' capitalized words, and query copies with typing errors."""
    words, rng = {word for word in read_book_words(data) if word.isalpha() and len(word) > 3}, random.Random(0)
    parts = rng.sample(sorted(word for word in words if word.istitle() and word.lower() not in words), 500)
    names = sorted({" ".join(rng.sample(parts, rng.choice((2, 2, 3)))) for _ in range(4000)})

    def add_noise(name: str) -> str:
        text = ", ".join(name.rsplit(" ", 1)[::-1]) if rng.random() < 0.3 else name
        for _ in range(rng.choice((1, 2, 3))):
            index, letter = rng.randrange(len(text) - 1), rng.choice("aeiourstnlh")
            first, second = text[index : index + 2]
            edit = rng.choice((second, second + first, letter + second, first + letter + second))
            text = text[:index] + edit + text[index + 2 :]
        return text

    return build_pair_task([(add_noise(name), name) for name in rng.sample(names, 1000)], names, 1)


# The default weights were chosen on the tasks whose names start with "tuning".
TASKS = {
    "tuning-scifact": lambda data: build_scifact(data, "train"),
    "tuning-abt-buy": lambda data: build_abt_buy(data, slice(0, None, 2)),
    "tuning-abt-buy-descriptions": lambda data: build_abt_buy(data, slice(0, None, 2), 2),
    "tuning-wikiqa": lambda data: build_wikiqa(data, "dev"),
    "tuning-banking77": build_banking,
    "tuning-noisy-names": build_noisy_names,
    "scifact": lambda data: build_scifact(data, "test"),
    "abt-buy": lambda data: build_abt_buy(data, slice(None)),
    "abt-buy-held-out": lambda data: build_abt_buy(data, slice(1, None, 2)),
    "wikiqa": lambda data: build_wikiqa(data, "test"),
    "headlines": build_headlines,
    **{f"stsb-{code}": lambda data, code=code: build_paraphrases(data, code) for code in ("de", "ru", "zh")},
}


def run_match(task: Task, directory: Path, home: Path, options: list[str]) -> list[list[int]]:
    paths = [directory / name for name in ("queries.csv", "corpus.csv", "out.csv")]
    for path, texts in zip(paths, (task.queries, task.corpus), strict=False):
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([("id", "text"), *enumerate(texts)])
    run_timed(*SENTMILL, "match", *paths[:2], "-o", paths[2], "--overwrite", *options, home=home)
    rankings = [[] for _ in task.queries]
    with paths[2].open(newline="") as file:
        for row in csv.DictReader(file):
            rankings[int(row["id"])] += [int(row["match_id"])] if row["match_id"] else []
    return rankings


def main() -> None:
    parser = create_argument_parser(__doc__)
    default_tasks = [name for name in TASKS if not name.startswith(("tuning", "stsb"))]
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=default_tasks)
    parser.add_argument("--methods", nargs="+", default=["hybrid", "dense", "lexical"])
    parser.add_argument("--home", type=Path, help="a SENTMILL_HOME that keeps the corpus vectors between runs")
    arguments, match_options = parser.parse_known_args()
    print(f"| Task | Metric | {' | '.join(arguments.methods)} |\n| --- | --- |{' ---: |' * len(arguments.methods)}")
    with TemporaryDirectory() as scratch:
        home = arguments.home or Path(scratch, "home")
        for name in arguments.tasks:
            task = TASKS[name](arguments.data)
            values = [
                task.measure(run_match(task, Path(scratch), home, ["--method", method, *match_options]))
                for method in arguments.methods
            ]
            metric = "first match correct" if task.cutoff == 1 else f"nDCG@{task.cutoff}"
            print(f"| {name} | {metric} | {' | '.join(f'{value:.3f}' for value in values)} |", flush=True)


if __name__ == "__main__":
    main()
