"""Files as databases, Spark, pandas, survey tools and APIs export them."""

import bz2
import json
import lzma
import zipfile
from datetime import datetime

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter

from sentmill.jobs.data import shards
from sentmill.jobs.data.labeled_spec import LabeledSpec
from sentmill.jobs.data.labels import infer_topic_scheme
from sentmill.jobs.kinds.topics.spec import TopicsSpec
from sentmill.jobs.scoring.labeled_rows import find_columns, read_labeled_rows
from sentmill.jobs.scoring.rows import RowReader
from sentmill.storage.errors import InputError
from sentmill.storage.tables.losses import describe_rewrite_loss
from sentmill.storage.tables.options import ReadOptions
from sentmill.storage.tables.reading import SkippedFilesWarning, find_tables, read_table

TEXTS = ["The door is stuck", "My screen stays dark"]
CSV = "id,text\n1,The door is stuck\n2,My screen stays dark\n"
RECORDS = [{"id": index, "text": text} for index, text in enumerate(TEXTS)]
LATE_ROW_COUNT = 9000


@pytest.fixture
def write_file(tmp_path):
    def write_file(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, pa.Table):
            pq.write_table(content, path)
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write_file


def read_texts(path, **options):
    """Return the text of each row, or its error in angle brackets."""
    reader = RowReader(TopicsSpec(**options))
    return [
        f"<{error}>" if error else texts[0]
        for file in find_tables([path])
        for table in reader.read(file)
        for texts, error in zip(shards.get_inputs(table), table[shards.ERROR].to_pylist(), strict=True)
    ]


def read_labels(path, known_labels=(), **options):
    paths, spec = find_tables([path]), LabeledSpec(**options)
    rows = read_labeled_rows(paths, spec, TopicsSpec, find_columns(paths[0], spec, TopicsSpec), known_labels)
    labels = infer_topic_scheme(rows.cells, None, None).parse(rows.cells)
    return [(texts[0], row_labels) for texts, row_labels in zip(rows.inputs, labels, strict=True)]


def test_a_directory_yields_every_compression_and_names_skipped_entries(write_file, tmp_path):
    write_file("a.csv.bz2", bz2.compress(CSV.encode()))
    write_file("b.csv.xz", lzma.compress(CSV.encode()))
    write_file("c.csv.zst", pa.compress(CSV.encode(), "zstd", asbytes=True))
    write_file("d.csv.lz4", pa.compress(CSV.encode(), "lz4", asbytes=True))
    with zipfile.ZipFile(tmp_path / "e.csv.zip", "w") as archive:
        archive.writestr("e.csv", CSV)
    for name in ("_temporary/0/a.csv", "_SUCCESS", "part-00000"):
        write_file(name, CSV)
    with pytest.warns(SkippedFilesWarning, match=r": _temporary, part-00000\. "):
        assert read_texts(tmp_path) == TEXTS * 5


def test_a_delta_table_is_refused(write_file, tmp_path):
    write_file("_delta_log/0.json", "{}")
    with pytest.raises(InputError, match="Delta Lake"):
        find_tables([tmp_path])


def test_partition_directories_become_columns(write_file, tmp_path):
    for value, text in zip(("a%2Fb", "__HIVE_DEFAULT_PARTITION__"), TEXTS, strict=True):
        write_file(f"year=2024/label={value}/part-0.parquet", pa.table({"text": [text]}))
    assert read_labels(tmp_path) == [(TEXTS[1], None), (TEXTS[0], ("a/b",))]


@pytest.mark.parametrize("preceding_row_count", [0, LATE_ROW_COUNT])
@pytest.mark.parametrize(
    ("name", "rows", "expected"),
    [
        ("in.csv", '1,"say \\"hi\\", then \\\\ go"\n2,\\\\host\n', ['say "hi", then \\ go', "\\\\host"]),
        ("in.csv", '1,"\\"two\nlines\\""\n2,"a, b"\n', ['"two\nlines"', "a, b"]),
        ("in.csv", '1,"C:\\new\\"\n2,"say ""hi"""\n', ["C:\\new\\", 'say "hi"']),
        ("in.csv", '1,"say \\"hi\\"\\\nnow"\n2,\\N\n', ['say "hi"\nnow', "<empty text in text>"]),
        ("in.tsv", "1\tone\\\ntwo\\\tthree\n2\t\\N\n", ["one\ntwo\tthree", "<empty text in text>"]),
        ("in.tsv", '\\N\t"one"\\ntwo \\\\N\n', ['"one"\ntwo \\N']),
        ("in.tsv", "1\tone\\\ntwo\n", ["one\ntwo"]),
        ("in.tsv", "1\tC:\\new\\\n2\tfine\n", ["C:\\new\\", "fine"]),
        ("in.csv", '1,one\rtwo\n"2",three\rfour\n', ["one\rtwo", "three\rfour"]),
    ],
)
def test_escapes_are_detected_anywhere_in_a_file(write_file, name, rows, expected, preceding_row_count):
    prefix = "id,text\n" + "0,plain text\n" * preceding_row_count
    path = write_file(name, (prefix.replace(",", "\t") if name == "in.tsv" else prefix) + rows)
    assert read_texts(path, text=["text"]) == ["plain text"] * preceding_row_count + expected


def test_the_quoting_option_overrides_detection(write_file):
    path = write_file("in.tsv", "id\ttext\n1\tone\\ntwo\n")
    assert read_texts(path) == ["one\\ntwo"]
    assert read_texts(path, quoting="sql") == ["one\ntwo"]


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_lone_carriage_return_is_text(write_file, line_end):
    assert read_texts(write_file("in.txt", line_end.join(["a\rb\rc\rd", "e", ""]))) == ["a\rb\rc\rd", "e"]


@pytest.mark.parametrize("first", ["Wrong item", "No response", "Bad review", "Missing key"])
def test_a_phrase_with_a_column_word_is_not_a_header(write_file, first):
    with pytest.raises(InputError, match="--no-header"):
        read_texts(write_file("in.csv", "\n".join([first, *TEXTS])))


@pytest.mark.parametrize("import_ids", ["", '"{""ImportId"":""_recordId""}","{""ImportId"":""QID1""}"\n'])
def test_survey_header_rows_are_skipped(write_file, import_ids):
    path = write_file("in.csv", f"ResponseId,Q1\nResponse ID,What happened?\n{import_ids}R_1,{TEXTS[0]}\n")
    assert read_texts(path, text=["Q1"]) == TEXTS[:1]


@pytest.mark.parametrize("footer", ['\n\n"All cases"\n"Copyright A, Inc."\n', ",\r\nAll cases,\r\n,\r\n"])
def test_a_footer_is_named_and_can_be_skipped(write_file, footer):
    path = write_file("in.csv", CSV + "3,plain text\n" * LATE_ROW_COUNT + footer)
    assert read_texts(path)[-2:] == ["<the file ends in a footer: pass --skip-footer 2 to skip it>"] * 2
    assert read_texts(path, skip_footer=2) == TEXTS + ["plain text"] * LATE_ROW_COUNT


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    "document",
    [
        {"title": "All open cases", "data": RECORDS},
        {"errors": [], "users": [{"name": "A"}], "tickets": RECORDS},
        {"status": "ok", "response": {"count": 2, "docs": RECORDS}},
        {"title": "All open cases", "data": TEXTS},
        {"id": [0, 1], "text": TEXTS},
        {"a7": RECORDS[0], "b2": RECORDS[1]},
    ],
)
def test_rows_are_found_in_a_json_object(write_file, document, indent):
    assert read_texts(write_file("in.json", json.dumps(document, indent=indent))) == TEXTS


@pytest.mark.parametrize("index", [[0, 1], ["x", "y"]])
@pytest.mark.parametrize("orient", ["columns", "index", "split", "table", "records"])
def test_every_pandas_orientation_is_read(write_file, orient, index):
    assert read_texts(write_file("in.json", pd.DataFrame(RECORDS, index).to_json(orient=orient))) == TEXTS


def test_several_json_arrays_need_a_key_and_a_single_row_stays_a_row(write_file):
    path = write_file("in.json", json.dumps({"train": RECORDS, "test": RECORDS[:1]}))
    with pytest.raises(InputError, match=r"train, test\. Choose one with --sheet"):
        read_texts(path)
    assert read_texts(path, sheet="test") == TEXTS[:1]
    assert read_texts(write_file("row.json", json.dumps({"text": "One row", "replies": RECORDS}))) == ["One row"]


@pytest.mark.parametrize("template", ["// exported\n{}\n", "```json\n{}\n```\n"])
def test_text_above_a_json_object_is_refused(write_file, template):
    with pytest.raises(InputError, match="text above its JSON object"):
        read_texts(write_file("in.json", template.format(json.dumps({"title": "All open cases", "data": RECORDS}))))


def test_half_a_surrogate_pair_becomes_a_replacement_character(write_file):
    texts = ["cut \ud83d", "\udc00 cut", "😀 \\ud83d"]
    path = write_file("in.jsonl", "\n".join(json.dumps({"text": text}) for text in texts))
    assert read_texts(path) == ["cut \ufffd", "\ufffd cut", "😀 \\ud83d"]


@pytest.mark.parametrize("name", ["in.jsonl", "in.parquet"])
def test_a_nested_field_is_named_and_never_replaced_by_a_guess(write_file, name):
    records = [{"author": "some user", "comment": {"body": text, "tags": ["a"]}} for text in TEXTS]
    path = write_file(
        name, "\n".join(map(json.dumps, records)) if name == "in.jsonl" else pa.Table.from_pylist(records)
    )
    assert read_texts(path, text=["comment.body"]) == TEXTS
    assert read_texts(path, text=["comment.tags.0+author"]) == ["a some user"] * 2
    with pytest.raises(InputError, match=r"--text comment\.body"):
        read_texts(path)
    with pytest.raises(InputError, match=r"no field 'comment\.bdy'"):
        read_texts(path, text=["comment.bdy"])


def test_columns_are_joined_unless_one_has_the_exact_name(write_file):
    path = write_file("in.csv", "Subject,body,label\nDoor,It is stuck,a\n,Only a body,b\nOnly a subject,,a\n,,b\n")
    expected = ["Door It is stuck", "Only a body", "Only a subject", "<empty text in Subject+body>"]
    assert read_texts(path, text=["subject+body"]) == read_texts(path, text=["1+2"], header=True) == expected
    assert read_labels(path, text=["subject+body"])[0] == ("Door It is stuck", ("a",))
    path = write_file("exact.csv", "a,b,a+b,a.b\nw,x,y,z\n")
    assert [read_texts(path, text=[name]) for name in ("a+b", "a.b", "a.b+b")] == [["y"], ["z"], ["z x"]]


def test_int96_timestamps_keep_distant_years(tmp_path):
    timestamps = [datetime(9999, 12, 31), datetime(1, 1, 1)]
    pq.write_table(pa.table({"day": timestamps}), tmp_path / "in.parquet", use_deprecated_int96_timestamps=True)
    assert next(read_table(tmp_path / "in.parquet", ReadOptions())).cells["day"].to_pylist() == timestamps


@pytest.mark.parametrize("is_categorical", [False, True])
def test_a_repeated_large_value_gives_small_batches(tmp_path, is_categorical):
    column = pa.DictionaryArray.from_arrays([0] * 3000 + [1] * 200, ["short", "x" * 500_000])
    pq.write_table(pa.table({"doc": column}), tmp_path / "in.parquet", store_schema=is_categorical)
    sizes = [(len(batch.cells), batch.cells.nbytes) for batch in read_table(tmp_path / "in.parquet", ReadOptions())]
    assert sum(row_count for row_count, _ in sizes) == 3200
    assert max(byte_count for _, byte_count in sizes) < 40e6


def test_a_strict_workbook_is_refused(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "plain.xlsx") as workbook:
        workbook.add_worksheet().write_column(0, 0, ["text", *TEXTS])
    with zipfile.ZipFile(tmp_path / "plain.xlsx") as source, zipfile.ZipFile(tmp_path / "in.xlsx", "w") as target:
        for name in source.namelist():
            namespaces = b"schemas.openxmlformats.org/officeDocument/2006", b"purl.oclc.org/ooxml/officeDocument"
            target.writestr(name, source.read(name).replace(*namespaces))
    with pytest.raises(InputError, match="Strict Open XML"):
        read_texts(tmp_path / "in.xlsx")


def test_fasttext_labels_are_separated_from_the_text(write_file):
    path = write_file("data.train", f"__label__a {TEXTS[0]}\n__label__b\t__label__a {TEXTS[1]}\nSo good __label__b\n")
    assert read_labels(path) == [(TEXTS[0], ("a",)), (TEXTS[1], ("a", "b")), ("So good", ("b",))]


def test_unicode_forms_of_a_label_are_one_class(write_file):
    path = write_file("in.csv", "text,label\nso good,caf\u00e9\nso bad,cafe\u0301\n")
    assert len({labels for _, labels in read_labels(path)}) == 1


def test_one_column_per_label_gives_several_labels(write_file):
    path = write_file("in.csv", "text,door,screen,id\nso good,1,0,7\nso bad,1,1,8\nso so,0,,9\n")
    assert [labels for _, labels in read_labels(path, label=["door", "screen"])] == [("door",), ("door", "screen"), ()]
    with pytest.raises(InputError, match=r"'id' of .* holds '7'"):
        read_labels(path, label=["door", "id"])


def test_class_names_come_from_parquet_metadata_unless_the_model_has_numbers(write_file):
    metadata = {"info": {"features": {"label": {"names": ["door", "screen"], "_type": "ClassLabel"}}}}
    table = pa.table({"text": [*TEXTS, "so so"], "label": [0, 1, -1]}, metadata={"huggingface": json.dumps(metadata)})
    path = write_file("in.parquet", table)
    assert [labels for _, labels in read_labels(path)] == [("door",), ("screen",), None]
    assert [labels for _, labels in read_labels(path, known_labels=["0", "1"])][:2] == [("0",), ("1",)]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("in.csv", CSV, None),
        ("in.json", json.dumps(RECORDS), None),
        ("in.csv", (CSV + "3,éé\n").encode() + b"4,\xff\n", "its bytes that are not valid utf-8"),
        ("in.csv", "Export\n\n" + CSV, "the rows before its header"),
        ("in.json", json.dumps({"title": "Export", "data": RECORDS}), "the JSON object around its rows"),
    ],
)
def test_what_a_rewrite_would_lose_is_described(write_file, name, content, expected):
    assert describe_rewrite_loss(write_file(name, content), ReadOptions(), ["text"]) == expected
