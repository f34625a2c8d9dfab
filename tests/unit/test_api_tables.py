"""In-memory tables reach a job as the same texts, and get their results appended without any other change."""

from collections import namedtuple
from datetime import date
from decimal import Decimal
from io import StringIO
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sentmill.arguments import find_paths
from sentmill.jobs.kinds.embedding.spec import EmbeddingSpec
from sentmill.jobs.scoring.rows import RowReader
from sentmill.storage.errors import InputError
from sentmill.tables import adapt_table

RESULTS = pa.table(
    {
        "score": [0.5, None],
        "relevant": [True, None],
        "embedding": pa.array([[1, 2], None], pa.list_(pa.float32())),
        "error": [None, "missing text"],
    }
)


def read_as_job(data, column, directory):
    """Return each row's text as a job reads it, or None for a rejected row."""
    table = adapt_table(data)
    pq.write_table(table.convert_to_arrow(), directory / "data.parquet")
    reader = RowReader(EmbeddingSpec.parse({"text": [table.resolve_column(column)]}))
    rows = [row for batch in reader.read(directory / "data.parquet") for row in batch.to_pylist()]
    return [None if row["error"] else row["text:0"] for row in rows]


def build_unusual_frame():
    frame = pd.DataFrame(
        {
            "body": pd.Categorical(["a dog", None]),
            7: pd.array([1, None], "Int8"),
            "objects": [object(), {"a": {1}}],
            "complex": [1j, 2j],
            "sparse": pd.arrays.SparseArray([0, 1]),
            "period": pd.period_range("2020-01", periods=2, freq="M"),
            "empty_dicts": [{}, {}],
            "huge": [2**80, 1],
            "Score": [Decimal(1), date(2020, 1, 1)],
        }
    )
    frame.insert(1, "complex", ["x", "y"], allow_duplicates=True)
    frame.index = pd.MultiIndex.from_tuples([("a", 1), ("a", 1)], names=["group", "id"])
    frame.attrs["origin"] = "test"
    return frame


def test_pandas_index_dtypes_and_columns_are_unchanged(tmp_path):
    frame = build_unusual_frame()
    original = frame.copy()
    assert read_as_job(frame, "body", tmp_path) == ["a dog", None]
    result = adapt_table(frame).append_results(RESULTS)
    pd.testing.assert_frame_equal(frame, original)
    pd.testing.assert_frame_equal(result.iloc[:, : frame.shape[1]], original)
    assert list(result.columns[frame.shape[1] :]) == ["sentmill_score", "relevant", "embedding", "error"]
    assert result.attrs == {"origin": "test"}
    assert len(result[result["relevant"]]) == 1
    vector, missing_vector = result["embedding"]
    assert (vector.tolist(), vector.dtype, vector.flags.writeable, missing_vector) == ([1, 2], np.float32, True, None)


def test_pandas_multiindex_columns(tmp_path):
    frame = pd.DataFrame([["a", "b", 1], ["c", "d", 2]])
    frame.columns = pd.MultiIndex.from_tuples([("text", "en"), ("text", "de"), ("score", "old")])
    assert read_as_job(frame, ("text", "de"), tmp_path) == ["b", "d"]
    result = adapt_table(frame).append_results(RESULTS)
    assert result["sentmill_score"].iloc[0] == 0.5
    pd.testing.assert_frame_equal(result.iloc[:, :3], frame)


def test_a_label_takes_precedence_over_a_position(tmp_path):
    frame = pd.DataFrame([["a", "b", "c"]])
    assert [read_as_job(frame, column, tmp_path) for column in (0, 1, 3)] == [["a"], ["b"], ["c"]]


def test_a_duplicate_name_needs_a_position(tmp_path):
    table = pa.table([["a"], ["b"]], names=["text", "text"])
    with pytest.raises(InputError, match="2 columns named 'text'"):
        read_as_job(table, "text", tmp_path)
    assert read_as_job(table, 2, tmp_path) == ["b"]


@pytest.mark.parametrize("container", [list, lambda values: pd.Series(values, dtype=object)])
def test_mixed_values_are_read_as_text_or_rejected(container, tmp_path):
    texts = ["a dog", "half \ud83d", 42, 1.5, b"bytes"]
    rejected = [None, float("nan"), pd.NA, pd.NaT, " ", ["list"], object(), True, b"\xff"]
    expected = ["a dog", "half \ufffd", "42", "1.5", "bytes", *[None] * len(rejected)]
    assert read_as_job(container(texts + rejected), "text", tmp_path) == expected


@pytest.mark.parametrize(
    "data",
    [
        ("a", None),
        np.array(["a", ""]),
        [("a", 1), None],
        np.array([["a", "x"], ["", "y"]]),
        np.array([("a", 1), ("", 2)], [("body", "U5"), ("id", int)]),
        [namedtuple("Row", "body id")("a", 1), (None, 2)],
        [{"body": "a"}, {"id": 2}],
        {"body": ["a", None], "id": np.arange(2)},
        pd.Index(["a", None]),
        pd.Series(["a", None], dtype="string[python]"),
        pl.Series(["a", None], dtype=pl.Categorical),
        pl.Series(["a", None], dtype=pl.Enum(["a"])),
        pl.Series(["a", None], dtype=pl.Object),
        pl.DataFrame({"body": ["a", None], "id": pl.Series([1, 2], dtype=pl.Int128)}),
        pa.chunked_array([["a"], [None]], pa.string()),
        pa.array(["a", None], pa.string_view()),
        pa.RunEndEncodedArray.from_arrays([1, 2], ["a", None]),
    ],
    ids=lambda data: type(data).__name__,
)
def test_every_kind_of_input_gives_the_same_texts(data, tmp_path):
    assert read_as_job(data, 1, tmp_path) == ["a", None]
    assert adapt_table(data).append_results(RESULTS) is not data


def test_the_result_has_the_kind_of_the_input():
    def append_scores(data):
        return adapt_table(data).append_results(RESULTS.select(["score"]))

    frame = pl.DataFrame({"text": pl.Series(["a", "b"], dtype=pl.Categorical)})
    expected_frame = frame.with_columns(score=pl.Series([0.5, None]))
    assert append_scores(frame).equals(expected_frame)
    assert append_scores(frame).schema == expected_frame.schema
    assert append_scores(frame.lazy()).collect().equals(expected_frame)
    assert append_scores(frame["text"]).equals(expected_frame)
    for build in (pa.table, pa.record_batch):
        expected = build({"text": ["a", "b"], "score": [0.5, None]}, metadata={"origin": "test"})
        assert append_scores(expected.select(["text"])).equals(expected, check_metadata=True)
    assert append_scores({"id": (1, 2)}) == {"id": (1, 2), "score": [0.5, None]}
    assert append_scores(iter("ab")) == [{"text": "a", "score": 0.5}, {"text": "b", "score": None}]
    assert append_scores([("a", "b"), ("c", "d")])[0] == {"column_1": "a", "column_2": "b", "score": 0.5}
    records = [{"score": 1}, {"id": 2}]
    assert append_scores(records) == [{"score": 1, "sentmill_score": 0.5}, {"id": 2, "sentmill_score": None}]
    assert records == [{"score": 1}, {"id": 2}]
    series_result = append_scores(pd.Series(["a", "b"], index=[9, 3], name="body"))
    assert (list(series_result.columns), series_result.loc[9, "score"]) == (["body", "score"], 0.5)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (42, "type int"),
        (b"text", "type bytes"),
        (StringIO("text\na\n"), "open file"),
        ({"text": "one text"}, "not a column"),
        ({"a": [1], "b": [1, 2]}, "equally long"),
        ([("a", "b"), ("c",)], "index 1"),
        ([("a", "b"), "cd"], "index 1"),
        ([{"text": "a"}, "b"], "index 1"),
    ],
)
def test_malformed_data_is_refused(data, message):
    with pytest.raises(InputError, match=message):
        adapt_table(data)


def test_paths_are_told_from_texts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.csv").touch()
    Path("news").mkdir()
    assert find_paths(["a.csv", "misspelled.csv"], prefer_texts=False) == [Path("a.csv"), Path("misspelled.csv")]
    assert find_paths(["news", Path("b")], prefer_texts=True) == [Path("news"), Path("b")]
    assert find_paths(["a.csv"], prefer_texts=True) == [Path("a.csv")]
    assert find_paths(["news"], prefer_texts=True) == []
    assert find_paths(["news", "", ".", "x" * 300, "nul\0", "~nobody"], prefer_texts=False) == []
