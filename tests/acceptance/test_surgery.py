import tomllib

import numpy as np
import pytest
from sentence_transformers import SentenceTransformer

from sentmill.jobs.inspection import entrypoints
from sentmill.jobs.inspection.payloads import ComparisonQuery
from sentmill.jobs.models.references import resolve_existing_model
from tests.support.labeled import generate_topic_rows
from tests.support.pages import render_report
from tests.support.requests import build_local_model
from tests.support.skipthought import generate_rated_rows, save_skip_thought
from tests.support.surgery import CPU, SILENT, format_edit


@pytest.fixture
def skip_thought(tmp_path):
    """The kind of model that loads fastest."""
    return save_skip_thought(tmp_path / "encoder", width=64, word_width=32)[0]


def test_a_word_is_suggested_added_inspected_and_exported(sentmill, tiny_models):
    sentmill("models", "add", tiny_models.encoder(), "--name", "m")
    sentmill.write("corpus.csv", [("id", "message"), (1, "my Stmt is old"), (2, "a stmt, a new stmt today")])
    template = sentmill("surgery", "m", "--suggest", "corpus.csv", "--top-k", 1).stdout
    assert tomllib.loads(template) == {"edit": [{"word": "stmt", "like": ""}]}
    assert "3 times" in template

    (sentmill.directory / "edits.toml").write_text(
        template.replace('like = ""', 'like = "card"') + format_edit("dog", like="cat")
    )
    result = sentmill("surgery", "m", "--edits", "edits.toml", "--name", "m")
    assert "stmt: added, was read as s ##t ##m ##t" in result.stdout
    assert "after:  card 1.00" in result.stdout
    assert "Registered m:2" in result.stderr
    assert sentmill.run_json("models", "show", "m")["parents"][0] == "m:1"
    assert sentmill("neighbors", "m", "card", "--top-k", 1).stdout.split() == ["TOKEN", "COSINE", "stmt", "1.0000"]
    sentmill("jobs", "report", sentmill.run_json("jobs", "list")[0]["id"], "-o", "report.html")
    page = render_report((sentmill.directory / "report.html").read_text(), sentmill.directory)
    word, change, _, after = page["Before and after"]["rows"][1]
    assert (word, change.split()[0], after.split()[:2]) == ("stmt", "added", ["1.00", "card"])
    assert "dogs" in page["What else changes"]["rows"][1][1]

    texts = ["my stmt", "my card"]
    compared = sentmill.run_json("compare", "m", *texts, "--against", "m:1")
    first, second = SentenceTransformer(str(tiny_models.encoder())).encode(texts)
    assert (compared["cosine"], compared["against"]["cosine"]) == pytest.approx((1, first @ second), abs=1e-4)
    sentmill("models", "export", "m", "exported")
    np.testing.assert_allclose(
        SentenceTransformer(str(sentmill.directory / "exported")).encode(texts[0]), second, atol=1e-5
    )


def test_a_refused_edit_leaves_nothing_behind(sentmill, tiny_models):
    (sentmill.directory / "edits.toml").write_text(format_edit("stmt", like="card") + format_edit("[CLS]", like="card"))
    sentmill.write("terms.csv", [("term", "meaning"), ("stmt", "card"), ("CAT", "film")])
    for file, expected_message in (("edits.toml", "edit 2 ('[CLS]')"), ("terms.csv", "CAT (entry 2)")):
        assert (
            expected_message
            in sentmill("surgery", tiny_models.encoder(), "--edits", file, "--name", "m", status=2).stderr
        )
    assert "--edits" in sentmill("surgery", tiny_models.encoder(), "--name", "m", status=2).stderr
    ledger = sentmill.open_workspace().ledger
    assert not ledger.jobs.list_newest() and not ledger.models.list_versions()


def test_surgery_waits_for_a_classifier_that_is_still_training(sentmill, skip_thought):
    sentmill.write("train.csv", generate_topic_rows(200))
    header, *rows = generate_topic_rows(60, seed=1)
    sentmill.write("clean.csv", [header, *rows])
    sentmill.write("jargon.csv", [header, *((text.replace("dog", "k9 unit"), label) for text, label in rows)])
    sentmill.write("terms.csv", [("k9", "team"), ("k9 unit", "dog")])
    options = ("--model", skip_thought, "--frozen", "--skip-baseline-check")
    sentmill("train", "topics", "train.csv", *options, "--name", "plain", "--detach")
    sentmill("surgery", "plain", "--edits", "terms.csv", "--name", "edited", "--detach")
    edited = sentmill.run_json("evaluate", "edited", "jargon.csv", "--against", "plain")["metrics"]
    clean = sentmill.run_json("evaluate", "plain", "clean.csv")["metrics"]
    assert clean["accuracy"] == edited["accuracy"] > edited["against"]["accuracy"]


def test_a_relatedness_model_keeps_its_head_and_its_scale(sentmill, skip_thought):
    sentmill.write("train.csv", [*generate_rated_rows(100, low=10, high=20), (100, "qux", "dog", 10)])
    options = ("--model", skip_thought, "--epochs", 2, "--skip-baseline-check")
    trained = sentmill("train", "relatedness", "train.csv", *options, "--name", "rater")
    assert "1 rows that the model cannot read are left out" in trained.stderr
    sentmill.write("terms.csv", [("k9", "dog")])
    sentmill("surgery", "rater", "--edits", "terms.csv", "--name", "rater")
    compared = sentmill.run_json("compare", "rater", "my old k9", "the dog runs", "--against", "rater:1")
    workspace = sentmill.open_workspace()
    rater = build_local_model(resolve_existing_model(workspace, "rater:1")[1].directory)
    request = ComparisonQuery(rater, ("my old dog", "the dog runs"))
    expected = entrypoints.compare_texts(request, CPU, SILENT)["relatedness"]
    assert 10 < expected == compared["relatedness"] != compared["against"]["relatedness"]
    assert [version.card["scale"] for version in workspace.ledger.models.list_versions()] == [[10, 20]] * 2
