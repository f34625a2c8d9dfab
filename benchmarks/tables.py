"""Read every public table as a job does, and check it against its published row count and the csv module.

Only the text columns and `--no-header` are options. Each table is also saved as .xlsx and read again.
"""

import csv
import gzip
import sys
import tempfile
from itertools import zip_longest
from pathlib import Path

import xlsxwriter
from common import create_argument_parser

from sentmill.jobs.data import shards
from sentmill.jobs.kinds.relatedness.spec import RelatednessSpec
from sentmill.jobs.kinds.topics.spec import TopicsSpec
from sentmill.jobs.scoring.rows import RowReader

LITERAL_TABS = {"delimiter": "\t", "quoting": csv.QUOTE_NONE}
QUOTED_TABS = {"delimiter": "\t"}
COMMAS = {}

# Directory, its publishers' dialect, whether it has a header, its text columns, and the rows in each file.
TABLES = [
    (
        "sick",
        LITERAL_TABS,
        True,
        "23",
        {"SICK_train.txt": 4500, "SICK_trial.txt": 500, "SICK_test_annotated.txt": 4927},
    ),
    ("stsbenchmark", LITERAL_TABS, False, "67", {"sts-train.csv": 5749, "sts-dev.csv": 1500, "sts-test.csv": 1379}),
    ("mrpc", LITERAL_TABS, True, "45", {"msr_paraphrase_train.txt": 4076, "msr_paraphrase_test.txt": 1725}),
    (
        "wikiqa",
        LITERAL_TABS,
        False,
        "12",
        {"WikiQA-train.txt.gz": 20360, "WikiQA-dev.txt": 2733, "WikiQA-test.txt": 6165},
    ),
    ("wikiqa", LITERAL_TABS, True, "26", {"WikiQA-dev.tsv": 2733, "WikiQA-test.tsv": 6165}),
    ("banking77", COMMAS, True, "1", {"train.csv": 10003, "test.csv": 3080}),
    ("ag_news", COMMAS, False, "3", {"test.csv": 7600}),
    ("goemotions", QUOTED_TABS, False, "1", {"train.tsv.gz": 43410, "dev.tsv": 5426, "test.tsv": 5427}),
]


def read_with_csv_module(path: Path, dialect: dict) -> list[list[str]]:
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file, **dialect))


def read_as_job(path: Path, has_header: bool, text_columns: str) -> tuple[list[list[str]], int]:
    """Return the rows of `path`, and the number of rejected rows."""
    spec = (TopicsSpec if len(text_columns) == 1 else RelatednessSpec)(
        text=list(text_columns), header=None if has_header else False
    )
    rows, rejected_count = [], 0
    for table in RowReader(spec).read(path):
        columns = (table[name].to_pylist() for name in shards.list_columns_with_prefix(shards.CELL, table))
        rows += ([cell for cell in row if cell is not None] for row in zip(*columns, strict=True))
        rejected_count += len(table) - table[shards.ERROR].null_count
    return rows, rejected_count


def save_as_sheet(rows: list[list[str]], path: Path) -> Path:
    with xlsxwriter.Workbook(path) as workbook:
        sheet = workbook.add_worksheet()
        for row_index, row in enumerate(rows):
            for column, cell in enumerate(row):
                sheet.write_string(row_index, column, cell)
    return path


def main() -> None:
    data, failure_count = create_argument_parser(__doc__).parse_args().data, 0
    print("| File | Published | Read | Rejected | Rows that differ | The same as .xlsx |\n| --- |" + " ---: |" * 5)
    for directory, dialect, has_header, text_columns, counts in TABLES:
        for name, published in counts.items():
            expected = read_with_csv_module(data / directory / name, dialect)
            rows, rejected_count = read_as_job(data / directory / name, has_header, text_columns)
            with tempfile.TemporaryDirectory() as scratch:
                sheet_rows, _ = read_as_job(save_as_sheet(expected, Path(scratch, "in.xlsx")), has_header, text_columns)
            differing = [
                sum(candidate != baseline for candidate, baseline in zip_longest(actual_rows, expected[has_header:]))
                for actual_rows in (rows, sheet_rows)
            ]
            print(
                f"| {directory}/{name} | {published:,} | {len(rows):,} "
                f"| {rejected_count} | {differing[0]} | {differing[1]} |"
            )
            failure_count += len(rows) != published or rejected_count > 0 or any(differing)
    sys.exit(f"{failure_count} files were misread." if failure_count else 0)


if __name__ == "__main__":
    main()
