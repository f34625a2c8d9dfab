"""Reading in blocks gives exactly the rows and errors that the row parsers give."""

import json
from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sentmill.storage.errors import InputError
from sentmill.storage.tables import blocks, delimited, delimited_blocks, json_blocks, json_rows
from sentmill.storage.tables.batch import BATCH_ROWS
from sentmill.storage.tables.cells import convert_to_text
from sentmill.storage.tables.limits import MAX_CHARACTERS
from sentmill.storage.tables.options import ReadOptions
from sentmill.storage.tables.reading import read_table
from sentmill.storage.tables.records import Dialect

# "\udcff" is written as the byte 0xFF, which is not UTF-8.
CORRUPT_TEXT = st.text(st.sampled_from('a ,\t"\r\n\0\x1f\ufeff\udcff\u2028'), max_size=6)
CELLS = st.sampled_from(["", "a", "b c", "NA", "007", "é日"]) | st.text(st.sampled_from('a1 ,\t"\r\n\\'), max_size=6)
LINE_ENDS = st.sampled_from(["\n", "\n", "\r\n", "\r", "\n\n"])
BLOCK_SIZES = st.integers(1, 60)
JSON_VALUES = st.sampled_from(
    [
        "1.50",
        "1e400",
        "1" * 24,
        "null",
        "true",
        "NaN",
        '"NaN"',
        '""',
        "[1, 2]",
        '{"a" : 1}',
        '"\\u00e9"',
    ]
) | CELLS.map(json.dumps)


@st.composite
def draw_delimited_line(draw, delimiter, width):
    if draw(st.integers(0, 9)) == 9:
        return draw(CORRUPT_TEXT) + draw(LINE_ENDS)
    cells = [draw(CELLS) for _ in range(width)]
    quoted = ['"' + cell.replace('"', '""') + '"' if set(cell) & {*'"\r\n', delimiter} else cell for cell in cells]
    return delimiter.join(quoted) + draw(LINE_ENDS)


@st.composite
def draw_json_line(draw):
    pairs = draw(st.lists(st.tuples(st.sampled_from(["text", "id", "é", "unparsed", ""]), JSON_VALUES), max_size=3))
    line = "{" + ", ".join(f"{json.dumps(key)}: {value} " for key, value in pairs) + "}"
    if draw(st.integers(0, 9)) == 9:
        index = draw(st.integers(0, len(line)))
        line = line[:index] + draw(CORRUPT_TEXT | st.sampled_from([line, '"a\\"": 1,'])) + line[index:]
    return line + draw(LINE_ENDS)


def read_rows(path, options, width):
    """Missing cells are omitted. Beyond `width`, a batch has empty cells only if another of its rows fills them."""
    rows = []
    try:
        for batch in read_table(path, options):
            cells = batch.cells.to_pylist() or [{}] * len(batch.errors)
            for row, error in zip(cells, batch.errors, strict=True):
                items = enumerate(row.items())
                present = {name: cell for index, (name, cell) in items if cell or (cell == "" and index < width)}
                rows.append((present, error))
    except InputError as error:
        return str(error)
    return rows


def assert_same_rows(path, content, options, width, block_size):
    path.write_bytes(content.encode(errors="surrogateescape"))
    with (
        patch.object(delimited, "parse_block", lambda *_: None),
        patch.object(json_rows, "parse_block", lambda *_: None),
    ):
        expected = read_rows(path, options, width)
    with (
        patch.object(delimited, "BATCH_ROWS", 1),
        patch.multiple(blocks, BATCH_ROWS=1, _FIRST_BLOCK_SIZE=block_size, _MAX_BLOCK_SIZE=block_size),
    ):
        assert read_rows(path, options, width) == expected


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    delimiter=st.sampled_from([",", "\t", "none"]),
    width=st.integers(1, 3),
    quoting=st.sampled_from(["auto", "auto", "csv", "none"]),
    header=st.booleans(),
    block_size=BLOCK_SIZES,
    data=st.data(),
)
def test_delimited_blocks_match_the_row_parser(tmp_path_factory, delimiter, width, quoting, header, block_size, data):
    separator, width = (",", 1) if delimiter == "none" else (delimiter, width)
    lines = data.draw(st.lists(draw_delimited_line(separator, width), min_size=3, max_size=12))
    # Enough regular rows to decide the width of a file without a header.
    content = (separator.join(["text", "id", "note"][:width]) + "\n") * (1 if header else 99) + "".join(lines)
    content = content.rstrip("\n") if data.draw(st.booleans()) else content
    options = ReadOptions(encoding="utf-8", delimiter=delimiter, quoting=quoting, header=header)
    assert_same_rows(tmp_path_factory.getbasetemp() / "blocks.csv", content, options, width, block_size)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(lines=st.lists(draw_json_line(), min_size=3, max_size=12), block_size=BLOCK_SIZES, skip_rows=st.integers(0, 1))
def test_json_blocks_match_the_row_parser(tmp_path_factory, lines, block_size, skip_rows):
    content = '{"text": "a", "id": 1}\n' * 2 + "".join(lines)
    options = ReadOptions(encoding="utf-8", skip_rows=skip_rows)
    assert_same_rows(tmp_path_factory.getbasetemp() / "blocks.jsonl", content, options, 0, block_size)


@pytest.mark.parametrize(
    ("block", "expected"),
    [
        ('1,"a, ""b"""\r\n\r\n2,\r\n', [("1", 'a, "b"'), ("2", "")]),
        ('1,"a\nb"\n2,"so\nthen, c"', [("1", "a\nb"), ("2", "so\nthen, c")]),
        ('1,"a\n2,b"\n', [("1", "a\n2,b")]),
        ('1,"a"b\n', None),
        ("1,a,b\n", None),
    ],
)
def test_only_well_formed_blocks_take_arrow(block, expected):
    table = delimited_blocks.parse_block(block.encode(), Dialect(","), ["id", "text"], keeps_blank_lines=False)
    assert (table and [tuple(row.values()) for row in table.to_pylist()]) == expected


@pytest.mark.parametrize("block", ['{"a": 1}{"a": 2}\n', '{"a":\n1}{"a": 2}\n', '{"a": "}\n{"}{"a": 2}\n', '{"a":\r1}'])
def test_a_json_block_has_one_object_on_each_line(block):
    assert json_blocks.parse_block(block.encode(), ("a",)) is None


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_blocks_read_as_bytes_or_as_text_give_the_same_rows(tmp_path, encoding):
    texts = [f"café {index}, déjà vu" for index in range(6000)]
    (path := tmp_path / "rows.csv").write_text("text,id\n" + "".join(f'"{text}",1\n' for text in texts), encoding)
    assert read_rows(path, ReadOptions(), 2) == [({"text": text, "id": "1"}, None) for text in texts]


def test_a_stray_quote_mark_does_not_make_a_final_backslash_join_two_rows(tmp_path):
    texts = ['"5" is the size', "saved in C:\\", "next row"]
    (path := tmp_path / "rows.csv").write_text("\n".join(["text", *texts]))
    assert read_rows(path, ReadOptions(), 1) == [({"text": text}, None) for text in texts]


def test_json_blocks_keep_the_source_of_values():
    table = json_blocks.parse_block('{"a": 1.50, "b": "x\\ny"}\n{"b": "é"}\n{"b": null}'.encode(), ("a", "b", "c"))
    assert table.to_pydict() == {"a": ["1.50", None, None], "b": ['"x\\ny"', '"é"', "null"]}
    assert convert_to_text(table["a"]).to_pylist() == ["1.50", None, None]
    assert convert_to_text(table["b"]).to_pylist() == ["x\ny", "é", None]
    assert convert_to_text(table["b"][1:]).to_pylist() == ["é", None]


@pytest.mark.parametrize(
    ("name", "header", "line", "invalid_line", "error"),
    [
        ("in.csv", "id,text\r\n", '{},"so, good"\r\n', "1,2,3\n", "line 60002 has 3 cells"),
        ("in.jsonl", "\n", '{{"id": {}, "text": "so good"}}\n', "{oops\n", "line 60002 is not a JSON object"),
    ],
)
def test_line_numbers_continue_after_large_blocks(tmp_path, name, header, line, invalid_line, error):
    (tmp_path / name).write_text(header + "".join(map(line.format, range(60_000))) + invalid_line, newline="")
    batches = list(read_table(tmp_path / name, ReadOptions()))
    errors = [error for batch in batches for error in batch.errors]
    assert len(batches[0].errors) == BATCH_ROWS
    assert max(len(batch.errors) for batch in batches) > 10_000
    assert errors[:-1] == [None] * 60_000
    assert errors[-1].startswith(error)


def test_a_line_over_the_limit_is_refused_after_the_first_batch(tmp_path):
    (tmp_path / "in.txt").write_text("so good\n" * 9000 + "x" * MAX_CHARACTERS)
    with pytest.raises(InputError, match="Line 9,001 of"):
        list(read_table(tmp_path / "in.txt", ReadOptions()))


def test_parquet_has_a_small_first_batch_and_loses_no_row(tmp_path):
    table = pa.table({"id": range(50_000)})
    pq.write_table(table, tmp_path / "in.parquet", row_group_size=1500)
    batches = [batch.cells for batch in read_table(tmp_path / "in.parquet", ReadOptions())]
    assert len(batches[0]) <= BATCH_ROWS < len(batches[1])
    assert pa.concat_tables(batches).equals(table)
