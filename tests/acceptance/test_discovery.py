import random

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import adjusted_mutual_info_score

import sentmill as api
from sentmill.jobs.kinds.discovery.entrypoints import SAMPLE_SIZE
from sentmill.storage.ledger.schema import JobState
from sentmill.workers.client import warm_runner
from tests.support.pages import render_report
from tests.support.services import wait_until

THEMES = [("dog", "cat", "bird", "eats"), ("card", "bank", "money", "price"), ("rain", "snow", "river", "today")]
MARKUP = "<script>alert(1)</script> <img src=x onerror=alert(1)>"


def generate_rows(count):
    rng = random.Random(0)
    themes = rng.choices(range(3), [3, 2, 1], k=count)
    return [(" ".join(rng.choices(THEMES[theme], k=10)), theme) for theme in themes]


@pytest.fixture(scope="module")
def encoder(tmp_path_factory, tiny_models):
    """A static model, whose vectors for texts with the same words are close."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import StaticEmbedding
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(tiny_models.encoder() / "tokenizer.json"))
    weights = np.random.default_rng(0).normal(size=(tokenizer.get_vocab_size(), 32)).astype(np.float32)
    directory = tmp_path_factory.mktemp("static")
    SentenceTransformer(modules=[StaticEmbedding(tokenizer, weights)]).save(str(directory), create_model_card=False)
    return directory


@pytest.fixture
def command(sentmill, encoder):
    sentmill.write("in.csv", [("text", "theme"), *generate_rows(240)])
    return "discover", "in.csv", "--text", "text", "--model", encoder


def test_topics_are_found_named_saved_and_reported(sentmill, command, encoder, tmp_path):
    rows = [*generate_rows(240), ("", 0), (f"{'dog cat bird eats ' * 9}{MARKUP}", 0)]
    sentmill.write("in.csv", [("text", "theme"), *rows])
    job = sentmill.run_json(*command, "-o", "out.csv", "--save-topics", "topics.csv")
    output, topics = sentmill.read("out.csv"), job["metrics"]["topics"]
    assert list(output[0]) == ["text", "theme", "topic", "topic_score", "truncated", "error"]
    assert [row["text"] for row in output] == [text for text, _ in rows]
    rejected = output.pop(240)
    assert (rejected["topic"], bool(rejected["error"])) == ("", True)
    assigned = [row["topic"] for row in output]
    assert adjusted_mutual_info_score([row["theme"] for row in output], assigned) == pytest.approx(1)
    for topic, words in zip(topics, THEMES, strict=True):
        assert set(topic["name"].replace(",", "").split()) <= set(words)
        assert topic["rows"] == assigned.count(topic["name"])
        assert set(topic["examples"]) <= {row["text"] for row in output if row["topic"] == topic["name"]}

    saved = sentmill.directory / "topics.csv"
    saved.write_text(
        saved.read_text().replace(topics[0]["name"] + '",', 'pets",').replace(f"\n{topics[0]['name']},", "\npets,")
    )
    sentmill("score", "topics", *command[1:], "--topics", "topics.csv", "-o", "scored.csv")
    expected = ["pets" if name == topics[0]["name"] else name for name in assigned]
    assert [row["topic"] for row in sentmill.read("scored.csv") if not row["error"]] == expected

    edited = saved.read_text()
    sentmill.run_in_process("jobs", "fetch", job["id"], "--overwrite")
    assert saved.read_text() == edited
    sentmill.run_in_process("jobs", "report", job["id"], "-o", "report.html")
    sections = render_report((sentmill.directory / "report.html").read_text(), tmp_path)
    assert [row[0] for row in sections["Topics"]["rows"][1:]] == [topic["name"] for topic in topics]
    assert len(sections["Map"]["marks"]) == job["metrics"]["clustering"]["distinct_texts"]
    assert any("<script>alert(1)</script>" in mark["title"] for mark in sections["Map"]["marks"])


def test_bad_submissions_are_refused_and_change_no_file(sentmill, command):
    sentmill.write("topics.csv", [("mine",)])
    sentmill.write("empty.csv", [("text",)])
    before = {path.name: path.read_bytes() for path in sentmill.directory.iterdir()}
    for options, message in [
        (("--save-topics", "topics.csv"), "already exists"),
        (("--save-topics", "in.csv", "--overwrite"), "one of its inputs"),
        (("--save-topics", "./out.csv"), "is the job's output"),
        (("--save-topics", "topics.npy"), "ends in .csv"),
        (("--save-topics", "-"), "local file"),
        (("--save-topics", "s3://bucket/topics.csv"), "local file"),
        (("--count", 241), "the input has 240"),
    ]:
        assert message in sentmill(*command, "-o", "out.csv", *options, status=2).stderr
    assert "no rows with a text" in sentmill("discover", "empty.csv", *command[2:], "-o", "out.csv", status=2).stderr
    assert {path.name: path.read_bytes() for path in sentmill.directory.iterdir()} == before


def test_identical_rows_are_one_text(sentmill, command):
    sentmill.write("in.csv", [("text",), *[("the dog eats",), ("The  DOG eats",)] * 25_000])
    job = sentmill.run_json(*command, "-o", "out.csv")
    assert [(topic["name"], topic["rows"]) for topic in job["metrics"]["topics"]] == [("dog eats", 50_000)]
    assert job["metrics"]["clustering"]["clustered_texts"] == 1
    error = sentmill.run_json(*command, "-o", "two.csv", "--count", 2, status=1)["error"]
    assert "--count 2 needs at least as many different texts" in error


def test_workers_deliver_both_files_of_a_detached_job_and_spare_a_file_that_appeared(sentmill, command, redis):
    (sentmill.directory / "saved").mkdir()
    reversed_rows = [("text", "theme"), *generate_rows(240)[::-1]]
    sentmill.write("reversed.csv", reversed_rows)
    detached = "--detach", "--pool", "cpu", "--count", 5
    first = sentmill(*command, "-o", "1.csv", "--save-topics", "saved/1.jsonl", "--shard-rows", 50, *detached)
    second = sentmill(
        "discover", "reversed.csv", *command[2:], "-o", "2.csv", "--save-topics", "saved/2.csv", *detached
    )
    sentmill.write("saved/2.csv", [("mine",)])
    for _ in range(2):
        sentmill.start_worker()
    jobs, job_ids = sentmill.open_workspace().ledger.jobs, [result.stdout.strip() for result in (first, second)]
    wait_until(lambda: [jobs.get(job_id).state for job_id in job_ids] == [JobState.DONE, JobState.UNDELIVERED], 100)
    assert {row["topic"] for row in sentmill.read_lines("saved/1.jsonl")} == {
        row["topic"] for row in sentmill.read("1.csv")
    }
    assert sentmill.read("1.csv") == sentmill.read("2.csv")[::-1]
    assert (sentmill.directory / "saved/2.csv").read_text() == "mine\n"
    assert "It was left alone" in sentmill("jobs", "watch", job_ids[1], status=1).stderr
    (sentmill.directory / "other").mkdir()
    sentmill.run_in_process("jobs", "fetch", job_ids[1], "-o", "other/out.csv")
    assert sentmill.read("other/2.csv") == sentmill.read_lines("saved/1.jsonl")
    assert not list(sentmill.directory.rglob(".sentmill-*"))


def test_a_table_with_more_texts_than_the_sample_is_labeled_in_full(sentmill, encoder, monkeypatch):
    for name in ("SENTMILL_HOME", "SENTMILL_CONFIG"):
        monkeypatch.setenv(name, sentmill.environment[name])
    frame = pd.DataFrame(generate_rows(SAMPLE_SIZE + 1000), columns=["text", "theme"])
    assert frame["text"].nunique() > SAMPLE_SIZE
    (topics_file := sentmill.directory / "topics.csv").write_text("mine")
    options = {"text": "text", "model": encoder, "count": 3, "save_topics": topics_file}
    with pytest.raises(api.InputError, match="already exists"):
        api.discover_topics(frame, **options)
    result = api.discover_topics(frame, overwrite=True, **options)
    warm_runner.slots_pool.close_idle_slots()
    assert adjusted_mutual_info_score(result["theme"], result["topic"]) == pytest.approx(1)
    assert set(pd.read_csv(topics_file)["topic"]) == set(result["topic"])
