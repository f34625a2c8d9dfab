"""An exported relevance model has one logit, and gives the stored model's scores in sentence-transformers."""

import json

import pytest
from sentence_transformers import CrossEncoder

from sentmill.jobs.data.examples import NOT_RELEVANT, RELEVANT
from sentmill.jobs.data.splitting import hash_row
from sentmill.jobs.models import registry
from sentmill.jobs.models.config import read_model_config
from sentmill.jobs.models.references import resolve_existing_model
from sentmill.jobs.models.row_hashes import RowHashes, attach_row_hashes, load_row_hashes
from tests.stored.make import restore_home
from tests.support.labeled import generate_pair_rows
from tests.support.models import generate_sentences, save_transformer

QUERY = "My old dog runs"
PASSAGES = generate_sentences(20, max_words=70)


def check_export(sentmill, name):
    sentmill.write("in.csv", [("query", "passage"), *((QUERY, passage) for passage in PASSAGES)])
    sentmill("score", "relevance", "in.csv", "--model", name, "-o", "stored.csv")
    expected = [float(row["relevance"]) for row in sentmill.read("stored.csv")]
    sentmill.run_in_process("models", "export", name, "exported")
    model = CrossEncoder(str(sentmill.directory / "exported"))
    assert model.predict([(QUERY, passage) for passage in PASSAGES]) == pytest.approx(expected, abs=1e-5)
    ranking = sorted(model.rank(QUERY, PASSAGES), key=lambda match: match["corpus_id"])
    assert [match["score"] for match in ranking] == pytest.approx(expected, abs=1e-5)
    return expected


def test_a_model_of_the_first_release_is_exported_and_read_back(sentmill):
    restore_home(sentmill, "first-release")
    expected = check_export(sentmill, "relevance")
    assert "logits.sigmoid()" in (sentmill.directory / "exported/README.md").read_text()
    sentmill("score", "relevance", "in.csv", "--model", "./exported", "-o", "exported.csv")
    rows = sentmill.read("exported.csv")
    assert [float(row["relevance"]) for row in rows] == pytest.approx(expected, abs=1e-5)
    assert [row["relevant"] for row in rows] == [row["relevant"] for row in sentmill.read("stored.csv")]
    sentmill.write("test.csv", generate_pair_rows(40, seed=5))
    against = sentmill.run_json("evaluate", "./exported", "test.csv", "--against", "relevance")["metrics"]["against"]
    assert (against["fixed"], against["broken"]) == (0, 0)
    command = ("score", "relatedness", "in.csv", "--model", "./exported", "-o", "out.csv")
    assert "`score relevance`" in sentmill.run_in_process(*command, status=2)


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_other_head_layouts_are_converted(sentmill, family):
    directory = save_transformer(sentmill.directory / "m", family, [NOT_RELEVANT, RELEVANT])
    (directory / "sentmill.json").write_text(json.dumps({"task": "relevance", "labels": [NOT_RELEVANT, RELEVANT]}))
    scores = check_export(sentmill, "./m")
    assert max(scores) - min(scores) > 0.01


def test_a_converted_export_keeps_the_row_hashes_of_its_model(sentmill):
    directory = save_transformer(sentmill.directory / "m", "bert", [NOT_RELEVANT, RELEVANT])
    (directory / "sentmill.json").write_text(json.dumps({"task": "relevance", "labels": [NOT_RELEVANT, RELEVANT]}))
    workspace, hashes = sentmill.open_workspace(), RowHashes(fitted={hash_row((QUERY, PASSAGES[0]))})
    files = registry.store_model(workspace, read_model_config(directory, "m"))
    workspace.ledger.models.add("trained", attach_row_hashes(workspace, files, hashes), {})
    registry.export_model(workspace, "trained", exported := sentmill.directory / "exported")
    assert len(read_model_config(exported, "exported").labels) == 1
    assert load_row_hashes(workspace, [resolve_existing_model(workspace, str(exported))[0]]) == hashes
