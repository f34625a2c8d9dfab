import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sentmill.jobs.data.shards import ERROR, TEXT
from sentmill.jobs.kinds.topics.spec import TopicsSpec
from sentmill.jobs.scoring.rows import RowReader
from sentmill.storage.errors import InputError
from sentmill.storage.tables.batch import BATCH_ROWS


@pytest.fixture
def read_texts(tmp_path):
    """A function that returns the text of each row of `files`, or None for a rejected row."""

    def read_texts(files, **options):
        reader, rows = RowReader(TopicsSpec(**options)), []
        for name, content in files.items():
            if isinstance(content, pa.Table):
                pq.write_table(content, tmp_path / name)
            else:
                (tmp_path / name).write_text(content)
            for table in reader.read(tmp_path / name):
                rows += table.to_pylist()
        return [None if row[ERROR] else row[f"{TEXT}0"] for row in rows]

    return read_texts


@pytest.mark.parametrize("bad_row", ["1", "1,cut, in two", '1,"open, still'])
@pytest.mark.parametrize("good_row_count", [0, 1, 3])
def test_a_bad_first_row_of_a_small_file_is_the_only_one_rejected(read_texts, bad_row, good_row_count):
    assert (
        read_texts({"in.csv": f"id,text\n{bad_row}\n" + "2,so good\n" * good_row_count})
        == [None] + ["so good"] * good_row_count
    )


def test_a_bad_json_line_shifts_no_position(read_texts):
    assert read_texts({"in.jsonl": '{oops\n{"id": 1, "body": "so good"}\n'}, text=["2"]) == [None, "so good"]


def test_a_json_key_may_first_appear_late(read_texts):
    files = {"in.jsonl": "{}\n" * BATCH_ROWS + '{"Body": "so good"}\n'}
    assert read_texts(files, text=["body"]) == [None] * BATCH_ROWS + ["so good"]
    with pytest.raises(InputError, match="empty objects"):
        read_texts(files)


def test_json_lists_are_not_taken_for_the_text(read_texts):
    assert read_texts({"in.jsonl": '{"tags": ["very urgent"], "body": "so good"}\n'}) == ["so good"]
    files = {"in.jsonl": '{"data": [{"text": "so good"}]}'}
    with pytest.raises(InputError, match=r"--text data\.0\.text"):
        read_texts(files)
    with pytest.raises(InputError, match="holds lists or records"):
        read_texts(files, text=["data"])


def test_later_files_are_matched_by_name_and_their_bad_rows_stop_nothing(read_texts):
    files = {"a.csv": "id,Body\n1,first\n", "b.tsv": "BODY\tid\nsecond\t2\n", "c.jsonl": "{oops\n"}
    assert read_texts(files, text=["2"]) == ["first", "second", None]


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (pa.array(["so good", None], pa.string_view()), ["so good", None]),
        (pa.array([b"so good", b"\xff"]), ["so good", None]),
        (pa.nulls(2), [None, None]),
    ],
)
def test_parquet_text_of_any_type(read_texts, column, expected):
    assert read_texts({"in.parquet": pa.table({"id": [1, 2], "text": column})}) == expected


def test_the_first_file_shows_where_the_header_of_a_later_one_is(read_texts):
    assert read_texts({"a.csv": "Antwort\nso weit gut\n", "b.csv": "Antwort\ngut\n"}) == ["so weit gut", "gut"]
    assert read_texts({"a.txt": "so good\n", "b.txt": "text\nfine\n"}) == ["so good", "text", "fine"]
