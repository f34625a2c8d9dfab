"""Measure the adjusted mutual information of `discover` and BERTopic with the labels of three test sets."""

import csv
import gzip
import json
from pathlib import Path
from tempfile import TemporaryDirectory

from common import PEERS, SENTMILL, create_argument_parser, read_columns, run_timed
from sklearn.metrics import adjusted_mutual_info_score

from sentmill.jobs.scoring.spec import DEFAULT_ENCODER

DATA_SETS = ("banking77", "ag_news", "clinc150")


def read_rows(data: Path, name: str) -> list[tuple[str, str]]:
    if name == "clinc150":
        return json.loads(gzip.decompress((data / "clinc150/data_full.json.gz").read_bytes()))["test"]
    if name == "ag_news":
        labels, titles, descriptions = read_columns(data / "ag_news/test.csv", header=False)
        return [(f"{title}. {text}", label) for label, title, text in zip(labels, titles, descriptions, strict=True)]
    return list(zip(*read_columns(data / "banking77/test.csv"), strict=True))


def read_column(path: Path, name: str) -> list[str]:
    with path.open(newline="", encoding="utf-8") as file:
        return [row[name] for row in csv.DictReader(file)]


def print_result(name: str, method: str, path: Path, column: str = "topic", agreement: str = "") -> None:
    topics = read_column(path, column)
    score = adjusted_mutual_info_score(read_column(path, "label"), topics)
    print(f"| {name} | {method} | {len(set(topics) - {'-1'})} | {score:.3f} | {agreement} |", flush=True)


def measure_sentmill(name: str, source: Path, count: int, home: Path) -> None:
    output, topics, scored = (home / file_name for file_name in ("out.csv", "topics.csv", "scored.csv"))
    arguments = source, "--text", "text", "--overwrite"
    run_timed(*SENTMILL, "discover", *arguments, "-o", output, "--count", count, home=home)
    print_result(name, "Sentmill, true count", output)
    run_timed(*SENTMILL, "discover", *arguments, "-o", output, "--save-topics", topics, home=home)
    run_timed(*SENTMILL, "score", "topics", *arguments, "-o", scored, "--topics", topics, home=home)
    matches = [*map(str.__eq__, read_column(output, "topic"), read_column(scored, "topic"))]
    print_result(name, "Sentmill, chosen count", output, agreement=f"{sum(matches) / len(matches):.3f}")


def measure_bertopic(name: str, source: Path, count: int, home: Path, python: Path, vectors: Path | None) -> None:
    output, options = home / "peer.csv", ["--vectors", vectors / f"{name}-test.npy"] if vectors else []
    run_timed(python, "-P", PEERS / "discovery.py", DEFAULT_ENCODER, source, output, "--count", count, *options)
    print_result(name, "BERTopic, true count", output, "counted")
    print_result(name, "BERTopic, true count, outliers assigned", output, "counted_assigned")
    print_result(name, "BERTopic, chosen count", output)
    print_result(name, "BERTopic, chosen count, outliers assigned", output, "assigned")


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=DATA_SETS, default=DATA_SETS)
    parser.add_argument("--peer-python", type=Path, help="measure BERTopic, with this interpreter, instead")
    parser.add_argument("--vectors", type=Path, help="a directory of NAME-test.npy files for BERTopic")
    options = parser.parse_args()
    print("| Data | Method | Topics | AMI | Same topic from the saved file |\n| --- | --- | ---: | ---: | ---: |")
    with TemporaryDirectory() as scratch:
        for name in options.only:
            rows, source = read_rows(options.data, name), Path(scratch) / "in.csv"
            with source.open("w", newline="", encoding="utf-8") as file:
                csv.writer(file).writerows([("text", "label"), *rows])
            arguments = name, source, len({label for _, label in rows}), Path(scratch)
            if options.peer_python:
                measure_bertopic(*arguments, options.peer_python, options.vectors)
            else:
                measure_sentmill(*arguments)


if __name__ == "__main__":
    main()
