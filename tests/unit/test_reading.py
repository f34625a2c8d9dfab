import gzip

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sentmill.storage.errors import InputError
from sentmill.storage.tables.cells import convert_to_text
from sentmill.storage.tables.columns import find_column, infer_text_columns
from sentmill.storage.tables.limits import MAX_CHARACTERS
from sentmill.storage.tables.options import ReadOptions
from sentmill.storage.tables.reading import SkippedFilesWarning, find_tables, read_table

CLEAN = 'id,text\n007,"Café, “s’il vous plaît”"\nNA,null\n'
ROWS = [{"id": "007", "text": "Café, “s’il vous plaît”"}, {"id": "NA", "text": "null"}]


@pytest.fixture
def read_rows(tmp_path):
    def read_rows(content, name="in.csv", expected_columns=(), **options):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        rows, errors = [], []
        for batch in read_table(path, ReadOptions(**options), expected_columns):
            rows += pa.table(
                {name: convert_to_text(batch.cells[name]) for name in batch.cells.column_names}
            ).to_pylist()
            errors += batch.errors
        return rows, errors

    return read_rows


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("in.csv", CLEAN),
        ("in.csv", CLEAN.replace("\n", "\r\n")),
        ("in.csv", CLEAN.replace("\n", "\r")),
        ("in.csv", CLEAN.rstrip()),
        ("in.csv", "\n" + CLEAN.replace("\n", "\n\n")),
        ("in.csv", CLEAN.encode("utf-8-sig")),
        ("in.csv", CLEAN.encode("utf-16")),
        ("in.csv", CLEAN.encode("cp1252")),
        ("in.csv", "id;text\n007;Café, “s’il vous plaît”\nNA;null\n"),
        ("in.csv", "sep=;\nid;text\n007;Café, “s’il vous plaît”\nNA;null\n"),
        ("in.csv", "id\ttext\n007\tCafé, “s’il vous plaît”\nNA\tnull\n"),
        ("in.csv", 'id, text\n007, "Café, “s’il vous plaît”"\nNA, null\n'),
        ("in.csv", 'id,text\n007,"Café, “s’il vous plaît”",\nNA,null,,\n'),
        ("in.csv", CLEAN + ",\n\n,\n" + ",\n" * 5000),
        ("IN.CSV.GZ", gzip.compress(CLEAN.encode())),
        ("in.txt", "id\ttext\n007\tCafé, “s’il vous plaît”\nNA\tnull\n"),
        ("in.jsonl", '{"id": "007", "text": "Caf\\u00e9, “s’il vous plaît”"}\r\n\n{"id": "NA", "text": "null"}'),
        ("in.json", '[\n{"id": "007",\n"text": "Café, “s’il vous plaît”"}, {"id": "NA", "text": "null"}]'),
    ],
)
def test_common_variants_return_the_expected_rows(read_rows, name, content):
    assert read_rows(content, name) == (ROWS, [None, None])


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_a_late_accent_determines_the_encoding(read_rows, encoding):
    rows, errors = read_rows(("id,text\n" + "1,plain words\n" * 60_000 + "2,It’s a naïve café\n").encode(encoding))
    assert rows[-1]["text"] == "It’s a naïve café"
    assert not any(errors)


def test_one_invalid_byte_rejects_only_its_row(read_rows):
    rows, errors = read_rows(CLEAN.encode() + b"3,br\xffken\n")
    assert rows == [*ROWS, {"id": "3", "text": "br\ufffdken"}]
    assert errors[:2] == [None, None]
    assert "line 4 is not valid utf-8" in errors[2]


def test_literal_quotes_in_tab_separated_text_merge_no_rows(read_rows):
    texts = ['"Yes," she said', '"an open quote', "plain", 'a closing quote"', '"whole"']
    rows, errors = read_rows("id\ttext\n" + "".join(f"{index}\t{text}\n" for index, text in enumerate(texts)), "in.tsv")
    assert [row["text"] for row in rows] == texts
    assert not any(errors)


@pytest.mark.parametrize("literal_text", ['"an open quote', 'he said "no" twice'])
def test_one_literal_quote_keeps_the_quotes_around_other_tab_separated_texts(read_rows, literal_text):
    texts = ['"whole"', literal_text, *["a much longer line that follows it"] * 5, "end"]
    rows, _ = read_rows("id\ttext\n" + "".join(f"1\t{text}\n" for text in texts), "in.tsv")
    assert [row["text"] for row in rows] == texts


def test_real_quoting_in_tab_separated_text_is_removed(read_rows):
    rows, _ = read_rows('id\ttext\n1\t"She said ""no"""\n2\t"two\nlines"\n', "in.tsv")
    assert [row["text"] for row in rows] == ['She said "no"', "two\nlines"]


def test_an_unclosed_quote_consumes_no_later_row(read_rows):
    rows, errors = read_rows('id,text\n1,"never closed, sadly\n2,fine\n3,"also, fine"\n')
    assert [row["id"] for row in rows] == ["1", "2", "3"]
    assert rows[2]["text"] == "also, fine"
    assert errors == ["line 2 has an unbalanced quote mark", None, None]


def test_a_row_with_extra_cells_is_rejected_and_keeps_them(read_rows):
    rows, errors = read_rows("id,text\n1,hello, world\n2\n")
    assert rows == [{"id": "1", "text": "hello", "column_3": " world"}, {"id": "2", "text": None, "column_3": None}]
    assert errors == ["line 2 has 3 cells where the first row has 2", None]


def test_tab_separated_rows_without_a_header_may_widen_late(read_rows):
    rows, errors = read_rows("a\tb\n" * 3000 + "c\td\te\n", header=False)
    assert rows[-1] == {"column_1": "c", "column_2": "d", "column_3": "e"}
    assert not any(errors)


def test_plain_text_is_one_row_to_a_line(read_rows):
    lines = ["Well, hello", "", '"Quoted"', "one, two; three"]
    assert read_rows("\n".join(lines) + "\n", "in.txt")[0] == [{"text": line} for line in lines]


def test_commas_in_the_only_column_are_text(read_rows):
    assert read_rows('review\nGood, cheap\n"Bad, dear"\nSo, so\n')[0] == [
        {"review": text} for text in ("Good, cheap", "Bad, dear", "So, so")
    ]


def test_a_title_is_skipped_when_the_header_is_certain_and_named_when_not(read_rows):
    titled = "Survey export, March\n\n" + CLEAN
    assert read_rows(titled, expected_columns=["TEXT"])[0] == ROWS
    assert read_rows(titled, skip_rows=2)[0] == ROWS
    with pytest.raises(InputError, match="--skip-rows 2"):
        read_rows("Survey export\n\n" + CLEAN)


def test_a_first_row_of_data_is_never_taken_for_a_header(read_rows):
    with pytest.raises(InputError, match="--no-header"):
        read_rows("1,This is the first review\n2,And this the second\n")
    assert read_rows("What did you think of it?\nFine\n", header=True)[0] == [{"What did you think of it?": "Fine"}]


@pytest.mark.parametrize(("line", "text"), [('""', ""), ("  ", "  ")])
def test_an_empty_text_that_was_written_out_is_a_row_even_at_the_end(read_rows, line, text):
    assert read_rows(f"text\nhello\n{line}\n\n")[0] == [{"text": "hello"}, {"text": text}]


def test_repeated_column_names_are_numbered(read_rows):
    assert read_rows("a,a,a\nx,y,z\n", header=True)[0] == [{"a": "x", "a_2": "y", "a_3": "z"}]


def test_an_invalid_json_line_keeps_its_index_and_its_source(read_rows):
    rows, errors = read_rows('{"text": "a"}\n{"text": oops\n[1]\n{"text": "b", "n": NaN}\n', "in.jsonl")
    assert [row["unparsed"] for row in rows] == [None, '{"text": oops', "[1]", None]
    assert [bool(error) for error in errors] == [False, True, True, False]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("in.csv.gz", gzip.compress(CLEAN.encode())[:-12], "Cannot read"),
        ("in.parquet", b"not parquet", "Cannot read"),
        ("in.csv", b"%PDF-1.7\n\x00\x01\x02\x03", "application/pdf"),
        ("in.txt", b"x" * (MAX_CHARACTERS + 1), "Line 1 .* is longer than"),
    ],
    ids=["cut-gzip", "false-parquet", "binary", "endless-line"],
)
def test_unreadable_files_are_refused_by_name(read_rows, name, content, message):
    with pytest.raises(InputError, match=message):
        read_rows(content, name)


def test_parquet_keeps_its_types(tmp_path):
    table = pa.table({"n": pa.array([1, None], pa.int16()), "text": pa.array(["a", "b"]).dictionary_encode()})
    pq.write_table(table, tmp_path / "in.parquet")
    assert next(read_table(tmp_path / "in.parquet", ReadOptions())).cells.equals(table)


def test_a_directory_gives_its_tables_in_sorted_order(tmp_path):
    for name in ("b.csv", "a.jsonl.gz", "deep/c.txt", ".hidden.csv", "notes.md", "out.csv"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    with pytest.warns(SkippedFilesWarning, match=r": notes\.md\. "):
        tables = find_tables([tmp_path, tmp_path / "b.csv"], exclude=tmp_path / "out.csv")
    assert [path.relative_to(tmp_path).as_posix() for path in tables] == ["a.jsonl.gz", "b.csv", "deep/c.txt"]


def test_columns_are_found_by_name_in_any_case_or_by_position():
    names = ["id", "Body ", "1"]
    assert [find_column(reference, names, "f") for reference in ("body", "2", "1")] == ["Body ", "Body ", "1"]
    with pytest.raises(InputError, match=r"no column '4'\. Choose from 1 'id', 2 'Body '"):
        find_column("4", names, "f")


def test_text_columns_are_inferred_only_if_unambiguous():
    cells = pa.table({"id": ["a1"], "label": ["card_lost"], "first": ["It is lost"], "second": ["Where is it"]})
    assert infer_text_columns(cells, 2, "f") == ["first", "second"]
    with pytest.raises(InputError, match="Pass --text COLUMN, choosing from 1 'id'"):
        infer_text_columns(cells, 1, "f")
    with pytest.raises(InputError):
        infer_text_columns(cells.select(["id", "first"]), 2, "f")


def test_empty_rows_keep_their_index_except_at_the_end(read_rows):
    assert [row["text"] for row in read_rows("a\n\n\n \nb\n\n\n", "in.txt")[0]] == ["a", "", "", " ", "b"]
    assert [row["id"] for row in read_rows("id,text\n1,a\n,\n,\n2,b\n,\n")[0]] == ["1", "", "", "2"]


@pytest.mark.parametrize("title", ["Export\n", "Export,,\n", "Report, March\n", "Values,Values,\n"])
def test_no_kind_of_title_is_taken_for_the_header(read_rows, title):
    content = title + "id,body,stars\n1,so good,5\n2,so bad,1\n"
    assert [row["body"] for row in read_rows(content, expected_columns=["body"])[0]] == ["so good", "so bad"]
    with pytest.raises(InputError, match="--skip-rows 1 "):
        read_rows(content)


@pytest.mark.parametrize("content", ["id,body\n1,text\n2,so good\n", "body\nfirst\ntext\nlast\n"])
def test_a_cell_that_equals_the_expected_name_drops_no_rows_above_it(read_rows, content):
    with pytest.raises(InputError, match="does not name 'text'"):
        read_rows(content, expected_columns=["text"])


@pytest.mark.parametrize("first", ["Great product!,a", "It works well.,a", "fine,2024-01-06", "so good,pos"])
def test_a_short_first_row_of_data_is_not_a_header(read_rows, first):
    with pytest.raises(InputError, match="--no-header"):
        read_rows(first + "\nnot bad,pos\n")


@pytest.mark.parametrize("header", ["Order no.,body", "text,2024", ",body"])
def test_unusual_headers_are_accepted_even_when_repeated(read_rows, header):
    assert list(read_rows(f"{header}\n1,so good\n{header}\n")[0][0]) == header.split(",")


def test_without_a_header_an_invalid_first_row_does_not_set_the_width(read_rows):
    assert read_rows("1,so, good\n2,fine\n", header=False)[1] == ["line 1 has 3 cells where other rows have 2", None]
    rows, errors = read_rows("1\n2,fine\n", header=False)
    assert (rows[1], errors) == ({"column_1": "2", "column_2": "fine"}, [None, None])


def test_without_a_header_prose_is_never_split_at_its_commas(read_rows):
    lines = ["Well, hello", "good day", "so long"]
    assert read_rows("\n".join(lines), header=False)[0] == [{"column_1": line} for line in lines]
    with pytest.raises(InputError, match="--delimiter none"):
        read_rows("Well, hello\nFine, thanks\n", header=False)


def test_a_first_cell_of_many_lines_does_not_change_the_layout(read_rows):
    text = "so; then, on\n" * 300
    assert read_rows(f'1,"{text}"\n2,fine\n', header=False)[0][0] == {"column_1": "1", "column_2": text}


@pytest.mark.parametrize("quoting", ["auto", "csv"])
def test_a_quoted_cell_whose_lines_look_like_rows_is_one_cell(read_rows, quoting):
    rows, errors = read_rows('id,text\n1,"Colors:\nred,blue"\n4,"Dear Sir,\nwell, it costs 1,000"\n', quoting=quoting)
    assert [row["text"] for row in rows] == ["Colors:\nred,blue", "Dear Sir,\nwell, it costs 1,000"]
    assert errors == [None, None]


def test_a_text_file_whose_first_line_names_the_expected_column_is_a_table(read_rows):
    assert read_rows(CLEAN, "in.txt", expected_columns=["text"])[0] == ROWS


@pytest.mark.parametrize("invalid_line", ["[1]", "{", "[INFO] started"])
def test_an_invalid_first_line_does_not_change_the_kind_of_json(read_rows, invalid_line):
    assert read_rows(invalid_line + '\n{"text": "a"}\n', "in.jsonl")[0] == [
        {"text": None, "unparsed": invalid_line},
        {"text": "a", "unparsed": None},
    ]


def test_an_invalid_item_of_a_json_array_is_the_only_one_rejected(read_rows):
    content = '[{"text": "é NaN é", "n": NaN, "p": 1.10}, {"text": "cut \\ud83d"}, '.encode() + b'{"text": "\xff"},\n]'
    rows, errors = read_rows(content, "in.json")
    assert rows[0] == {"text": "é NaN é", "n": None, "p": "1.10", "unparsed": None}
    assert rows[1]["text"] == "cut \ufffd"
    assert [bool(error) for error in errors] == [False, False, True]
    with pytest.raises(InputError, match="not a JSON array"):
        read_rows('[{"text": "a"}, {"text": "b"}', "in.json")


@pytest.mark.parametrize(
    "content",
    [
        "apple\npear\nplum\n",
        "apple,fruit\nleek,vegetable\n",
        "lost card\nmy card has not arrived\nwhy was I charged twice\n",
        "lost card,card_lost\nmy card has not arrived,card_arrival\n",
        "Thanks\nmy card has not arrived\nwhy was I charged twice\n",
        "T-17,refund\nT-203,my card has not arrived\n",
        "Why?\nmy card has not arrived\n",
    ],
)
def test_a_first_row_without_header_evidence_is_not_taken_for_a_header(read_rows, content):
    with pytest.raises(InputError, match="--no-header"):
        read_rows(content)
    assert len(read_rows(content, header=False)[0]) == content.count("\n")


@pytest.mark.parametrize(
    "content",
    [
        "Customer feedback\nslow\n",
        "searchTerms\nshoes\n",
        "Kommentar\nDie Karte ist nicht angekommen\n",
        "a,b\nA man is walking,A dog is barking\n",
        "Laufende Nr,Was war los\n17,Karte weg\n",
        "Was war los,Stimmung\n" + "Karte weg,schlecht\n" * 5,
        "a,b\n",
    ],
)
def test_a_header_with_evidence_needs_no_option(read_rows, content):
    assert len(read_rows(content)[0]) == content.count("\n") - 1


@pytest.mark.parametrize("prefix", ["```json", "// exported on Monday"])
def test_text_above_a_json_array_is_named(read_rows, prefix):
    with pytest.raises(InputError, match="text above its JSON array"):
        read_rows(prefix + '\n[\n{"text": "a"}\n]', "in.json")
