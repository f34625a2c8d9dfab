"""Test accuracy with few labels: `train topics` with and without --unlabelled, beside SetFit, and `labels next`."""

import random
from pathlib import Path
from statistics import mean

from classification_data import DATA_SETS, Rows, enter_temporary_home, read_splits, sample_per_class, write_rows
from common import PEERS, SENTMILL, create_argument_parser, run_timed

import sentmill
from sentmill.jobs.scoring.spec import DEFAULT_ENCODER


def measure_accuracy(model: str, test: Rows) -> float:
    """Score all test rows. `evaluate` would leave out those that are also among the unlabeled rows."""
    scored = sentmill.score_topics([text for text, _ in test], model=model, draft=False, progress=False)
    return mean(row["topic"] == label for row, (_, label) in zip(scored, test, strict=True))


def train_and_measure(rows: Rows, test: Rows, **options: object) -> float:
    sentmill.train_topics(rows, name="model", skip_baseline_check=True, progress=False, **options)
    return measure_accuracy("model", test)


def run_active_learning(pool: Rows, test: Rows, sizes: list[int], seed: int) -> float:
    """Start from `sizes[0]` random rows, and let `labels next` add rows up to each further size."""
    labels, rows = dict(pool), random.Random(seed).sample(pool, sizes[0])
    for size in sizes[1:]:
        sentmill.train_topics(rows, name="model", frozen=True, skip_baseline_check=True, progress=False)
        chosen = sentmill.select_next_rows({"text": [*labels]}, model="model", count=size - len(rows), progress=False)
        rows += [(text, labels[text]) for text in chosen["text"]]
    return train_and_measure(rows, test, frozen=True)


def compare_with_setfit(rows: Rows, test: Rows, python: Path, steps: int, home: Path) -> None:
    train_path, test_path = write_rows("train.csv", rows), write_rows("test.csv", test)
    run = run_timed(*SENTMILL, "train", "topics", train_path, "--name", "timed", home=home)
    print(f"| `train topics` | {measure_accuracy('timed', test):.3f} in {run.seconds:.0f} s |", flush=True)
    run = run_timed(python, PEERS / "setfit_training.py", DEFAULT_ENCODER, train_path, test_path, "--steps", steps)
    peer, seconds = run.json_output, run.seconds - run.json_output["evaluation_seconds"]
    print(f"| SetFit, {peer['steps']:,} steps | {peer['accuracy']:.3f} in {seconds:.0f} s |", flush=True)


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--set", choices=DATA_SETS, default="banking77")
    parser.add_argument("--only", nargs="+", choices=("default", "frozen", "unlabelled", "fine-tune", "next", "random"))
    parser.add_argument("--rows", type=int, default=10, help="labeled rows for each class")
    parser.add_argument("--sizes", type=int, nargs="+", default=[300, 500, 700, 900, 1100, 1300], help="for `next`")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--peers", type=Path, help="the peers' Python; compare with SetFit instead, on the first seed")
    parser.add_argument("--steps", type=int, default=-1, help="the maximum number of SetFit's steps")
    parser.add_argument("--home", type=Path, help="keep the models and caches in this SENTMILL_HOME")
    options = parser.parse_args()
    pool, test = read_splits(options.data, options.set)
    texts, size, peers = [text for text, _ in pool], options.sizes[-1], options.peers and options.peers.absolute()
    cases = {
        "default": lambda rows, seed: train_and_measure(rows, test),
        "frozen": lambda rows, seed: train_and_measure(rows, test, frozen=True),
        "unlabelled": lambda rows, seed: train_and_measure(rows, test, unlabelled=texts),
        "fine-tune": lambda rows, seed: train_and_measure(rows, test, fine_tune=True, seed=seed),
        "next": lambda rows, seed: run_active_learning(pool, test, options.sizes, seed),
        "random": lambda rows, seed: train_and_measure(random.Random(seed).sample(pool, size), test, frozen=True),
    }
    print("| Case | Test accuracy |\n| --- | --- |")
    with enter_temporary_home(options.home) as home:
        if peers:
            sentmill.train_topics(sample_per_class(pool, 1, 0), name="warm-up", frozen=True, progress=False)
            compare_with_setfit(sample_per_class(pool, options.rows, 0), test, peers, options.steps, home)
            return
        for name in options.only or ("default", "frozen", "unlabelled", "next", "random"):
            values = [cases[name](sample_per_class(pool, options.rows, seed), seed) for seed in range(options.seeds)]
            print(f"| {name} | {mean(values):.4f} ({', '.join(f'{value:.4f}' for value in values)}) |", flush=True)


if __name__ == "__main__":
    main()
