"""Compare training speed with the transformers Trainer, at the same model, rows, batch size and schedule."""

import csv
import json
import os
import random
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from common import PEERS, SENTMILL, Run, create_argument_parser, read_columns, run_timed

from sentmill.jobs.training.spec import DEFAULT_BASE

# Texts with their labels.
Rows = list[tuple[str, str]]


def run_with_cpu_time(*command: object, home: Path | None = None) -> tuple[Run, float]:
    """Return the run, and the CPU seconds of the command and its children."""
    before = os.times()
    run = run_timed(*command, home=home)
    after = os.times()
    return run, after.children_user + after.children_system - before.children_user - before.children_system


def compare_training(base: str, train: Rows, test: Rows, epochs: int, default_steps: int, directory: Path) -> None:
    source, held_out = directory / "train.csv", directory / "test.csv"
    for path, rows in ((source, train), (held_out, test)):
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([("text", "label"), *rows])
    schedule = ("--batch-size", 32, "--epochs", epochs, "--learning-rate", 2e-4)

    def run_trainer(*flags: object) -> dict[str, float]:
        run, cpu_seconds = run_with_cpu_time(sys.executable, PEERS / "trainer.py", base, source, *schedule, *flags)
        metrics = json.loads(run.stdout.splitlines()[-1])
        return metrics | {
            "seconds": run.seconds - metrics["evaluation_seconds"],
            "cpu_seconds": cpu_seconds - metrics["evaluation_cpu_seconds"],
        }

    def run_sentmill(*command: object) -> tuple[Run, float]:
        return run_with_cpu_time(*SENTMILL, *command, "--json", home=directory / "home")

    print("\n| Variant | Rows/s in the loop | Speedup | Whole command | Speedup | CPU time | Speedup | Test accuracy |")
    print("| --- | ---: | ---: | ---: | ---: | ---: | ---: | ---: |")
    if default_steps:
        # This run also loads the libraries into the page cache, for both timed commands.
        default_rate = run_trainer("--steps", default_steps)["rows_per_second"]
        print(f"| Trainer, defaults, first {default_steps} steps | {default_rate:.0f} | | | | | | |")
    tuned = run_trainer("--tuned", "--test", held_out)
    run, cpu_seconds = run_sentmill(
        "train", "topics", source, *schedule, "--model", base, "--name", "m", "--valid-share", 0
    )
    candidate = (
        run.json_output["metrics"]["training"] | run_sentmill("evaluate", "m", held_out)[0].json_output["metrics"]
    )
    for name, metrics in {
        "Trainer, tuned": tuned,
        "sentmill train topics": candidate | {"seconds": run.seconds, "cpu_seconds": cpu_seconds},
    }.items():
        rate, seconds = metrics["rows_per_second"], metrics["seconds"]
        print(
            f"| {name} | {rate:.0f} | {candidate['rows_per_second'] / rate:.1f}x "
            f"| {seconds:.1f} s | {seconds / run.seconds:.1f}x "
            f"| {metrics['cpu_seconds']:.1f} s | {metrics['cpu_seconds'] / cpu_seconds:.2f}x "
            f"| {metrics['accuracy']:.3f} |"
        )


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--classes", type=int, default=77, help="keep a random sample of this many classes")
    parser.add_argument("--rows", type=int, help="train on a random sample of this many rows")
    parser.add_argument("--default-steps", type=int, default=15, help="steps of the untuned Trainer; 0 skips it")
    options = parser.parse_args()
    train, test = (
        [*zip(*read_columns(options.data / f"banking77/{name}.csv"), strict=True)] for name in ("train", "test")
    )
    labels = random.Random(0).sample(sorted({label for _, label in train}), options.classes)
    train, test = ([(text, label) for text, label in rows if label in labels] for rows in (train, test))
    if options.rows:
        train = random.Random(0).sample(train, options.rows)
    with TemporaryDirectory() as scratch:
        compare_training(DEFAULT_BASE, train, test, options.epochs, options.default_steps, Path(scratch))


if __name__ == "__main__":
    main()
