"""Every archived ledger migrates on SQLite and on PostgreSQL, and both then give the same jobs and views."""

import json
from pathlib import Path

import pytest
from alembic import command
from alembic.config import Config
from sqlalchemy import MetaData, create_engine, make_url, text

from sentmill.storage.ledger.database import MIGRATIONS
from tests.stored.make import restore_home

ARCHIVES = sorted(path.name.removesuffix(".tar.xz") for path in Path(__file__).parent.glob("*.tar.xz"))
VIEW_QUERIES = (
    "SELECT id, kind, state, error, priority, model, target, rows_read, rows_scored, rows_rejected FROM sentmill_jobs",
    "SELECT model, name, version, kind, aliases, base, job_id FROM sentmill_models",
    "SELECT job_id, model, metric, value FROM sentmill_metrics",
    "SELECT name, alias, action, version, previous_version, job_id FROM sentmill_promotions",
)


def copy_ledger(sqlite_path, postgres_url, revision):
    """Create the schema of `revision` on PostgreSQL, and copy the rows of the unmigrated SQLite ledger into it."""
    source = create_engine(f"sqlite:///{sqlite_path}")
    target = create_engine(make_url(postgres_url).set(drivername="postgresql+psycopg"))
    with source.connect() as reader, target.begin() as writer:
        config = Config(attributes={"connection": writer})
        config.set_main_option("script_location", str(MIGRATIONS))
        command.upgrade(config, revision)
        (metadata := MetaData()).reflect(reader)
        for table in metadata.sorted_tables:
            if table.name != "alembic_version" and (rows := reader.execute(table.select()).mappings().all()):
                writer.execute(table.insert(), rows)
    source.dispose()
    target.dispose()


def read_ledger(sentmill):
    with sentmill.open_workspace().ledger.database.begin_read() as session:
        views = [{tuple(row) for row in session.execute(text(query))} for query in VIEW_QUERIES]
    jobs = json.loads(sentmill.run_in_process("jobs", "list", "--limit", 0, "--json"))
    return jobs, json.loads(sentmill.run_in_process("models", "list", "--json")), *views


@pytest.mark.parametrize("name", ARCHIVES)
def test_an_archived_ledger_migrates_on_both_databases(sentmill, new_postgres_database, name):
    revision, postgres_url = restore_home(sentmill, name), new_postgres_database()
    engine = create_engine(f"sqlite:///{sentmill.home / 'ledger.db'}")
    with engine.begin() as connection:
        job_count = connection.scalar(text("SELECT count(*) FROM jobs"))
        # What earlier releases stored for a job whose output no process could write.
        forget_delivery = "UPDATE jobs SET delivered = NULL WHERE id = (SELECT max(id) FROM jobs WHERE delivered > '')"
        undelivered_ids = connection.scalars(
            text(f"{forget_delivery} AND :is_old RETURNING id"), {"is_old": revision < "0003"}
        ).all()
    engine.dispose()
    copy_ledger(sentmill.home / "ledger.db", postgres_url, revision)

    on_sqlite = jobs, models, job_rows, model_rows, metric_rows, _ = read_ledger(sentmill)
    assert len(jobs) == job_count
    assert [job["id"] for job in jobs if job["state"] == "undelivered"] == undelivered_ids
    assert {(row[0], row[2], row[6], row[8]) for row in job_rows} == {
        (job["id"], job["state"], job["target"] or None, job["rows"]["scored"]) for job in jobs
    }
    assert {row[0] for row in model_rows} == {model["model"] for model in models}
    headline_metrics = {(model["model"], *item) for model in models for item in model["headline_metric"].items()}
    assert headline_metrics or name == "skip-thought-and-surgery"  # Its models had no validation rows.
    assert headline_metrics <= {row[1:] for row in metric_rows}
    sentmill.environment["SENTMILL_DATABASE_URL"] = postgres_url
    assert read_ledger(sentmill) == on_sqlite
