"""Databases, S3 objects and pipes as the inputs and outputs of commands and API calls."""

import csv
import gzip
import io
import json
import os
import subprocess
from contextlib import chdir
from unittest.mock import patch

import psutil
import pytest
from msgspec.structs import replace

import sentmill as api
from sentmill.storage.remote import objects
from tests.support.labeled import generate_topic_rows
from tests.support.remote import PASSWORD, build_request, create_connector, create_password_role, execute_sql
from tests.support.s3 import run_s3_server
from tests.support.services import wait_until

TICKETS = (
    "CREATE TABLE tickets (id bigint PRIMARY KEY, price numeric(6,2), body text)",
    "INSERT INTO tickets VALUES (2, 0.25, 'my card is lost'), (1, NULL, 'where is my refund')",
)


@pytest.fixture
def score(tiny_models):
    return "score", "topics", "--topics", "card,refund", "--model", tiny_models.encoder(), "--precision", "fp32"


@pytest.fixture
def database(sentmill):
    execute_sql(url := f"sqlite:///{sentmill.directory}/data.db", *TICKETS)
    return url


@pytest.fixture
def postgres(new_postgres_database):
    """Return the superuser's URL, and a URL with a password whose role may read `tickets` and create tables."""
    role, url = create_password_role(owner_url := new_postgres_database())
    comment = 'ALTER TABLE tickets ADD comment jsonb DEFAULT \'{"body": "thanks"}\''
    execute_sql(
        owner_url, *TICKETS, comment, f"GRANT SELECT ON tickets TO {role}", f"GRANT CREATE ON SCHEMA public TO {role}"
    )
    return owner_url, url


@pytest.fixture(scope="module")
def s3_server(tmp_path_factory):
    with run_s3_server(tmp_path_factory.mktemp("s3") / "server") as (bucket, environment):
        yield bucket, {name: value for name, value in environment.items() if name.startswith("AWS_")}


def assert_no_password(sentmill):
    for path in (path for path in sentmill.home.rglob("*") if path.is_file()):
        assert PASSWORD.encode() not in path.read_bytes(), path


def find_background_process(marker):
    return next(
        process
        for process in psutil.process_iter(["environ", "cmdline"])
        if (process.info["environ"] or {}).get("TEST_MARKER") == marker and "--from-client" in process.info["cmdline"]
    )


def test_a_detached_job_reads_and_writes_postgres_without_exposing_the_password(sentmill, score, postgres):
    owner_url, url = postgres
    command = (*score, url, "--table", "tickets", "--text", "body+comment.body", "-o", url, "--output-table", "scores")
    job_id = sentmill.run_json(*command, "--detach")["id"]
    report = sentmill.run_json("jobs", "watch", job_id)
    public_url = url.replace(f":{PASSWORD}", "")
    assert (report["inputs"], report["outputs"]) == ([f"{public_url}#tickets"], [f"{public_url}#scores"])
    rows = execute_sql(url, "SELECT id, price::text, body, pg_typeof(price)::text, topic IS NOT NULL FROM scores")
    assert rows == [(1, None, "where is my refund", "numeric", True), (2, "0.25", "my card is lost", "numeric", True)]
    assert execute_sql(url, "SELECT DISTINCT comment FROM scores") == [({"body": "thanks"},)]
    assert_no_password(sentmill)
    assert not list((sentmill.home / "tables").iterdir())

    assert "already exists" in sentmill.run_in_process(*command, status=2)
    execute_sql(url, "CREATE VIEW recent AS SELECT id, topic FROM scores", "DELETE FROM scores WHERE id = 1")
    sentmill.environment["PGPASSWORD"] = PASSWORD
    assert "has since been changed" in sentmill.run_in_process("jobs", "watch", job_id, status=1)
    sentmill.run_in_process("jobs", "fetch", job_id, "-o", url, "--output-table", "scores", "--overwrite")
    assert execute_sql(url, "SELECT id FROM recent") == [(1,), (2,)]
    overwrite_input = ("-o", owner_url, "--output-table", "public.tickets", "--overwrite")
    assert "The job reads" in sentmill.run_in_process("jobs", "fetch", job_id, *overwrite_input, status=2)
    execute_sql(owner_url, "CREATE TABLE narrow (id int, body text, topic text)", "GRANT ALL ON narrow TO PUBLIC")
    message = sentmill.run_in_process(*command, "--output-table", "narrow", "--overwrite", "--detach", status=2)
    assert "lacks the columns price, comment, topic_score, truncated, error," in message
    sentmill.write("nul.csv", [["text"], ["a\0b c"]])
    assert "NUL" in sentmill.run_in_process(*score, "nul.csv", "-o", url, "--output-table", "t", "--detach", status=2)


def test_a_celery_job_is_delivered_by_the_submitter_and_else_by_a_worker_or_a_fetch(sentmill, score, postgres, redis):
    owner_url, url = postgres
    worker_role, worker_url = create_password_role(owner_url)
    execute_sql(owner_url, f"GRANT CREATE ON SCHEMA public TO {worker_role}")
    (password_file := sentmill.directory / "pgpass").touch(0o600)
    password_file.write_text(f"*:*:*:{worker_role}:{PASSWORD}")
    sentmill.use_fresh_interpreters()  # The background processes are found by their arguments.
    jobs, job_ids = sentmill.open_workspace().ledger.jobs, {}
    for table, output in {"by_submitter": url, "by_worker": worker_url, "by_fetch": url}.items():
        sentmill.environment["TEST_MARKER"] = str(sentmill.home / table)
        options = ("--query", "SELECT body FROM tickets", "-o", output, "--output-table", table, "--detach")
        job_ids[table] = sentmill.run_in_process(*score, url, *options).strip()
        process = find_background_process(sentmill.environment.pop("TEST_MARKER"))
        assert PASSWORD not in str(process.info)
        if table != "by_submitter":
            process.kill()
    worker = sentmill.start_worker(PGPASSFILE=str(password_file))
    wait_until(lambda: all(jobs.get(job_ids[table]).delivered for table in ("by_submitter", "by_worker")))
    wait_until(lambda: any("PGPASSWORD" in event.message for event in jobs.list_events(job_ids["by_fetch"])))
    assert execute_sql(url, "SELECT count(*), to_regclass('by_fetch') FROM by_submitter") == [(2, None)]
    sentmill.environment["PGPASSWORD"] = PASSWORD
    sentmill("jobs", "fetch", job_ids["by_fetch"])
    expected, *others = (execute_sql(owner_url, f"SELECT * FROM {table}") for table in job_ids)
    assert others == [expected, expected]
    assert PASSWORD not in worker.log.read_text()
    assert_no_password(sentmill)


def test_overwrite_covers_only_the_table_as_it_was_at_submission(sentmill, score, database, redis):
    execute_sql(database, "CREATE TABLE scores AS SELECT 7 AS id")
    options = ("--table", "tickets", "--text", "body", "-o", database, "--output-table", "scores", "--overwrite")
    jobs = sentmill.open_workspace().ledger.jobs
    client = sentmill.start(*score, database, *options)
    job_id = wait_until(lambda: jobs.list_newest(states=["queued"]))[0].id
    execute_sql(database, "INSERT INTO scores VALUES (8)")
    worker = sentmill.start_worker()
    assert client.wait() == 1
    assert "changed after the command" in client.log.read_text()
    wait_until(lambda: any("changed after the command" in event.message for event in jobs.list_events(job_id)))
    worker.terminate()
    assert execute_sql(database, "SELECT id FROM scores") == [(7,), (8,)]

    execute_sql(database, "DELETE FROM scores WHERE id = 8")
    sentmill.run_in_process("jobs", "watch", job_id)
    assert execute_sql(database, "SELECT id FROM scores") == [(2,), (1,)]
    # As if the writer had died between the table's commit and the ledger's.
    jobs.update(job_id, delivered=None)
    sentmill.run_in_process("jobs", "watch", job_id)
    # The same URL can name another database on another host.
    destination = jobs.get(job_id).destination
    destination.remote = replace(destination.remote, server="other-host")
    jobs.update(job_id, delivered=None, destination=destination)
    assert "not on the same server" in sentmill.run_in_process("jobs", "watch", job_id, status=1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("DB -o out.csv", "either --table NAME or --query"),
        ("DB --table t --query q -o out.csv", "either --table NAME or --query"),
        ("DB --table ticket -o out.csv", "Its tables: tickets"),
        ("DB --table tickets --text subject -o out.csv", "data.db#tickets"),
        ("sqlite:///missing.db --table t -o out.csv", "There is no file"),
        ("in.csv --table t -o out.csv", "go with a database URL"),
        ("in.csv --format jsonl -o out.csv", "goes with the input -"),
        ("- --format jsnol -o out.csv", "cannot be 'jsnol'"),
        ("in.csv -o DB", "--output-table NAME go together"),
        ("in.csv -o sqlite:///missing/a.db --output-table t", "missing or not writable"),
        ("in.csv -o sqlite:///in.csv --output-table t", "not a database"),
        ("in.csv -o sqlite:///../home/ledger.db --output-table t", "Sentmill's own database"),
        ("DB --table v --text body -o DB --output-table Tickets --overwrite", "The job reads"),
        ("sqlite:///link.csv --table tickets --text body -o link.csv --overwrite", "the job's input"),
        ("in.csv -o -", "Omit --detach"),
        ("in.csv -o - --json", "both write to standard output"),
        ("in.csv -o ftp://127.0.0.1/out.csv", "not supported"),
    ],
)
def test_a_wrong_location_is_refused_at_submission(sentmill, score, database, arguments, message):
    sentmill.write("in.csv", [["text"], ["my card is lost"]])
    execute_sql(database, "CREATE VIEW v AS SELECT * FROM tickets")
    os.link(sentmill.directory / "data.db", sentmill.directory / "link.csv")
    arguments = arguments.replace("DB", "sqlite:///data.db").split()
    assert message in sentmill.run_in_process(*score, *arguments, "--detach", status=2)
    assert not sentmill.open_workspace().ledger.jobs.list_newest()
    assert not list(sentmill.home.glob("tables/*"))
    assert sorted(path.name for path in sentmill.directory.iterdir()) == ["data.db", "in.csv", "link.csv"]


def test_pipes(sentmill, score):
    rows = [{"id": 7, "text": "my card is lost"}, {"id": 8, "text": "où est my refund"}]
    command = [sentmill.program, *map(str, score), "-", "--format", "jsonl.gz", "-o", "-"]
    lines = gzip.compress("\n".join(map(json.dumps, rows)).encode())
    result = subprocess.run(command, input=lines, capture_output=True, env=sentmill.environment)
    assert result.returncode == 0, result.stderr
    scored = list(csv.DictReader(io.StringIO(result.stdout.decode())))
    assert [(row["id"], row["text"]) for row in scored] == [(str(row["id"]), row["text"]) for row in rows]
    [job] = sentmill.open_workspace().ledger.jobs.list_newest()
    assert job.delivered
    fetched = json.loads(sentmill.run_in_process("jobs", "fetch", job.id, "-o", "-", "--output-format", "json"))
    assert [(row["id"], row["topic"]) for row in fetched] == [(7, scored[0]["topic"]), (8, scored[1]["topic"])]
    assert "cannot write out.pdf" in sentmill.run_in_process("jobs", "fetch", job.id, "-o", "out.pdf", status=2)
    sentmill.use_fresh_interpreters()  # The interpreter flushes standard output when it exits.
    read_end, write_end = os.pipe()
    os.close(read_end)
    command = [sentmill.program, "jobs", "fetch", job.id, "-o", "-"]
    result = subprocess.run(command, stdout=write_end, stderr=subprocess.PIPE, text=True, env=sentmill.environment)
    os.close(write_end)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1), result.stderr
    assert "Broken pipe. The results are kept" in result.stderr
    assert "submitted with -o -" in sentmill.run_in_process("jobs", "fetch", job.id, status=2)


def test_s3_inputs_and_outputs(sentmill, score, s3_server):
    bucket, environment = s3_server
    sentmill.environment |= environment
    bucket.pipe("bucket/in/a.csv", b"text\nmy card is lost\n")
    bucket.pipe("bucket/in/b/c.jsonl", b'{"text": "where is my refund"}\n')
    bucket.pipe("bucket/topics.csv", b"topic,text\nbank,my card\n")
    command = (*score, "--topics", "s3://bucket/topics.csv", "s3://bucket/in/", "-o", "s3://bucket/out.jsonl")
    report = sentmill.run_json(*command, "--key", "night")
    rows = map(json.loads, bucket.cat("bucket/out.jsonl").splitlines())
    assert [(row["source"], row["topic"]) for row in rows] == [(name, "bank") for name in report["inputs"]]
    assert report["inputs"] == ["s3://bucket/in/a.csv", "s3://bucket/in/b/c.jsonl"]
    assert json.loads(sentmill.run_in_process(*command, "--key", "night", "--detach", "--json"))["id"] == report["id"]
    bucket.pipe("bucket/in/a.csv", b"text\nmy card is LOST\n")
    assert b"LOST" in bucket.cat("bucket/in/a.csv"), "the S3 server returned an overwritten version"
    for arguments, message in [
        (("--key", "night"), "The key 'night' belongs"),
        ((), "already exists"),
        (("-o", "s3://bucket/in/a.csv", "--overwrite"), "The job reads"),
        (("-o", "s3://bucket/"), "is a prefix"),
    ]:
        assert message in sentmill.run_in_process(*command, *arguments, "--detach", status=2)


def test_an_s3_object_that_is_replaced_during_its_download_is_refused(s3_server, tmp_path):
    bucket, environment = s3_server
    bucket.pipe("bucket/changing/a.csv", b"old")
    for url in ("s3://bucket/changing/a.csv", "s3://bucket/changing"):
        with patch.dict(os.environ, environment):
            connector = create_connector(url)

            def download_and_replace(name, target, download=connector._files.get_file, url=url):
                download(name, target)
                bucket.pipe(name, url.encode())

            connector._files.get_file = download_and_replace
            with pytest.raises(api.InputError, match=r"changing/a\.csv changed while it was read"):
                connector.create_snapshot(tmp_path)


def test_s3_objects_are_copied_by_prefix_and_replaced_conditionally(s3_server, tmp_path):
    bucket, environment = s3_server
    with patch.dict(os.environ, environment):
        for key in ("raw/day=1/a [1].csv", "raw/b.csv", "raw.csv"):
            bucket.pipe(f"bucket/{key}", b"1")
        snapshot = create_connector("s3://bucket/raw").create_snapshot(tmp_path)
        assert snapshot.identifiers == ["s3://bucket/raw/b.csv", "s3://bucket/raw/day=1/a [1].csv"]
        assert (snapshot.path / "day=1/a [1].csv").read_bytes() == b"1"
        with pytest.raises(api.InputError, match="There is no object or prefix"):
            create_connector("s3://bucket/missing.csv").create_snapshot(tmp_path)

        connector = create_connector("s3://bucket/out.csv")
        connector.check_writable()
        assert connector.get_output_state().version is None
        for content in (b"", os.urandom(6 << 20)):
            with patch.object(objects, "_MIN_PART_BYTES", 5 << 20):
                version = connector.write(build_request(content=content)).checksum
            assert (bucket.cat("bucket/out.csv"), connector.get_output_state().version) == (content, version)
        with pytest.raises(api.InputError, match="Cannot write"):
            connector.write(
                build_request(content=b"x", before_commit=lambda _: bucket.pipe("bucket/out.csv", b"other"))
            )
        assert bucket.cat("bucket/out.csv") == b"other"
        assert bucket.list_multipart_uploads("bucket") == []

        os.environ["AWS_SECRET_ACCESS_KEY"] = "wrong"
        with pytest.raises(api.InputError, match="AWS_SECRET_ACCESS_KEY"):
            create_connector("s3://bucket/out.csv").check_writable()


def test_the_api_trains_evaluates_and_embeds_from_a_database(sentmill, tiny_models, database):
    values = ", ".join(f"('{text}', '{topic}')" for text, topic in generate_topic_rows(60)[1:])
    execute_sql(database, "CREATE TABLE labeled (text, label)", f"INSERT INTO labeled VALUES {values}")
    model = tiny_models.encoder()
    with chdir(sentmill.directory), patch.dict(os.environ, sentmill.environment, clear=True):
        api.train_topics(
            database, table="labeled", model=model, frozen=True, skip_baseline_check=True, name="m", detach=True
        ).wait()
        job = api.evaluate_model("m", [database], query="SELECT * FROM labeled LIMIT 20", detach=True).wait()
        assert job.rows["scored"] == 20
        options = {"output": "sqlite:///new.db", "output_table": "v", "precision": "fp32", "detach": True}
        api.embed_texts(["my card", "a refund"], model=model, **options).wait()
        with pytest.raises(api.InputError, match=r"u:\*\*\*@.*needs `output`"):
            api.embed_texts(f"postgresql://u:{PASSWORD}@127.0.0.1/d", table="t")
    rows = execute_sql(f"sqlite:///{sentmill.directory}/new.db", "SELECT json_array_length(embedding) > 1 FROM v")
    assert rows == [(1,), (1,)]


def test_options_and_corpora_are_staged_from_a_database_or_a_pipe(sentmill, tiny_models, database, redis):
    rows = generate_topic_rows(300)
    values = ", ".join(f"('{text}', '{topic}')" for text, topic in rows[1:])
    execute_sql(database, "CREATE TABLE labeled (text, label)", f"INSERT INTO labeled VALUES {values}")
    execute_sql(database, "CREATE TABLE glossary AS SELECT 'chargeback' AS term, 'a refund' AS meaning")
    sentmill.write("train.csv", generate_topic_rows(60, seed=1))
    model, jobs = tiny_models.encoder(), sentmill.open_workspace().ledger.jobs
    options = ("--name", "m", "--detach")
    train = ("train", "topics", "train.csv", "--model", model, "--frozen", "--valid", database, "--table", "labeled")
    assert jobs.get(sentmill.run_in_process(*train, *options).strip()).state == "queued"
    distill = ("distill", "m", "--student", "static", "--texts", database, "--query", "SELECT text FROM labeled")
    job = jobs.get(sentmill.run_in_process(*distill, "--name", "student", "--detach").strip())
    assert (job.rows_read, list(job.sources.tables.values())) == (300, [database])
    surgery = ("surgery", model, "--edits", database, "--table", "glossary", "--name", "edited", "--detach")
    assert jobs.get(sentmill.run_in_process(*surgery).strip()).state == "queued"
    suggest = ("surgery", model, "--suggest", database, "--query", "SELECT 'cardcard' AS text FROM labeled")
    assert "cardcard" in sentmill(*suggest).stdout

    skipthought = ("train", "skipthought", "--lines", "sentences", "--name", "encoder", "--detach")
    assert "not database tables" in sentmill.run_in_process(*skipthought, database, status=2)
    corpus = "\n".join(text for text, _ in rows[1:]).encode()
    result = subprocess.run(
        [sentmill.program, *skipthought, "-"], input=corpus, capture_output=True, env=sentmill.environment
    )
    assert result.returncode == 0, result.stderr
    assert list(jobs.get(result.stdout.decode().strip()).sources.tables.values()) == ["standard input"]
    assert not list((sentmill.home / "tables").iterdir())
