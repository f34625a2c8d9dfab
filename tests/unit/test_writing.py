import csv
import datetime
import gzip
import json
from decimal import Decimal
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sentmill.storage.tables.formats import get_format, is_gzip
from sentmill.storage.tables.options import ReadOptions
from sentmill.storage.tables.reading import read_table
from sentmill.storage.tables.writing import TableStream, write_table


def write_batches(path, *batches):
    columns = {}
    for batch in batches:
        for field in batch.schema:
            columns.setdefault(field.name, set()).add(field.type)

    def read(names):
        return (batch.select([name for name in names if name in batch.column_names]) for batch in batches)

    write_table(TableStream(columns, sum(map(len, batches)), read), path, get_format(path), is_gzip(path))
    return path


def read_batches(path, **options):
    return [batch.cells for batch in read_table(path, ReadOptions(**options))]


cells = st.text(st.sampled_from('ab ,;\t"\r\n\\é日\0=\u2028'), max_size=8)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(rows=st.lists(st.tuples(cells, cells), min_size=1, max_size=6), extension=st.sampled_from(["csv", "tsv"]))
def test_any_cells_survive_writing_and_reading(tmp_path_factory, rows, extension):
    rows = [*rows, ("last", "row")]  # Empty rows at the very end are not read back.
    table = pa.table({"a": [a for a, _ in rows], "b": [b for _, b in rows]})
    path = write_batches(tmp_path_factory.getbasetemp() / f"cells.{extension}", table)
    with path.open(newline="", encoding="utf-8") as file:
        assert [*map(tuple, csv.reader(file, delimiter="," if extension == "csv" else "\t"))] == [("a", "b"), *rows]
    delimiter = "," if extension == "csv" else "tab"
    assert read_batches(path, header=True, encoding="utf-8", quoting="csv", delimiter=delimiter)[0].equals(table)


def test_json_values_pass_through_as_written(tmp_path):
    lines = '{"n": 1.10, "big": 123456789012345678901234567890, "tags": [1, {"a": null}]}\n{"n": null, "s": "007"}\n'
    (tmp_path / "in.jsonl").write_text(lines)
    batches = read_batches(tmp_path / "in.jsonl")
    assert write_batches(tmp_path / "out.jsonl", *batches).read_text() == lines
    assert write_batches(tmp_path / "out.csv", *batches).read_text().splitlines() == [
        "n,big,tags,s",
        '1.10,123456789012345678901234567890,"[1, {""a"": null}]",',
        ",,,007",
    ]


def test_json_becomes_typed_parquet_only_where_nothing_is_lost(tmp_path):
    batches = []
    for line in ('{"n": 1, "mixed": 1, "id": 9007199254740993, "l": ["a"]}', '{"n": 2.5, "mixed": "x", "id": 0.5}'):
        (tmp_path / "in.jsonl").write_text(line)
        batches += read_batches(tmp_path / "in.jsonl")
    assert pq.read_table(write_batches(tmp_path / "out.parquet", *batches)).to_pydict() == {
        "n": [1.0, 2.5],
        "mixed": ["1", "x"],
        "id": ["9007199254740993", "0.5"],
        "l": [["a"], None],
    }


def test_typed_cells_are_written_in_readable_form(tmp_path):
    table = pa.table(
        {
            "day": [datetime.date(2024, 2, 29), None],
            "price": [Decimal("1.50"), None],
            "fraction": pa.array([0.1, float("nan")], pa.float32()),
            "tags": [["a", "b"], None],
            "ok": [True, None],
        }
    )
    assert write_batches(tmp_path / "out.csv", table).read_text().splitlines()[1:] == [
        '2024-02-29,1.50,0.1,"[""a"",""b""]",true',
        ",,,,",
    ]
    assert json.loads(write_batches(tmp_path / "out.json", table, table).read_text())[2:] == [
        {"day": "2024-02-29", "price": "1.50", "fraction": 0.1, "tags": ["a", "b"], "ok": True},
        dict.fromkeys(table.column_names),
    ]


@pytest.mark.parametrize("rows", [3, 5000])
def test_vectors_are_exact_in_every_format_and_nulls_keep_their_index(tmp_path, rows):
    matrix = np.random.default_rng(0).normal(size=(rows, 4)).astype(np.float32)
    table = pa.table({"embedding": pa.array([None, *matrix], pa.list_(pa.float32()))})
    saved = np.load(write_batches(tmp_path / "out.npy", table))
    assert np.isnan(saved[0]).all()
    assert np.array_equal(saved[1:], matrix)
    with gzip.open(write_batches(tmp_path / "out.jsonl.gz", table)) as file:
        first, *rest = (json.loads(line)["embedding"] for line in file)
    assert first is None
    assert np.array_equal(np.array(rest, np.float32), matrix)


TIMESTAMP = pa.array([1_700_000_000_123_456_789], pa.timestamp("ns"))


@pytest.mark.parametrize(
    ("column", "text", "value"),
    [
        (pa.array(["a,b"], pa.large_string()), "a,b", "a,b"),
        (pa.array(["a"], pa.string_view()), "a", "a"),
        (pa.array(["a"]).dictionary_encode(), "a", "a"),
        (pa.nulls(1), "", None),
        (TIMESTAMP, "2023-11-14 22:13:20.123456789", "2023-11-14 22:13:20.123456789"),
        (
            pa.StructArray.from_arrays([TIMESTAMP], ["at"]),
            '{"at":"2023-11-14 22:13:20.123456789"}',
            {"at": "2023-11-14 22:13:20.123456789"},
        ),
        (pa.array([float("-inf")]), "-inf", None),
        (pa.array([b"hi"]), "hi", "hi"),
        (pa.array([b""]), "", ""),
        (pa.array([b"\xff\x00"]), "/wA=", "/wA="),
        (pa.array([UUID(int=5).bytes], pa.uuid()), str(UUID(int=5)), str(UUID(int=5))),
        (pa.array(['{"a":\n1}'], pa.json_()), '{"a":\n1}', {"a": 1}),
    ],
)
def test_parquet_types_reach_every_format(tmp_path, column, text, value):
    source = pa.table({"n": [1], "cell": column})
    pq.write_table(pa.concat_tables([source] * 3), tmp_path / "in.parquet", row_group_size=1)
    batches = [batch for batch in read_batches(tmp_path / "in.parquet") if len(batch)]
    with write_batches(tmp_path / "out.csv", *batches).open(newline="") as file:
        assert [row["cell"] for row in csv.DictReader(file)] == [text] * 3
    lines = write_batches(tmp_path / "out.jsonl", *batches).read_text().splitlines()
    assert [json.loads(line)["cell"] for line in lines] == [value] * 3
    assert pq.read_table(write_batches(tmp_path / "out.parquet", *batches)).num_rows == 3
