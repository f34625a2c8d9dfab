"""Files far beyond the limits are refused without being read whole. They are gzipped, so they cost no disk."""

import gzip
import json
import tracemalloc
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sentmill.jobs.kinds.topics.spec import TopicsSpec
from sentmill.jobs.scoring.rows import RowReader
from sentmill.storage.errors import InputError
from sentmill.storage.tables.limits import MAX_CHARACTERS, MAX_COLUMNS

MEGABYTE = b"word " * 200_000
LINES = (b"word " * 199 + b"word\n") * 1000


def write_repeated(path, start, megabyte, megabytes, end):
    path.write_bytes(gzip.compress(start) + gzip.compress(megabyte) * megabytes + gzip.compress(end))
    return path


def count_rows(path):
    return sum(map(len, RowReader(TopicsSpec(text=["text"])).read(path)))


@pytest.mark.parametrize(
    ("name", "start", "megabyte", "end", "message"),
    [
        ("in.csv.gz", b"id,text\n1,", MEGABYTE, b"\n", "Line 2 of"),
        ("in.csv.gz", b'id,text\n1,fine\n2,"', LINES, b'"\n3,fine\n', "text that starts on line 3 of"),
        ("in.jsonl.gz", b'{"text": "', MEGABYTE, b'"}\n', "Line 1 of"),
        ("in.json.gz", b'[{"text": "fine"}, {"text": "', MEGABYTE, b'"}]', "Item 2 of"),
    ],
    ids=["line", "quoted-lines", "json-line", "json-item"],
)
def test_a_cell_of_200_megabytes_is_refused_in_less_memory(tmp_path, name, start, megabyte, end, message):
    path = write_repeated(tmp_path / name, start, megabyte, 200, end)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=f"{message} .* is longer than 16,000,000 characters"):
            count_rows(path)
        assert tracemalloc.get_traced_memory()[1] < 150e6
    finally:
        tracemalloc.stop()


def test_cells_within_the_limit_are_read(tmp_path):
    assert count_rows(write_repeated(tmp_path / "in.csv.gz", b'id,text\n1,"', LINES, 15, b'"\n2,fine\n')) == 2
    item = b'{"text": "' + MEGABYTE * 7 + b'"},'
    assert count_rows(write_repeated(tmp_path / "in.json.gz", b"[", item, 6, b'{"text": "last"}]')) == 7


def test_an_unbalanced_quote_far_from_any_other_affects_only_its_row(tmp_path):
    rows = LINES.replace(b"word\n", b"a,bc\n")
    assert (
        count_rows(write_repeated(tmp_path / "in.csv.gz", b'id,text\n1,"open\n', rows, 17, b'2,"so, good"\n')) == 17_002
    )


def test_a_parquet_text_has_the_same_limit(tmp_path):
    pq.write_table(pa.table({"text": ["x" * (MAX_CHARACTERS + 1)]}), tmp_path / "in.parquet")
    with pytest.raises(InputError, match="longer than 16,000,000"):
        count_rows(tmp_path / "in.parquet")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("in.csv", "text" + ",x" * MAX_COLUMNS),
        ("in.csv", "id,text\n" + "1,fine\n" * 200 + "x," * 1_000_000),
        ("in.jsonl", json.dumps(dict.fromkeys(["text", *range(MAX_COLUMNS)], "a"))),
    ],
    ids=["header", "late-row", "json-keys"],
)
def test_excess_columns_are_refused(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match="more than 16,384 columns"):
        count_rows(tmp_path / name)


def test_a_workbook_that_unzips_to_gigabytes_is_refused_unread(tmp_path):
    with zipfile.ZipFile(tmp_path / "in.xlsx", "w") as archive:
        archive.writestr("xl/sharedStrings.xml", "")
        archive.getinfo("xl/sharedStrings.xml").file_size = 2 << 30
    with pytest.raises(InputError, match="more than 1 GiB"):
        count_rows(tmp_path / "in.xlsx")
