"""Compare the class-imbalance methods on WikiQA (5% relevant), on its development split. Test is not used."""

import csv
import statistics
from pathlib import Path
from tempfile import TemporaryDirectory

from common import SENTMILL, create_argument_parser, read_columns, run_timed

from sentmill.jobs.scoring.spec import DEFAULT_ENCODER

METHODS = [
    "--imbalance none",
    "--imbalance weights",
    "--imbalance sampling",
    "--imbalance dice",
    "--augment synonyms",
    "--augment masked",
    "--contrastive 0.5",
]
METRIC_NAMES = ("average_precision", "map", "f1")


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--rows", type=int, default=6000, help="the first rows of the training split")
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--model", default=DEFAULT_ENCODER)
    options = parser.parse_args()
    rows = list(zip(*read_columns(options.data / "wikiqa/WikiQA-train.txt.gz", header=False), strict=True))
    print(f"| Remedy | {' | '.join(METRIC_NAMES)} | Seconds |\n| --- |{' --- |' * len(METRIC_NAMES)} ---: |")
    with TemporaryDirectory() as scratch:
        home, source = Path(scratch, "home"), Path(scratch, "train.csv")
        with source.open("w", newline="") as file:
            csv.writer(file).writerows([("question", "sentence", "label"), *rows[: options.rows]])
        train = (*SENTMILL, "train", "relevance", source, "--name", "m", "--model", options.model, "--epochs", 2)
        train += ("--imbalance", "none")  # Each method is measured alone; a later --imbalance replaces this one.
        evaluate = (*SENTMILL, "evaluate", "m", options.data / "wikiqa/WikiQA-dev.txt", "--no-header", "--json")
        for method in METHODS:
            seconds, results = [], []
            for seed in range(options.seeds):
                seconds.append(run_timed(*train, "--seed", seed, *method.split(), home=home).seconds)
                results.append(run_timed(*evaluate, home=home).json_output["metrics"])
            cells = [" and ".join(f"{result[name]:.3f}" for result in results) for name in METRIC_NAMES]
            print(f"| {method} | {' | '.join(cells)} | {statistics.mean(seconds):.0f} |", flush=True)


if __name__ == "__main__":
    main()
