"""Score a workbook into a workbook, and write the job's report."""

import gzip
from collections import Counter

import openpyxl
import xlsxwriter

from tests.support.models import generate_sentences
from tests.support.pages import render_report

TOPICS = ["<b>dog</b>", "=rain"]


def test_a_workbook_is_scored_and_reported(sentmill, tiny_models, tmp_path):
    texts = [*generate_sentences(38), "=the dog", None]
    with xlsxwriter.Workbook(sentmill.directory / "in.xlsx", {"strings_to_formulas": False}) as workbook:
        sheet = workbook.add_worksheet()
        for number, row in enumerate([["id", "message"], *enumerate(texts)]):
            sheet.write_row(number, 0, row)
    options = ("--topics", ",".join(TOPICS), "--model", tiny_models.encoder(), "--shard-rows", 15)
    job = sentmill.run_json("score", "topics", "in.xlsx", *options, "-o", "out.xlsx")
    header, *rows = openpyxl.load_workbook(sentmill.directory / "out.xlsx", data_only=True).active.values
    assert header == ("id", "message", "topic", "topic_score", "truncated", "error")
    assert [row[:2] for row in rows] == list(enumerate(texts))
    assert all(row[2] in TOPICS and -1 <= row[3] <= 1 and row[4] is False for row in rows[:-1])

    sentmill("jobs", "report", job["id"], "-o", "report.html")
    assert "--overwrite" in sentmill("jobs", "report", job["id"], "-o", "report.html", status=2).stderr
    page = render_report((sentmill.directory / "report.html").read_text(encoding="utf-8"), tmp_path)
    assert {name: int(count) for name, count, *_ in page["Topics"]["rows"]} == Counter(row[2] for row in rows[:-1])
    assert f"Mean {sum(row[3] for row in rows[:-1]) / 39:.4f}" in page["Scores"]["text"]
    assert page["Rejected rows"]["rows"][1:] == [["missing text in message", "1", "40"]]
    assert page["Throughput"]["marks"]


def test_too_many_rows_for_a_sheet_are_refused_before_scoring(sentmill, tiny_models):
    (sentmill.directory / "in.txt.gz").write_bytes(gzip.compress(b"dog\n" * 1_048_576))
    command = ("score", "topics", "in.txt.gz", "--topics", "a,b", "--model", tiny_models.encoder(), "-o", "out.xlsx")
    assert "1,048,575 rows" in sentmill(*command, status=2).stderr
    assert sentmill.run_json("jobs", "list") == []
