"""Measure the time and peak memory of `evaluate`, with a static model so that the rows' handling dominates."""

import csv
import random
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory

from common import SENTMILL, create_argument_parser, read_columns, run_timed

STATIC_MODEL = "minishlab/potion-base-8M"


def write_test_rows(data: Path, path: Path, row_count: int, sentence_count: int) -> None:
    """Write rows that each join `sentence_count` Banking77 test messages of one intent."""
    texts_by_label, rng = defaultdict(list), random.Random(0)
    for text, label in zip(*read_columns(data / "banking77/test.csv"), strict=True):
        texts_by_label[label].append(text)
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(("text", "category"))
        for label in rng.choices(list(texts_by_label), k=row_count):
            writer.writerow((" ".join(rng.choices(texts_by_label[label], k=sentence_count)), label))


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[20_000, 200_000])
    parser.add_argument("--sentences", type=int, default=16, help="the messages in each row")
    parser.add_argument("--with-output", action="store_true", help="add --against, --require and -o")
    options = parser.parse_args()
    with TemporaryDirectory() as scratch:
        home, source = Path(scratch, "home"), Path(scratch, "test.csv")
        train = ("train", "topics", options.data / "banking77/train.csv", "--frozen", "--model", STATIC_MODEL)
        run_timed(*SENTMILL, *train, "--name", "m", home=home)
        flags = ("--against", "m", "--require", "accuracy>0.5", "-o", Path(scratch, "out.csv"), "--overwrite")
        for row_count in options.rows:
            write_test_rows(options.data, source, row_count, options.sentences)
            command = ("evaluate", "m", source, "--json", *(flags if options.with_output else ()))
            run = run_timed(*SENTMILL, *command, home=home, watch_memory=True)
            print(
                f"{row_count:,} rows ({source.stat().st_size / 1e6:,.0f} MB): {run.seconds:.1f} s, peak private memory "
                f"{run.peak_private_bytes / 1e6:,.0f} MB, accuracy {run.json_output['metrics']['accuracy']:.4f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
