"""Any rows come through reading, sharding, merging and writing once, in order and unchanged.

Files are made and read back by other libraries than the ones under test. No model runs: a row's score is its text.
"""

import csv
import json

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter
from hypothesis import given, settings
from hypothesis import strategies as st
from openpyxl.utils.escape import unescape

from sentmill.jobs.data import shards
from sentmill.jobs.kinds.topics.spec import TopicsSpec
from sentmill.jobs.scoring.results import merge_result_shards
from sentmill.jobs.scoring.rows import RowReader
from sentmill.jobs.scoring.shard_sizing import ShardLimits
from sentmill.jobs.scoring.staging import ShardWriter
from sentmill.storage.artifacts import Store
from sentmill.storage.tables.batch import BATCH_ROWS
from sentmill.storage.tables.formats import get_format
from sentmill.storage.tables.writing import write_table

EXTENSIONS = ["csv", "tsv", "jsonl", "json", "parquet", "xlsx"]
NAMES = ["id", "text", "note"]
DELIMITERS = {".csv": ",", ".tsv": "\t"}

cells = st.text(st.sampled_from("ab ,;|\t\"'\r\n\\é日😀=<&\u2028"), max_size=12) | st.sampled_from(
    ["007", "NA", "null", "1,5", "1e5", "true", "=A1", "2024-02-29", "text"]
)
files = st.lists(st.lists(st.tuples(cells, cells), min_size=1, max_size=9), min_size=1, max_size=3)


def save_rows(path, rows):
    records = [dict(zip(NAMES, row, strict=True)) for row in rows]
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(records), path, row_group_size=2)
    elif path.suffix == ".xlsx":
        with xlsxwriter.Workbook(path, {"strings_to_formulas": False}) as workbook:
            sheet = workbook.add_worksheet()
            for number, row in enumerate([NAMES, *rows]):
                sheet.write_row(number, 0, row)
    elif path.suffix in DELIMITERS:
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file, delimiter=DELIMITERS[path.suffix]).writerows([NAMES, *rows])
    else:
        path.write_text(
            json.dumps(records, indent=1) if path.suffix == ".json" else "\n".join(map(json.dumps, records))
        )
    return path


def load_rows(path):
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pylist()
    if path.suffix == ".xlsx":
        names, *rows = openpyxl.load_workbook(path).active.values
        return [
            {name: unescape(cell) if isinstance(cell, str) else cell for name, cell in zip(names, row, strict=True)}
            for row in rows
        ]
    with path.open(newline="", encoding="utf-8") as file:
        if path.suffix in DELIMITERS:
            return list(csv.DictReader(file, delimiter=DELIMITERS[path.suffix]))
        return json.load(file) if path.suffix == ".json" else [*map(json.loads, file)]


def round_trip_shards(paths, directory, shard_rows):
    store, reader = Store(str(directory / "store")), RowReader(TopicsSpec(text=["text"], quoting="csv"))
    writer = ShardWriter(store, "staged", directory, ShardLimits(shard_rows, shard_rows), lambda rows: None)
    for path in paths:
        for table in reader.read(path):
            writer.add(table)
    writer.close()
    results = []
    for number, (artifact, rows) in enumerate(writer.shards):
        shard = shards.read_shard(store.get(artifact, directory))
        assert len(shard) == rows <= shard_rows
        results.append(shards.write_shard(shard.rename_columns({f"{shards.TEXT}0": "score"}), directory / str(number)))
    return merge_result_shards(results, False, lambda: None)


@pytest.mark.parametrize("output", EXTENSIONS)
@settings(derandomize=True, deadline=None, max_examples=20)
@given(files=files, shard_rows=st.integers(1, 12), data=st.data())
def test_rows_survive_the_round_trip(tmp_path_factory, output, files, shard_rows, data):
    directory = tmp_path_factory.mktemp("trip")
    tables = [[(f"{file}-{row}", *pair) for row, pair in enumerate(pairs)] for file, pairs in enumerate(files)]
    paths = [
        save_rows(directory / f"in{index}.{data.draw(st.sampled_from(EXTENSIONS))}", rows)
        for index, rows in enumerate(tables)
    ]
    path = directory / f"out.{output}"
    write_table(round_trip_shards(paths, directory, shard_rows), path, get_format(path), compress=False)
    actual = [(*(row[name] or "" for name in [*NAMES, "score"]), bool(row["error"])) for row in load_rows(path)]
    assert actual == [(*row, row[1], not row[1].strip()) for rows in tables for row in rows]


@pytest.mark.parametrize("output", ["csv", "parquet", "xlsx"])
def test_a_sheet_whose_columns_change_type_in_a_late_batch(tmp_path, output):
    notes = [None] * BATCH_ROWS + [7] * BATCH_ROWS + [None] * BATCH_ROWS + ["seven"]
    source = save_rows(tmp_path / "in.xlsx", [(number, "so good", note) for number, note in enumerate(notes)])
    path = tmp_path / f"out.{output}"
    write_table(round_trip_shards([source], tmp_path, 5000), path, get_format(path), compress=False)
    assert [(int(row["id"]), str(row["note"] or "")) for row in load_rows(path)] == [
        (number, str(note or "")) for number, note in enumerate(notes)
    ]
