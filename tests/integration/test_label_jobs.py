"""`labels check` and `labels next`, through the Python API, whose warm child process the tests share."""

import pytest

import sentmill as api
from tests.integration.test_few_labels import command  # noqa: F401  (a fixture)
from tests.support.clusters import TOPICS, generate_rows

WRONG_ROWS = {3, 50, 101, 162}


def generate_noisy_rows():
    rows = generate_rows(200, word_count=10)
    return [
        (text, TOPICS[(index + 1) % 4] if index in WRONG_ROWS else label) for index, (text, label) in enumerate(rows)
    ]


def test_check_ranks_wrong_labels_first_and_keeps_every_row(command):  # noqa: F811
    rows = generate_noisy_rows()
    # Copies of a wrong row must not confirm each other, and a misspelled label is a class of its own.
    rows += [(rows[3][0].upper(), rows[3][1])] * 5 + [(generate_rows(1, 7, word_count=10)[0][0], "crads")]
    unusable = [("", "cards"), ("unknown words", "cards"), (generate_rows(2, 8, word_count=10)[1][0], "N/A")]
    command.write("noisy.csv", [("text", "label"), *unusable, *rows])
    job = api.check_labels("noisy.csv", output="checked.csv", model="encoder", shard_rows=64)
    empty, unknown, missing, *checked = command.read("checked.csv")
    assert list(empty) == ["text", "label", "label_score", "suggested_label", "truncated", "error"]
    assert empty["error"] and "vocabulary" in unknown["error"] and not unknown["suggested_label"]
    assert (missing["label_score"], missing["suggested_label"], missing["error"]) == ("", "loans", "")
    assert [(row["text"], row["label"]) for row in checked] == rows
    doubtful = {index for index, row in enumerate(checked) if float(row["label_score"]) < 0.1}
    assert doubtful == WRONG_ROWS | set(range(200, 206))
    assert [checked[index]["suggested_label"] for index in (3, 50, 205)] == ["weather", "travel", "cards"]
    assert (job.metrics["doubtful_labels"], job.metrics["rows_without_label"]) == (10, 1)
    api.write_job_report(job.id, output="check.html")
    page = (command.directory / "check.html").read_text()
    assert rows[50][0] in page and rows[51][0] not in page


@pytest.mark.parametrize(("cells", "expected"), [([7, 8, 7, 8], 8), (["yes", "no", "YES", "no"], "no")])
def test_suggestions_are_cells_of_the_label_column(cells, expected):
    texts, labels = [text for text, _ in generate_rows(60, topics=TOPICS[:2], word_count=15)], cells * 15
    labels[1] = cells[0]
    checked = api.check_labels({"text": texts, "label": labels}, model="encoder")
    assert checked["suggested_label"] == [labels[0], expected, *labels[2:]]


def test_check_finds_a_missing_label_among_several():
    first, second = generate_rows(120, 1, word_count=12), generate_rows(120, 2, TOPICS[:3], 12)
    texts = [f"{a} {b}" for (a, _), (b, _) in zip(first, second, strict=True)]
    tags = [sorted({a, b}) for (_, a), (_, b) in zip(first, second, strict=True)]
    table = {"body": texts, "tags": [*tags[:3], tags[3][:1], *tags[4:]]}
    checked = api.check_labels(table, text="body", model="encoder")
    assert checked["label_score"][3] == min(checked["label_score"]) < 0.2
    assert checked["suggested_label"][3] == tags[3] == ["cards", "weather"]


@pytest.mark.parametrize("labels", [["cards"] * 20, [f"T-{index}" for index in range(20)]])
def test_check_refuses_one_class_and_ids(labels):
    with pytest.raises(api.SentmillError, match="Checking needs 2 to 2,000 labels"):
        api.check_labels({"text": [text for text, _ in generate_rows(20)], "label": labels}, model="encoder")


def test_next_chooses_uncertain_rows_that_are_new_and_distinct(command):  # noqa: F811
    labeled, pool = generate_rows(40), [text for text, _ in generate_rows(200, seed=1)]
    api.train_topics(labeled, name="routing", model="encoder", unlabelled=pool)
    texts = [text.upper() for text, _ in labeled] + pool + [f"{text} " for text in pool] + [""]
    command.write("pool.csv", [("id", "text"), *enumerate(texts)])
    job = api.select_next_rows("pool.csv", model="routing", count=10, output="next.csv", text="text", shard_rows=100)
    chosen = command.read("next.csv")
    assert list(chosen[0]) == ["id", "text", "topic", "topic_score", "truncated", "error"]
    assert len({row["text"].strip() for row in chosen} & set(pool)) == len(chosen) == 10
    scored = dict(zip(pool, api.score_topics(pool, model="routing"), strict=True))
    median_score = sorted(row["topic_score"] for row in scored.values())[100]
    for row in chosen:
        expected = scored[row["text"].strip()]
        assert (row["text"], row["topic"]) == (texts[int(row["id"])], expected["topic"])
        assert median_score > float(row["topic_score"]) == pytest.approx(expected["topic_score"], abs=1e-5)
    api.write_job_report(job.id, output="next.html")
    assert chosen[0]["text"].strip() in (command.directory / "next.html").read_text()

    assert len(api.select_next_rows(texts, model="routing", count=1000)) == len(set(pool))
    assert api.select_next_rows(texts[:40], model="routing", count=5) == []
    with pytest.raises(api.InputError, match="whose other rows would be lost"):
        api.select_next_rows("pool.csv", model="routing", count=1, output="pool.csv", text="text", overwrite=True)
    with pytest.raises(api.InputError, match="needs a topic model"):
        api.select_next_rows(pool, model="encoder", count=1)


def test_next_accepts_a_multi_label_transformer(tiny_models):
    texts = [f"the {noun} {verb}" for noun in ("dog", "cat", "bus") for verb in ("runs", "eats", "wins")]
    chosen = api.select_next_rows({"text": texts}, model=tiny_models.tagger(), count=3)
    assert len(set(chosen["text"]) & set(texts)) == 3
    assert set(chosen["topic"]) <= set("wxyz")
