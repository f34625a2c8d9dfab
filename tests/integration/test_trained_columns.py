"""A scoring job reads the columns that its model was trained on, and follows an alias that moves while it waits."""

import json
import os
import shutil
from contextlib import chdir
from unittest.mock import patch

import pytest

import sentmill as api
from sentmill.jobs.scoring.draft_sizing import MIN_JOB_ROWS
from sentmill.workers.client import job_client, warm_runner
from tests.support.models import generate_sentences, save_transformer

ROWS = list(zip(generate_sentences(6), generate_sentences(6, 1), strict=True))


@pytest.fixture(autouse=True)
def api_home(sentmill):
    with chdir(sentmill.directory), patch.dict(os.environ, sentmill.environment, clear=True):
        yield
    warm_runner.slots_pool.close_idle_slots()


@pytest.fixture
def add_version(sentmill, tiny_models):
    def add_classifier(text_column):
        directory = shutil.copytree(tiny_models.classifier(), sentmill.directory / f"model-{text_column}")
        (directory / "sentmill.json").write_text(json.dumps({"task": "topics", "text_columns": [text_column]}))
        return api.add_model(directory, name="m")["model"]

    return add_classifier


def score_rows(sentmill, header, model, **options):
    sentmill.write("in.csv", [header, *ROWS])
    api.score_topics("in.csv", model=model, output="out.csv", overwrite=True, **options)
    return [row["topic_score"] for row in sentmill.read("out.csv")]


def score_while_promoting(version, **options):
    """Score in.csv with m@prod, which moves to `version` between the job's staging and its start."""
    resolve_dependencies = job_client.resolve_dependencies

    def promote_and_resolve(workspace):
        api.promote_model(version)
        resolve_dependencies(workspace)

    with patch.object(job_client, "resolve_dependencies", promote_and_resolve):
        return api.score_topics("in.csv", model="m@prod", after=api.list_jobs()[0], output="moved.csv", **options)


def test_trained_columns_are_read_without_the_text_option(sentmill, add_version):
    joined, plain, positional = map(add_version, ("subject+text", "body", "column_1"))
    scores = {text: score_rows(sentmill, ("subject", "text"), joined, text=text) for text in ("subject+text", "text")}
    assert scores["subject+text"] != scores["text"]
    assert score_rows(sentmill, ("subject", "text"), joined) == scores["subject+text"]
    assert score_rows(sentmill, ("title", "text"), joined) == scores["text"]
    assert score_rows(sentmill, ("subject", "body"), plain) == scores["text"]
    assert score_rows(sentmill, ("body", "text"), plain) == scores["text"]
    with pytest.raises(api.InputError, match="Cannot tell where the text is"):
        score_rows(sentmill, ("column_1", "column_2"), positional)

    api.promote_model(plain)
    sentmill.write("in.csv", [("subject", "text"), *ROWS])
    with pytest.raises(api.JobFailedError, match=r"was trained on --text subject\+text"):
        score_while_promoting(joined)


def test_an_alias_may_move_to_a_model_without_a_draft(sentmill, tiny_models):
    api.promote_model(api.add_model(tiny_models.classifier(), name="m")["model"])
    labels = [f"label {index}" for index in range(300)]
    version = api.add_model(save_transformer(sentmill.directory / "many", labels=labels), name="m")["model"]
    score_rows(sentmill, ("subject", "text"), "m@prod")
    sentmill.write("in.csv", [("text",), *zip(generate_sentences(MIN_JOB_ROWS, max_words=6))])
    job = score_while_promoting(version)
    assert (job.model, job.rows["scored"]) == (version, MIN_JOB_ROWS)
