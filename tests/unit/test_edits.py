import pytest

from sentmill.jobs.inspection.suggestion import count_words, render_edits_template
from sentmill.jobs.kinds.surgery.spec import SurgerySpec
from sentmill.jobs.kinds.surgery.workflow import read_edits
from sentmill.storage.errors import InputError

VALID_EDIT = '[[edit]]\nword = "stmt"\nblend = { statement = 1, bill = 0.5 }\n'
ENTRIES = [("stmt", "bank statement"), ("café", "coffee shop"), ("007", "spy")]


@pytest.fixture
def read_edit_file(tmp_path):
    def read_edit_file(name, content, **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_edits(SurgerySpec(model="any", name="any", edits=tmp_path / name, **options))

    return read_edit_file


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_toml_gives_edits_in_order(read_edit_file, encoding):
    text = VALID_EDIT + '[[edit]]\nword = " tit  for tat"\nlike = "an eye, for an (eye)"\nnorm = "unit"\n'
    first, second = read_edit_file("edits.toml", text.replace("\n", "\r\n").encode(encoding))
    assert (first.word, first.blend, first.norm) == ("stmt", {"statement": 1, "bill": 0.5}, "sources")
    assert (second.word, second.blend, second.norm) == ("tit for tat", {"an": 0.4, "eye": 0.4, "for": 0.2}, "unit")


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ('word = "a"\nlike = "b"\nweight = 2', "unknown key 'weight'"),
        ('word = "a"\nblend = {}', "empty"),
        ('word = "a"\nlike = " "', "empty"),
        ('word = "a"\nblend = { b = 0, c = 0.0 }', "zero"),
        ('word = "a"\nblend = { b = 1, c = -0.1 }', "'c' is negative"),
        ('word = "a"\nblend = { b = nan }', "Give a number"),
        ('word = "a"\nblend = { b = true }', "Give a number"),
        ('word = "a"\nblend = { b = "1" }', "Give a number"),
        ('word = "a"\nblend = { node.js = 1 }', "quote marks"),
        ('word = "a"\nblend = { b = 1 }\nlike = "b"', "not both"),
        ('word = "a"', "either"),
        ('word = "a"\nlike = "b"\nnorm = "l2"', "norm cannot be 'l2'"),
        ('word = 7\nlike = "b"', "no word"),
    ],
)
def test_a_bad_edit_is_refused_by_its_position(read_edit_file, lines, message):
    with pytest.raises(InputError, match=f"edit 2.*{message}"):
        read_edit_file("edits.toml", f"{VALID_EDIT}[[edit]]\n{lines}\n")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("edits.toml", "", "no edits"),
        ("edits.toml", VALID_EDIT.replace("[[edit]]", "[edit]"), "double brackets"),
        ("edits.toml", VALID_EDIT.replace("edit", "edits"), "unknown key 'edits'"),
        ("edits.toml", VALID_EDIT.replace('"', "”"), "not valid TOML.*line 2"),
        ("terms.csv", "term,meaning\n", "no edits"),
        ("terms.csv", "term,meaning\nfx,exchange\nstmt,\n", "entry 2 .'stmt'.*no meaning"),
        ("terms.csv", "term,meaning\n,exchange\n", "entry 1.*no term"),
        ("terms.csv", "term,meaning\nfx,exchange\ndd,debit,direct\nacct,account\n", "line 3"),
        ("terms.csv", "term,meaning\nfx,exchange,foreign\ndd,debit,direct\n", "quote marks"),
        ("terms.csv", "fx\nstmt\n", "two columns"),
        ("terms.csv", "fx,exchange,1\nstmt,statement,2\n", "two columns"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(read_edit_file, name, text, message):
    with pytest.raises(InputError, match=message):
        read_edit_file(name, text)


@pytest.mark.parametrize(
    ("name", "header", "row", "encoding"),
    [
        ("terms.csv", "term,meaning\n", "{0},{1}\n", "utf-8"),
        ("terms.csv", "", "{0},{1}\n", "utf-8-sig"),
        ("terms.csv", "term, meaning\n", "{0}, {1}\n", "utf-8"),
        ("terms.csv", "Abbreviation;Stands for\r\n", "{0};{1}\r\n", "cp1252"),
        ("terms.csv", "Our glossary,,\n,,\nOwner,Meaning,Term\n", 'x,"{1}",{0} \n,,\n', "utf-8"),
        ("terms.csv", "acronym,what we mean\n", "{0},{1}\n", "utf-8"),
        ("terms.txt", "", "{0}\t{1}\n", "utf-16"),
        ("terms.jsonl", "", '{{"meaning": "{1}", "term": "{0}"}}\n', "utf-8"),
    ],
)
def test_a_glossary_reads_the_same_however_it_was_saved(read_edit_file, name, header, row, encoding):
    edits = read_edit_file(name, (header + "".join(row.format(*entry) for entry in ENTRIES)).encode(encoding))
    assert [(edit.word, edit.meaning) for edit in edits] == ENTRIES
    assert edits[0].blend == {"bank": 0.5, "statement": 0.5}


def test_decomposed_accents_are_composed(read_edit_file):
    assert read_edit_file("terms.csv", "cafe\u0301,bar\n")[0].word == "café"


def test_options_decide_whether_a_glossary_has_a_header(read_edit_file):
    assert [edit.word for edit in read_edit_file("terms.csv", "Kürzel,Bedeutung\nfx,exchange\n", header=True)] == ["fx"]
    assert [edit.word for edit in read_edit_file("terms.csv", "term,meaning\nfx,exchange\n", header=False)] == [
        "term",
        "fx",
    ]
    assert [edit.word for edit in read_edit_file("terms.csv", "desc,description\nfx,exchange\n")] == ["desc", "fx"]


def test_words_are_counted_whole_and_the_template_needs_only_meanings(read_edit_file, tmp_path):
    (tmp_path / "corpus.csv").write_text("id,text\n1,covid-19 isn't 2020's stmt\n2,(stmt) of covid-19 stmt's\n")
    assert count_words([tmp_path / "corpus.csv"], {}) == [("stmt", 3), ("covid-19", 2), ("of", 1)]
    template = render_edits_template([{"word": "stmt", "count": 3, "pieces": ["st", '##"\n']}], "a\nmodel")
    with pytest.raises(InputError, match=r"edit 1 \('stmt'\).*Say what it means"):
        read_edit_file("edits.toml", template)
    assert read_edit_file("edits.toml", template.replace('like = ""', 'like = "bill"'))[0].blend == {"bill": 1}
