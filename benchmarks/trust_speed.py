"""What `--accuracy` and `--novelty` add to the time of a scoring job.

The rows are CLINC150's, made distinct by one added word. Other options go to `train topics --frozen`.
"""

import random
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from common import SENTMILL, create_argument_parser, get_child_cpu_seconds, open_workspace, read_columns, run_timed
from trust_quality import Benchmark, read_splits

_ADDED_WORDS = ["hi", "hello", "hey", "ok", "so", "well", "please", "now", "um", "also", "and", "right"]
# Each group's first variant is its baseline. A job of 10,000 rows or more fits a draft, unless it has `--novelty`.
_VARIANTS = [
    ["--no-draft", "--no-draft --accuracy 0.98", "--novelty", "--novelty --accuracy 0.98"],
    ["", "--accuracy 0.98"],
]


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--rows", type=int, default=20_000)
    parser.add_argument("--training-rows", type=int, default=100_000)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--home", type=Path, help="keep the model here, and use it again")
    arguments, training_options = parser.parse_known_args()
    train, _, test, _ = read_splits(arguments.data, "clinc150")
    with TemporaryDirectory() as scratch:
        home, model = arguments.home or Path(scratch, "home"), f"intents-{arguments.training_rows}"
        benchmark, output = Benchmark(Path(scratch), home, model), Path(scratch, "scored.csv")
        if not (home.exists() and open_workspace(home).ledger.models.list_versions(model)):
            path = benchmark.write(expand_rows(train, arguments.training_rows))
            benchmark.run("train", "topics", path, "--name", model, "--frozen", *training_options)
        command = (*SENTMILL, "score", "topics", benchmark.write(test[::9]), "--text", "text", "--model", model)
        command += ("-o", output, "--overwrite")
        run_timed(*command, "--precision", "int8", home=home)  # Fills the model's cache.
        benchmark.write(expand_rows(test, arguments.rows))
        print("| Options | Seconds | Added | CPU seconds | Coverage | Accuracy |\n| --- |" + " ---: |" * 5)
        for group in _VARIANTS:
            baseline = None
            for options in group:
                seconds, cpu_seconds = min(
                    time_command([*command, *options.split()], home) for _ in range(arguments.repeats)
                )
                baseline = baseline or seconds
                _, labels, topics, *_ = read_columns(output)
                is_correct = [topic == label for topic, label in zip(topics, labels, strict=True) if topic]
                cells = f"{seconds:.1f} | {seconds / baseline - 1:+.0%} | {cpu_seconds:.1f}"
                cells += f" | {len(is_correct) / len(labels):.3f} | {np.mean(is_correct):.4f}"
                print(f"| {options or 'default'} | {cells} |", flush=True)


def expand_rows(rows: list, count: int) -> list[tuple[str, str]]:
    variants = [(f"{word} {text}", label) for text, label in rows for word in _ADDED_WORDS]
    return random.Random(0).sample(variants, count)


def time_command(command: list, home: Path) -> tuple[float, float]:
    """Return the elapsed seconds and the CPU seconds."""
    before = get_child_cpu_seconds()
    seconds = run_timed(*command, home=home).seconds
    return seconds, get_child_cpu_seconds() - before


if __name__ == "__main__":
    main()
