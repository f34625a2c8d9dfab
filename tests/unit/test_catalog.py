import pytest

from sentmill.jobs.kinds.topics.catalog import read_topics
from sentmill.storage.errors import InputError

DESCRIPTIONS = [("billing", "charges and late fees"), ("billing", "invoices"), ("delivery", "post")]
ROWS = "".join(f"{topic},{text}\n" for topic, text in DESCRIPTIONS)


@pytest.fixture
def read_topic_file(tmp_path):
    def read_topic_file(name, content):
        (tmp_path / name).write_text(content)
        return [(row["topic"], row["text"]) for row in read_topics(str(tmp_path / name)).to_pylist()]

    return read_topic_file


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.csv", "topic,text\n" + ROWS),
        ("t.csv", ROWS),
        ("t.csv", "Name,Description\n" + ROWS),
        ("t.csv", "My topics\ntopic,text\n" + ROWS),
        ("t.csv", ("topic,text\n" + ROWS).replace(",", ", ")),
        ("t.csv", "topic,text\n" + ROWS.replace("billing,inv", "Billing ,inv")),
        ("t.csv", "text,label\n" + "".join(f"{text},{topic}\n" for topic, text in DESCRIPTIONS)),
        ("t.txt", "topic,text\n" + ROWS),
        (
            "t.json",
            '[{"topic": "billing", "text": ["charges and late fees", "invoices"]},'
            ' {"topic": "delivery", "text": "post"}]',
        ),
    ],
)
def test_common_topic_file_layouts(read_topic_file, name, content):
    assert read_topic_file(name, content) == DESCRIPTIONS


@pytest.mark.parametrize("name", ["t.csv", "t.txt"])
@pytest.mark.parametrize("header", ["", "Topic\n", "topics\n"])
def test_a_list_of_names(read_topic_file, name, header):
    names = ["fees, charges", "delivery", "returns"]
    assert read_topic_file(name, header + "\n".join(names)) == [(name, name) for name in names]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "area,blurb\nbilling,fees\n", "names the columns topic and text"),
        ("t.csv", "billing, fees\ndelivery, post\n", "names the columns topic and text"),
        ("t.txt", "billing,delivery,returns\n", "on one line"),
    ],
)
def test_an_ambiguous_file_is_refused(read_topic_file, name, content, message):
    with pytest.raises(InputError, match=message):
        read_topic_file(name, content)
