import gzip
import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import pipeline

from tests.support.models import generate_sentences
from tests.support.relatedness import compute_expected_relatedness

EXAMPLES = Path(__file__).parents[2] / "examples"
TEXTS, OTHERS = generate_sentences(30), generate_sentences(30, seed=1)
PAIRS = list(zip(TEXTS, OTHERS, strict=True))


def get_numbers(rows, name):
    return [float(row[name]) for row in rows]


def test_the_examples_score_correctly_with_the_default_models(sentmill):
    sentmill("score", "relatedness", EXAMPLES / "pairs.csv", "-o", "related.csv")
    scores = get_numbers(sentmill.read("related.csv"), "relatedness")
    assert scores[0] > 3.5
    assert scores[-1] < 1.5
    sentmill("score", "relevance", EXAMPLES / "answers.csv", "-o", "relevant.csv")
    relevance = get_numbers(sentmill.read("relevant.csv"), "relevance")
    assert min(relevance[::2]) > 0.9 > max(relevance[1::2])
    sentmill("score", "topics", EXAMPLES / "messages.csv", "--topics", EXAMPLES / "topics.csv", "-o", "topics.csv")
    topics = [row["topic"] for row in sentmill.read("topics.csv")]
    assert topics == ["billing", "delivery", "account", "returns", "billing", "delivery"]


def test_relatedness_keeps_rows_cells_and_order_across_shards(sentmill, tiny_models):
    sentmill.write("in.csv", [("id", "A", "B"), *((f"{row:03}", *pair) for row, pair in enumerate(PAIRS))])
    options = ("--text", "a", "--text", "3", "--model", tiny_models.encoder(), "--shard-rows", 7)
    report = sentmill.run_json("score", "relatedness", "in.csv", *options, "-o", "out.csv")
    rows = sentmill.read("out.csv")
    assert list(rows[0]) == ["id", "A", "B", "relatedness", "truncated", "error"]
    assert [(row["id"], row["A"], row["B"]) for row in rows] == [(f"{row:03}", *pair) for row, pair in enumerate(PAIRS)]
    expected = compute_expected_relatedness(SentenceTransformer(str(tiny_models.encoder())), TEXTS, OTHERS)
    assert get_numbers(rows, "relatedness") == pytest.approx(expected, abs=1e-4)
    assert (report["state"], report["outputs"]) == ("done", [str(sentmill.directory / "out.csv")])
    assert report["rows"] == {"read": 30, "scored": 30, "rejected": 0, "truncated": 0}
    assert report["ran_on"]["engines"] == {"openvino-fp32": 5}
    assert sorted(path.name for path in sentmill.directory.iterdir()) == ["in.csv", "out.csv"]
    assert [path.name for path in (sentmill.home / "store/jobs" / report["id"]).iterdir()] == ["results"]


def test_relevance_puts_the_query_first(sentmill, tiny_models):
    sentmill.write("in.csv", [("passage", "Query"), *(pair[::-1] for pair in PAIRS)])
    sentmill(
        "score", "relevance", "in.csv", "--model", tiny_models.cross_encoder(), "--threshold", 0.4, "-o", "out.csv"
    )
    rows = sentmill.read("out.csv")
    expected = CrossEncoder(str(tiny_models.cross_encoder())).predict(PAIRS)
    assert get_numbers(rows, "relevance") == pytest.approx(expected, abs=1e-4)
    assert [row["relevant"] for row in rows] == [str(score >= 0.4).lower() for score in expected]


def test_classifier_topics_match_the_pipeline(sentmill, tiny_models):
    (sentmill.directory / "in.txt").write_text("\n".join(TEXTS))
    expected = [
        ranked[0] for ranked in pipeline("text-classification", str(tiny_models.classifier()), top_k=None)(TEXTS)
    ]
    min_score = float(np.median([best["score"] for best in expected]))
    sentmill(
        "score", "topics", "in.txt", "--model", tiny_models.classifier(), "--min-score", min_score, "-o", "out.csv"
    )
    rows = sentmill.read("out.csv")
    assert [row["topic"] for row in rows] == [best["label"] if best["score"] >= min_score else "" for best in expected]
    assert get_numbers(rows, "topic_score") == pytest.approx([best["score"] for best in expected], abs=1e-4)

    sentmill("score", "topics", "in.txt", "--model", tiny_models.tagger(), "-o", "tags.parquet")
    tagged = pipeline("text-classification", str(tiny_models.tagger()), top_k=None)(TEXTS)
    assert pq.read_table(sentmill.directory / "tags.parquet")["topics"].to_pylist() == [
        [tag["label"] for tag in ranked if tag["score"] >= 0.5] for ranked in tagged
    ]


def test_listed_topics_rank_by_cosine_or_by_words(sentmill, tiny_models):
    sentmill.write("in.csv", [("text",), *zip(TEXTS), ("the Red Bus wins",)])
    names = ["red_bus", "money", "rain"]
    options = ("score", "topics", "in.csv", "--model", tiny_models.encoder(), "--topics", ", ".join(names))
    sentmill(*options, "--top-k", 2, "-o", "out.csv")
    encoder = SentenceTransformer(str(tiny_models.encoder()))
    similarities = encoder.similarity(encoder.encode(TEXTS), encoder.encode(["red bus", "money", "rain"])).numpy()
    for row, scores in zip(sentmill.read("out.csv"), similarities, strict=False):
        assert json.loads(row["topics"]) == [names[index] for index in np.argsort(-scores)[:2]]
        assert json.loads(row["topic_scores"]) == pytest.approx(np.sort(scores)[::-1][:2], abs=1e-4)
    sentmill(*options, "--method", "words", "-o", "words.csv")
    last = sentmill.read("words.csv")[-1]
    assert (last["topic"], last["topic_score"]) == ("red_bus", "1.0")


def test_bad_rows_keep_their_position_and_too_many_fail_the_job(sentmill, tiny_models):
    lines = ['{"text": "the dog"}', '{"text": " "}', '{"n": 1}', "{oops", '{"text": ["a"]}', '{"text": "\\u200b"}']
    lines += [json.dumps({"text": "cat " * 500}), '{"text": 42}']
    (sentmill.directory / "in.jsonl").write_text("\n".join(lines))
    command = ("embed", "in.jsonl", "--model", tiny_models.encoder())
    report = sentmill.run_json(*command, "-o", "out.jsonl", status=1)
    assert report["rows"] == {"read": 8, "scored": 3, "rejected": 5, "truncated": 1}
    assert "5 of 8 rows were rejected" in report["error"]
    rows = [json.loads(line) for line in (sentmill.directory / "out.jsonl").read_text().splitlines()]
    assert [row["embedding"] is None for row in rows] == [bool(row["error"]) for row in rows]
    assert [row["error"] for row in rows[:3]] == [None, "empty text in text", "missing text in text"]
    assert (rows[3]["unparsed"], rows[6]["truncated"], rows[7]["text"]) == ("{oops", True, 42)
    sentmill("jobs", "watch", report["id"], status=1)

    sentmill(*command, "--max-errors", "70%", "-o", "out.npy")
    matrix = np.load(sentmill.directory / "out.npy")
    assert np.isnan(matrix[:, 0]).tolist() == [bool(row["error"]) for row in rows]
    np.testing.assert_allclose(matrix[0], SentenceTransformer(str(tiny_models.encoder())).encode("the dog"), atol=1e-4)


def test_a_directory_of_mixed_files_is_one_job(sentmill, tiny_models):
    directory = sentmill.directory / "in"
    directory.mkdir()
    (directory / "a.csv.gz").write_bytes(gzip.compress(b"n,Text,source,error\n01,the dog,web,none\n"))
    pq.write_table(pa.table({"text": ["the cat"], "n": [2]}), directory / "b.parquet")
    (directory / "c.jsonl").write_text('{"TEXT": "the bus", "late": [1]}\n')
    (directory / "d.csv").touch()
    sentmill("embed", "in", "--model", tiny_models.encoder(), "-o", "out.parquet")
    assert pq.read_table(sentmill.directory / "out.parquet").drop_columns(["embedding", "truncated"]).to_pydict() == {
        "n": ["01", "2", None],
        "Text": ["the dog", "the cat", "the bus"],
        "source": ["web", None, None],
        "error": ["none", None, None],
        "late": [None, None, [1]],
        "sentmill_source": ["in/a.csv.gz", "in/b.parquet", "in/c.jsonl"],
        "sentmill_error": [None] * 3,
    }


@pytest.mark.parametrize(("content", "header"), [("", ""), ("a,b\n", "a,b,")])
def test_empty_input_gives_empty_output(sentmill, tiny_models, content, header):
    (sentmill.directory / "in.csv").write_text(content)
    sentmill("score", "relatedness", "in.csv", "--model", tiny_models.encoder(), "-o", "out.csv")
    assert (sentmill.directory / "out.csv").read_text() == f"{header}relatedness,truncated,error\n"


def test_a_detached_job_needs_none_of_the_users_files(sentmill, tiny_models):
    sentmill.use_fresh_interpreters()  # Forked processes never have the working directory on sys.path.
    sentmill.write("in.csv", [("text",), *zip(TEXTS)])
    shutil.copytree(tiny_models.encoder(), sentmill.directory / "model")
    for name in ("jobs.py", "storage.py", "workers.py", "cli.py"):
        (sentmill.directory / name).write_text("raise SystemExit('the user’s own module was imported')")
    job_id = sentmill("embed", "in.csv", "--model", "model", "-o", "out.parquet", "--detach").stdout.strip()
    (sentmill.directory / "in.csv").unlink()
    shutil.rmtree(sentmill.directory / "model")
    sentmill("jobs", "watch", job_id)
    assert pq.read_table(sentmill.directory / "out.parquet")["text"].to_pylist() == TEXTS

    sentmill("jobs", "fetch", job_id, "-o", "again.npy")
    assert np.load(sentmill.directory / "again.npy").shape == (30, 32)
    assert "shard 1: scored 30 rows" in sentmill("jobs", "logs", job_id).stdout
    assert f"{job_id}  embed  done" in sentmill("jobs", "list").stdout
    (sentmill.directory / "out.parquet").write_bytes(b"PAR1")
    assert "jobs fetch" in sentmill("jobs", "watch", job_id, status=1).stderr
    sentmill("jobs", "rm", job_id)
    assert sentmill.run_json("jobs", "list") == []
    assert not any((sentmill.home / "store/jobs").iterdir())


def test_registered_models_gain_versions_and_export_completely(sentmill, tiny_models):
    assert sentmill("models", "add", tiny_models.encoder(), "--name", "mine").stdout == "mine:1\n"
    sentmill("models", "add", tiny_models.classifier(), "--name", "mine")
    assert [model["model"] for model in sentmill.run_json("models", "list")] == ["mine:2", "mine:1"]
    assert sentmill.run_json("models", "show", "mine")["labels"] == ["sport", "money", "nature"]
    sentmill.write("in.csv", [("text",), *zip(TEXTS)])
    assert sentmill.run_json("embed", "in.csv", "--model", "mine:1", "-o", "out.npy")["model"] == "mine:1"
    sentmill("models", "export", "mine:1", "exported")
    exported = SentenceTransformer(str(sentmill.directory / "exported"))
    np.testing.assert_allclose(np.load(sentmill.directory / "out.npy"), exported.encode(TEXTS), atol=1e-4)
    assert "several versions" in sentmill("models", "rm", "mine", status=2).stderr
    assert "cannot name a model" in sentmill("models", "add", tiny_models.encoder(), "--name", "../up", status=2).stderr
    sentmill("models", "rm", "mine:1")
    assert len(list((sentmill.home / "store/models").iterdir())) == 1
