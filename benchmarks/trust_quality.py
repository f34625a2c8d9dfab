"""Quality of `score topics --accuracy`, `--novelty` and the drift check, on Banking77 and CLINC150.

Other options go to `train topics`: `--frozen`, or `--fine-tune --model M`. No out-of-scope row is trained on.
"""

import csv
import gzip
import json
import random
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from common import SENTMILL, create_argument_parser, read_columns, run_timed
from sklearn.metrics import roc_auc_score


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--sets", nargs="+", default=["banking77", "clinc150"])
    parser.add_argument("--classes", type=int, help="train on this many of the classes")
    parser.add_argument("--rows", type=int, help="train on this many rows")
    parser.add_argument("--home", type=Path, help="keep the models and jobs here")
    parser.add_argument("--own-validation", action="store_true", help="pass CLINC150's validation split as --valid")
    arguments, training_options = parser.parse_known_args()
    for name in arguments.sets:
        train, valid, test, out_of_scope = read_splits(arguments.data, name)
        classes = set(
            random.Random(0).sample(labels := sorted({row[1] for row in train}), arguments.classes or len(labels))
        )
        train, valid, test = ([row for row in rows if row[1] in classes] for rows in (train, valid, test))
        train = random.Random(0).sample(train, arguments.rows) if arguments.rows else train
        with TemporaryDirectory() as scratch:
            benchmark = Benchmark(Path(scratch), arguments.home or Path(scratch, "home"), name)
            options = ["--valid", benchmark.write(valid, "valid.csv")] if arguments.own_validation and valid else []
            benchmark.run("train", "topics", benchmark.write(train), "--name", name, *options, *training_options)
            print(f"\n{name}: {len(classes)} classes, {len(train):,} training rows, {len(test):,} test rows")
            benchmark.measure(test, out_of_scope)


def read_splits(data: Path, name: str) -> list[list]:
    """Return the training, validation, test and out-of-scope test rows, each as (text, label)."""
    if name == "banking77":
        train, test = ([*zip(*read_columns(data / name / file), strict=True)] for file in ("train.csv", "test.csv"))
        return [train, [], test, []]
    splits = json.loads(gzip.decompress((data / name / "data_full.json.gz").read_bytes()))
    return [splits[split] for split in ("train", "val", "test", "oos_test")]


class Benchmark:
    def __init__(self, directory: Path, home: Path, model: str) -> None:
        self._directory, self._home, self._model = directory, home, model

    def write(self, rows: list, name: str = "rows.csv") -> Path:
        with (path := self._directory / name).open("w", newline="") as file:
            csv.writer(file).writerows([("text", "label"), *rows])
        return path

    def run(self, *arguments: object) -> dict:
        return run_timed(*SENTMILL, *arguments, "--json", home=self._home).json_output["metrics"]

    def score(self, rows: list, *options: object) -> tuple[dict, list[list]]:
        """Return the job's metrics, and its columns `topic`, `topic_score` and `novelty`."""
        output = self._directory / "scored.parquet"
        command = ("score", "topics", self.write(rows), "--text", "text", "--model", self._model, "--novelty", *options)
        return self.run(*command, "-o", output, "--overwrite"), read_columns(output)[2:5]

    def measure(self, test: list, out_of_scope: list) -> None:
        # `evaluate` applies the thresholds of `--accuracy`. The highest promise is also checked with a scoring job.
        metrics = self.run("evaluate", self._model, self.write(test))
        print(f"accuracy {metrics['accuracy']}\n\n| `--accuracy` | Coverage | Accuracy |\n| ---: | ---: | ---: |")
        for promised, result in (promises := metrics["accuracy_by_coverage"]["promises"]).items():
            print(f"| {promised} | {result['coverage']:.3f} | {result['accuracy']:.4f} |")
        metrics, (topics, _, novelty) = self.score(test, "--accuracy", max(promises))
        is_correct = [topic == label for topic, (_, label) in zip(topics, test, strict=True) if topic]
        print(f"\nscoring job: coverage {len(is_correct) / len(test):.3f}, accuracy {np.mean(is_correct):.4f}")
        print(f"agreement: {metrics['checks']}\ntest rows: {summarize_drift(metrics['drift'])}")
        if out_of_scope:
            metrics, (_, _, outside) = self.score(out_of_scope)
            auroc = roc_auc_score([0] * len(novelty) + [1] * len(outside), novelty + outside)
            flagged = (np.mean(np.array(values) >= 0.95) for values in (outside, novelty))
            print("AUROC {:.4f}; 0.95 flags {:.1%} of out-of-scope and {:.1%} of test rows".format(auroc, *flagged))
            print(f"out-of-scope rows: {summarize_drift(metrics['drift'])}", flush=True)


def summarize_drift(drift: dict) -> str:
    tails = ", ".join(f"{name} {drift[name]}" for name in ("confidence", "novelty"))
    return f"drifted {drift['drifted']}; {tails}, topics drifted {drift['topics']['drifted']}"


if __name__ == "__main__":
    main()
