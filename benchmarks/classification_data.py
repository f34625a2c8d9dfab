"""Public classification data as (text, label) rows, and a Sentmill home for benchmarks that use the Python API."""

import csv
import gzip
import json
import os
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import chdir, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

from common import build_environment, read_columns

Rows = list[tuple[str, str]]
DATA_SETS = ("banking77", "clinc150", "trec", "ag_news")


def read_splits(data: Path, name: str) -> tuple[Rows, Rows]:
    """Return the training and test rows. For AG News they are the first 5,600 and the last 2,000 of its test file."""
    if name == "banking77":
        splits = [zip(*read_columns(data / f"banking77/{split}.csv"), strict=True) for split in ("train", "test")]
    elif name == "clinc150":
        content = json.loads(gzip.decompress((data / "clinc150/data_full.json.gz").read_bytes()))
        splits = [map(tuple, content[split]) for split in ("train", "test")]
    elif name == "trec":
        files = ((data / "trec" / file).read_text("latin-1") for file in ("train_5500.label", "TREC_10.label"))
        splits = [[(line.partition(" ")[2], line.partition(":")[0]) for line in text.splitlines()] for text in files]
    else:
        classes = (data / "ag_news/classes.txt").read_text().splitlines()
        news = zip(*read_columns(data / "ag_news/test.csv", header=False), strict=True)
        rows = [(f"{title}. {text}", classes[int(number) - 1]) for number, title, text in news]
        splits = [rows[:-2000], rows[-2000:]]
    return list(splits[0]), list(splits[1])


def sample_per_class(rows: Rows, count: int, seed: int) -> Rows:
    by_label = defaultdict(list)
    for row in random.Random(seed).sample(rows, len(rows)):
        by_label[row[1]].append(row)
    return [row for class_rows in by_label.values() for row in class_rows[:count]]


def write_rows(path: str, rows: Sequence[Sequence[str]]) -> str:
    with Path(path).open("w", newline="") as file:
        csv.writer(file).writerows([("text", "label")[: len(rows[0])], *rows])
    return path


@contextmanager
def enter_temporary_home(home: Path | None = None) -> Iterator[Path]:
    """Run the block in a temporary directory, with `home` or a new one as SENTMILL_HOME, which it yields."""
    with TemporaryDirectory() as scratch:
        home = home.absolute() if home else Path(scratch, "home")
        with chdir(scratch), patch.dict(os.environ, build_environment(home), clear=True):
            yield home
