"""Precision, recall and F1 of `dedupe` and semhash on labeled pairs, all with their defaults.

A set's distinct texts form one file. A pair counts as found if its two texts end up in one group.
"""

import csv
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow as pa
import pyarrow.csv
from common import PEERS, SENTMILL, create_argument_parser, read_columns, run_timed

from sentmill.jobs.scoring.spec import DEFAULT_ENCODER

Pairs = list[tuple[str, str, bool]]
MIN_RATING = 4


def read_rows(path: Path, delimiter: str = "\t") -> list[list[str]]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file, delimiter=delimiter, quoting=csv.QUOTE_NONE))


def read_pair_sets(data: Path) -> dict[str, Pairs]:
    """Return the test pairs. The defaults were chosen on training and development splits, and on even Abt ids."""
    abt, buy = ({row[0]: row[1] for row in read_rows(data / f"abt-buy/{name}.csv", "|")} for name in ("abt", "buy"))
    matches = [(abt[a], buy[b]) for a, b in read_rows(data / "abt-buy/gt.csv", "|")[1:] if int(a) % 2]
    sick, sts = read_rows(data / "sick/SICK_test_annotated.txt")[1:], read_rows(data / "stsbenchmark/sts-test.csv")
    return {
        "STS Benchmark": [(row[5], row[6], float(row[4]) >= MIN_RATING) for row in sts],
        "MRPC": [(row[3], row[4], row[0] == "1") for row in read_rows(data / "mrpc/msr_paraphrase_test.txt")[1:]],
        "SICK": [(row[1], row[2], float(row[3]) >= MIN_RATING and row[4] != "CONTRADICTION") for row in sick],
        # Every other combination of an Abt name and a Buy name is a negative pair.
        "Abt-Buy": [(a, b, row == other) for row, (a, _) in enumerate(matches) for other, (_, b) in enumerate(matches)],
    }


def measure_groups(output: Path, pairs: Pairs) -> str:
    texts, kept_rows, *_ = read_columns(output)
    groups = {text: int(kept or row) for row, (text, kept) in enumerate(zip(texts, kept_rows, strict=True), 1)}
    found = [is_duplicate for first, second, is_duplicate in pairs if groups[first] == groups[second]]
    correct_count, positive_count = sum(found), sum(pair[2] for pair in pairs)
    f1 = 2 * correct_count / (len(found) + positive_count)
    return f"{correct_count / max(len(found), 1):.2f}, {correct_count / positive_count:.2f}, {f1:.3f}"


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--model", default=DEFAULT_ENCODER)
    parser.add_argument("--peers", type=Path, help="the Python of the environment with semhash")
    options = parser.parse_args()
    pair_sets = read_pair_sets(options.data)
    with TemporaryDirectory() as scratch:
        paths = [Path(scratch, f"{index}.csv") for index in range(len(pair_sets))]
        for path, pairs in zip(paths, pair_sets.values(), strict=True):
            texts = list(dict.fromkeys(text for pair in pairs for text in pair[:2]))
            pyarrow.csv.write_csv(pa.table({"text": texts}), path)

        def print_row(name: str) -> None:
            cells = map(measure_groups, (path.with_suffix(".out.csv") for path in paths), pair_sets.values())
            print(f"| {name} | {' | '.join(cells)} |", flush=True)

        print(f"| Precision, recall, F1 | {' | '.join(pair_sets)} |\n" + "| --- " * (len(pair_sets) + 1) + "|")
        for path in paths:
            flags = ("--model", options.model, "-o", path.with_suffix(".out.csv"))
            run_timed(*SENTMILL, "dedupe", path, *flags, home=Path(scratch, "home"))
        print_row("Sentmill")
        for name, flags in {"its default encoder": (), "the same encoder": ("--model", options.model)}.items():
            if options.peers:
                run_timed(options.peers, PEERS / "dedupe.py", "semhash", *paths, *flags)
                print_row(f"semhash, {name}")


if __name__ == "__main__":
    main()
