"""PostgreSQL, an S3 store, and a worker that shares no directory with the submitter."""

import json
import shutil

from sentence_transformers import SentenceTransformer

from tests.support.labeled import generate_topic_rows
from tests.support.s3 import run_s3_server
from tests.support.services import wait_until


def test_a_pipeline_runs_through_s3_and_removing_it_empties_the_bucket(
    sentmill, tiny_models, redis, new_postgres_database, tmp_path
):
    with run_s3_server(tmp_path / "s3") as (bucket, environment):
        sentmill.environment |= environment | {"SENTMILL_DATABASE_URL": new_postgres_database()}
        sentmill.write("train.csv", generate_topic_rows(120))
        sentmill.write("in.csv", rows := generate_topic_rows(300, seed=1))
        shutil.copytree(tiny_models.encoder(), sentmill.directory / "encoder")
        training = sentmill.run_json(
            "train",
            "topics",
            "train.csv",
            "--model",
            "encoder",
            "--frozen",
            "--skip-baseline-check",
            "--name",
            "m",
            "--detach",
        )
        score = ("score", "topics", "in.csv", "--model", "m", "--shard-rows", 100, "--precision", "fp32")
        scoring = sentmill.run_json(*score, "-o", "out.csv", "--detach")
        # Nothing that the submitter had is at its path while the worker runs.
        hidden = [directory.rename(f"{directory}-hidden") for directory in (sentmill.directory, sentmill.home)]
        sentmill.directory.mkdir()
        sentmill.home.mkdir()
        worker = sentmill.start_worker(SENTMILL_HOME=str(tmp_path / "worker"))
        jobs = sentmill.open_workspace().ledger.jobs
        wait_until(lambda: jobs.get(scoring["id"]).finished_at and not jobs.list_pending_cleanup(), 300)
        assert jobs.get(scoring["id"]).error is None
        assert not [key for key in bucket.find("bucket") if "/staged/" in key]
        assert "hunter2" not in worker.log.read_text()
        for directory in (sentmill.directory, sentmill.home):
            shutil.rmtree(directory)
            hidden.pop(0).rename(directory)

        sentmill("jobs", "watch", scoring["id"])
        sentmill("models", "export", "m", "exported")
        sentmill("jobs", "rm", training["id"], scoring["id"])
        assert {key.split("/")[2] for key in bucket.find("bucket")} == {"models"}
        sentmill("models", "rm", "m")
        assert bucket.find("bucket") == []
        sentmill.environment["AWS_SECRET_ACCESS_KEY"] = "hunter3"
        findings = {finding["part"]: finding for finding in sentmill.run_json("doctor", status=1)}
        assert not findings["store"]["ok"]

    scored, texts = sentmill.read("out.csv"), [text for text, _ in rows[1:]]
    assert [row["text"] for row in scored] == texts
    labels = json.loads((sentmill.directory / "exported/sentmill.json").read_text())["labels"]
    logits = SentenceTransformer(str(sentmill.directory / "exported")).encode(texts)
    assert [row["topic"] for row in scored] == [labels[best] for best in logits.argmax(1)]
