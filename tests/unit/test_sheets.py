"""Workbooks are made by XlsxWriter, which stores texts as Excel does, and by openpyxl, as pandas uses it."""

import re
import zipfile
from datetime import date, datetime, time
from decimal import Decimal
from pathlib import Path

import openpyxl
import pyarrow as pa
import pytest
import xlsxwriter

from sentmill.jobs.data.labeled_spec import LabeledSpec
from sentmill.jobs.data.labels import infer_topic_scheme
from sentmill.jobs.kinds.topics.catalog import read_topics
from sentmill.jobs.kinds.topics.spec import TopicsSpec
from sentmill.jobs.scoring.labeled_rows import find_columns, read_labeled_rows
from sentmill.jobs.scoring.results import OutputLimits
from sentmill.storage.errors import InputError
from sentmill.storage.tables.cells import convert_to_text
from sentmill.storage.tables.options import ReadOptions
from sentmill.storage.tables.reading import find_tables, read_table
from tests.unit.test_writing import write_batches

CLEAN = [["id", "body"], ["007", "so good"], ["NA", "null and void"]]
SPECIAL_TEXTS = [
    "=1+1",
    "+49 30",
    "@me",
    "{=A1}",
    "http://a.b",
    "007",
    "1e5",
    " edge ",
    "a\r\nb",
    "\0\x1b",
    "_x000D_",
    "😀",
]
SPECIAL_TEXTS += ["<r>&</r>", "#N/A", "TRUE"]


@pytest.fixture
def create_workbook(tmp_path):
    def create_workbook(rows=None, hidden=(), **sheets):
        with xlsxwriter.Workbook(tmp_path / "in.xlsx", {"default_date_format": "dd/mm/yy"}) as workbook:
            for name, content in ({"Sheet1": rows} if rows is not None else sheets).items():
                sheet = workbook.add_worksheet(name)
                sheet.hide() if name in hidden else sheet.activate()
                for number, values in enumerate(content):
                    sheet.write_row(number, 0, values)
        return tmp_path / "in.xlsx"

    return create_workbook


def read_batches(path, expected_columns=(), **options):
    return [batch.cells for batch in read_table(path, ReadOptions(**options), expected_columns)]


def read_rows(path, expected_columns=(), **options):
    tables = read_batches(path, expected_columns, **options)
    rows = (zip(*(convert_to_text(column).to_pylist() for column in table.columns), strict=True) for table in tables)
    return [tables[0].column_names, *(list(row) for batch_rows in rows for row in batch_rows)]


def read_cells(path):
    return [[(cell.data_type, cell.value) for cell in row] for row in openpyxl.load_workbook(path).active][1:]


def rewrite_workbook(path, transform):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, transform(content))
    return path


@pytest.mark.parametrize(
    "rows",
    [
        CLEAN,
        [[], CLEAN[0], [], CLEAN[1], [None, None], CLEAN[2], [], [""]],
        [["Survey export"], [], *CLEAN],
        [[], *([None, None, *row] for row in CLEAN)],
    ],
    ids=["clean", "blank-rows", "title", "margin"],
)
def test_common_sheets_return_the_expected_rows(create_workbook, rows):
    assert read_rows(create_workbook(rows), ["BODY"]) == CLEAN


def test_a_title_or_a_missing_header_is_named(create_workbook):
    with pytest.raises(InputError, match="--skip-rows 2"):
        read_rows(create_workbook([["Survey export"], [], *CLEAN]))
    assert read_rows(create_workbook([["Survey export"], [], *CLEAN]), skip_rows=2) == CLEAN
    with pytest.raises(InputError, match="--no-header"):
        read_rows(create_workbook(CLEAN[1:]))
    assert read_rows(create_workbook(CLEAN[1:]), header=False) == [["column_1", "column_2"], *CLEAN[1:]]


def test_one_sheet_is_read_only_if_unambiguous(create_workbook):
    assert read_rows(create_workbook(Empty=[], Old=[["body"], ["stale"]], Data=CLEAN, hidden=["Old"])) == CLEAN
    assert read_rows(create_workbook(Notes=[["Exported on Monday"]], Data=CLEAN), ["body"]) == CLEAN
    path = create_workbook(May=[["body"], ["stale"]], June=CLEAN)
    with pytest.raises(InputError, match=r"several sheets: 1 'May', 2 'June'\. Choose one with --sheet"):
        read_rows(path, ["body"])
    assert read_rows(path, sheet="june") == read_rows(path, sheet="2") == CLEAN
    with pytest.raises(InputError, match="no sheet 'July'"):
        read_rows(path, sheet="July")


def test_no_row_or_cell_is_dropped(create_workbook):
    assert read_rows(create_workbook([["text"], ["a"], [], ["b"], []])) == [["text"], ["a"], [None], ["b"]]
    assert read_rows(create_workbook([*CLEAN, ["3", "fine", None, "a remark"]]))[-1] == ["3", "fine", "a remark"]
    assert (
        read_rows(rewrite_workbook(create_workbook(CLEAN), lambda xml: re.sub(rb'ref="A1:B3"', b'ref="A1"', xml)))
        == CLEAN
    )
    assert read_rows(create_workbook([])) == [[]]


def test_cells_are_read_as_the_sheet_shows_them(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "in.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.write(0, 0, 7, workbook.add_format({"num_format": "000"}))
        sheet.write(0, 1, date(2024, 2, 29), workbook.add_format({"num_format": "DD.MM.YYYY"}))
        sheet.write(0, 2, datetime(2024, 2, 29, 8, 30), workbook.add_format({"num_format": "d/m/yy h:mm"}))
        sheet.write(0, 3, time(8, 30), workbook.add_format({"num_format": "h:mm"}))
        sheet.write_row(0, 4, [3.0, 0.1, 123456789012345, True])
        for column, result in enumerate(["joined", 0, "#N/A"], start=8):
            sheet.write_formula(0, column, "=X1", value=result)
        sheet.write_rich_string(0, 11, "half ", workbook.add_format({"bold": True}), "bold")
        for column, text in enumerate(SPECIAL_TEXTS, start=12):
            sheet.write_string(0, column, text)
    expected = ["007", "2024-02-29", "2024-02-29 08:30:00", "08:30:00", "3", "0.1", "123456789012345", "true"]
    assert read_rows(tmp_path / "in.xlsx", header=False)[1] == [
        *expected,
        "joined",
        "0",
        "#N/A",
        "half bold",
        *SPECIAL_TEXTS,
    ]


def test_a_text_that_a_program_saved_as_a_formula_is_kept(tmp_path):
    workbook = openpyxl.Workbook()
    for text in ("text", "plain", "=) thanks"):
        workbook.active.append([text])
    workbook.save(tmp_path / "in.xlsx")
    assert read_rows(tmp_path / "in.xlsx") == [["text"], ["plain"], ["=) thanks"]]


@pytest.mark.parametrize(
    "transform", [lambda xml: xml[: len(xml) // 2], lambda xml: xml.replace(b"<v>3</v>", b"<v>99</v>"), None]
)
def test_a_corrupt_workbook_is_refused_by_name(create_workbook, transform):
    path = create_workbook(CLEAN)
    rewrite_workbook(path, transform) if transform else path.write_text("id,body\n")
    with pytest.raises(InputError, match=r"in\.xlsx as a workbook"):
        read_rows(path)


def test_a_directory_gives_its_workbooks_but_not_their_lock_files(create_workbook, tmp_path):
    (tmp_path / "~$in.xlsx").touch()
    path = create_workbook(CLEAN)
    assert find_tables([tmp_path]) == [path]


@pytest.mark.parametrize("name", ["out.xlsx", "out.xlsx.gz"])
def test_written_text_stays_text(tmp_path, name):
    path = write_batches(tmp_path / name, pa.table({"=name": SPECIAL_TEXTS}))
    assert read_rows(path, header=True) == [["=name"], *([text] for text in SPECIAL_TEXTS)]
    assert (
        path.read_bytes() == write_batches(tmp_path / f"again-{name}", pa.table({"=name": SPECIAL_TEXTS})).read_bytes()
    )
    if name == "out.xlsx":
        assert {data_type for row in read_cells(path) for data_type, _ in row} == {"s"}
        assert b"<f>" not in zipfile.ZipFile(path).read("xl/worksheets/sheet1.xml")


def test_numbers_and_dates_keep_their_types_from_sheet_to_sheet(create_workbook, tmp_path):
    rows = [["text", "amount", "day"], ["12", 12, date(2024, 2, 29)], ["b", "n/a", None], ["c", True, None]]
    assert read_cells(write_batches(tmp_path / "out.xlsx", *read_batches(create_workbook(rows)))) == [
        [("s", "12"), ("n", 12), ("d", datetime(2024, 2, 29))],
        [("s", "b"), ("s", "n/a"), ("n", None)],
        [("s", "c"), ("b", True), ("n", None)],
    ]


@pytest.mark.parametrize(
    ("column", "cell"),
    [
        (pa.array([0.123456]), ("n", 0.123456)),
        (pa.array([Decimal("1.50")]), ("n", 1.5)),
        (pa.array([Decimal("0.12345678901234567890")]), ("s", "0.12345678901234567890")),
        (pa.array([1234567890123456]), ("s", "1234567890123456")),
        (pa.array([float("inf")]), ("s", "inf")),
        (pa.array([["a", "b"]]), ("s", '["a","b"]')),
        (pa.array([datetime(2024, 2, 29, 8, 30)]), ("d", datetime(2024, 2, 29, 8, 30))),
        (pa.array([0], pa.timestamp("s", "UTC")), ("s", "1970-01-01 00:00:00Z")),
        (pa.array([1], pa.timestamp("ns")), ("s", "1970-01-01 00:00:00.000000001")),
        (pa.array([date(1815, 12, 10)]), ("s", "1815-12-10")),
    ],
)
def test_unrepresentable_values_are_written_as_text(tmp_path, column, cell):
    assert read_cells(write_batches(tmp_path / "out.xlsx", pa.table({"cell": column}))) == [[cell]]


def test_oversized_output_is_refused_and_never_truncated(tmp_path):
    limits = OutputLimits(Path("out.xlsx"))
    limits.check_table(pa.table({"cell:text": pa.repeat("a", 1_048_575)}))
    with pytest.raises(InputError, match="1,048,575 rows"):
        limits.check_table(pa.table({"cell:text": ["a"]}))
    OutputLimits(Path("out.csv")).check_table(pa.table({"cell:text": pa.repeat("a", 1_048_576)}))
    assert read_rows(write_batches(tmp_path / "out.xlsx", pa.table({"text": ["é" * 32_767]})))[1] == ["é" * 32_767]
    for text in ("a" * 32_768, "😀" * 16_384):
        with pytest.raises(InputError, match="'text' has more in row 2"):
            OutputLimits(Path("out.xlsx")).check_table(pa.table({"cell:text": ["a", text]}))
        with pytest.raises(InputError, match="'text' has more in row 2"):
            write_batches(tmp_path / "out.xlsx", pa.table({"text": ["a", text]}))


def test_sheet_limits_count_the_added_columns_and_their_cells():
    staged = pa.table({f"cell:{index}": ["a"] for index in range(16_380)})
    OutputLimits(Path("out.xlsx"), added_column_count=2).check_table(staged)
    with pytest.raises(InputError, match="16,384 columns"):
        OutputLimits(Path("out.xlsx"), added_column_count=2).check_table(staged.append_column("source", [["a.csv"]]))
    staged = pa.table({"cell:text": ["a" * 32_700], "text:0": ["a" * 32_700]})
    OutputLimits(Path("out.xlsx")).check_table(staged)
    with pytest.raises(InputError, match="quotes the text can have more in row 1"):
        OutputLimits(Path("out.xlsx"), quotation_overhead=200).check_table(staged)


def test_labeled_rows_in_a_sheet(create_workbook):
    path, spec = create_workbook([["text", "label"], ["so good", 1], ["so bad", 0.0], ["so so", None]]), LabeledSpec()
    rows = read_labeled_rows([path], spec, TopicsSpec, find_columns(path, spec, TopicsSpec))
    assert (rows.inputs, rows.cells) == ([("so good",), ("so bad",), ("so so",)], ["1", "0", ""])


@pytest.mark.parametrize("header", [[], [["Topic", "Text"]], [["My topics"], [], ["topic", "text"]]])
def test_topics_in_a_sheet(create_workbook, header):
    path = create_workbook([*header, ["billing", "charges and late fees"], [404, None]])
    assert read_topics(str(path)).to_pydict() == {"topic": ["billing", "404"], "text": ["charges and late fees", "404"]}


@pytest.mark.parametrize("extension", ["xlsx", "csv"])
@pytest.mark.parametrize(
    "rows",
    [
        [["World"], ["Sport"]],
        [[], ["Name"], ["World"], ["Sport"], []],
        [["# Exported on Monday"], ["World"], ["Sport"]],
        [[1, "Sport"], [0, "World"]],
        [["emotion", "code"], ["World", 0], ["Sport", 1]],
    ],
)
def test_label_names_as_a_list_or_a_table(create_workbook, tmp_path, rows, extension):
    create_workbook(rows)
    (tmp_path / "in.csv").write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
    assert infer_topic_scheme(["0", "1"], None, tmp_path / f"in.{extension}").names == {"0": "World", "1": "Sport"}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([["World", "news"], ["Sport", "games"]], "several columns"),
        ([[0, "World"], [2, "Sport"]], "no name for label 1"),
        ([[0, "World"], [1, "Sport"], [1, "Money"]], "several names"),
        ([["World"], [], ["Sport"]], "holds 3 names"),
    ],
)
def test_unclear_label_names_are_refused(create_workbook, rows, message):
    with pytest.raises(InputError, match=message):
        infer_topic_scheme(["0", "1"], None, create_workbook(rows))
