import signal
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import event, text

from sentmill.storage.errors import InputError
from sentmill.storage.ledger import Ledger, dispatch
from sentmill.storage.ledger.database import MIGRATIONS, SCHEMA_REVISION, Database
from sentmill.storage.ledger.listing import list_job_summaries
from sentmill.storage.ledger.schema import Base, Job, JobState, Step
from sentmill.storage.ledger.steps import MAX_ATTEMPTS, LostStepError, StepOutcome
from sentmill.storage.payloads import Destination, ModelFiles, Plan, Progress, RowCounts, Sources, StepOutput
from sentmill.storage.settings import Settings


@pytest.fixture(params=["sqlite", "postgresql"])
def open_ledger(request, tmp_path):
    url = f"sqlite:///{tmp_path}/ledger.db"
    if request.param == "postgresql":
        url = request.getfixturevalue("new_postgres_database")()
    return lambda lease=30: Ledger(Settings(tmp_path, url, "", None, lease, None))


def add_job(ledger, shards=3):
    job = Job(id="job", kind="embed", spec={}, sources=Sources({}, {}), on_cluster=True, pools=["gpu", "cpu"])
    steps = [Step(name="shard", stage=1, position=number + 1, rows=10) for number in range(shards)]
    steps.append(Step(name="merge", stage=2))
    ledger.jobs.enqueue(ledger.jobs.add(job).id, steps, Plan(), 10 * shards)
    return [step.id for step in steps]


def claim_step(ledger, step_id, runner="runner"):
    claimed = ledger.steps.claim(step_id, runner, "cpu", "here")
    return claimed and claimed[1]


def test_migrations_build_the_declared_schema(open_ledger):
    with open_ledger().database.begin_read() as session:
        assert compare_metadata(MigrationContext.configure(session.connection()), Base.metadata) == []
    assert ScriptDirectory(str(MIGRATIONS)).get_current_head() == SCHEMA_REVISION


def test_a_newer_ledger_is_refused(open_ledger):
    with open_ledger().database.begin_write() as session:
        session.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(InputError, match="newer Sentmill"):
        open_ledger()


def test_of_many_claims_one_wins(open_ledger):
    ledger = open_ledger()
    first, *_ = add_job(ledger)
    with ThreadPoolExecutor(8) as threads:
        attempts = list(threads.map(lambda _: claim_step(ledger, first), range(8)))
    assert sum(attempt is not None for attempt in attempts) == 1


def test_the_merge_is_due_when_the_last_shard_commits(open_ledger):
    ledger = open_ledger()
    *shards, merge = add_job(ledger, shards=8)
    attempts = [claim_step(ledger, shard) for shard in shards]
    assert claim_step(ledger, merge) is None
    with ThreadPoolExecutor(8) as threads:
        list(
            threads.map(
                lambda step: ledger.steps.finish(step, StepOutcome("", StepOutput(RowCounts(scored=10)))), attempts
            )
        )
    ledger.steps.finish(claim_step(ledger, merge), StepOutcome(""))
    job = ledger.jobs.get("job")
    assert (job.state, job.rows_done, job.counts) == ("done", 80, RowCounts(scored=80))


def test_an_expired_attempt_cannot_commit(open_ledger):
    ledger = open_ledger(lease=0.05)
    first, *_ = add_job(ledger)
    expired_attempt = claim_step(ledger, first)
    time.sleep(0.1)
    ledger.steps.recover()
    current = claim_step(ledger, first)
    assert not ledger.steps.renew(expired_attempt, Progress())
    with pytest.raises(LostStepError):
        ledger.steps.finish(expired_attempt, StepOutcome("", StepOutput(engine="late")))
    ledger.steps.finish(current, StepOutcome("", StepOutput(engine="current")))
    assert ledger.steps.list_for_job("job")[0].output.engine == "current"


def test_attempts_are_capped_but_requeuing_does_not_count(open_ledger):
    ledger = open_ledger()
    first, *_ = add_job(ledger)
    for _ in range(MAX_ATTEMPTS + 1):
        ledger.steps.requeue_step(claim_step(ledger, first), "it is stopping")
    for _ in range(MAX_ATTEMPTS):
        claim_step(ledger, first, "dead-runner")
        ledger.steps.recover(["dead-runner"])
    assert f"shard 1 failed {MAX_ATTEMPTS} times" in ledger.jobs.get("job").error
    assert claim_step(ledger, first) is None
    ledger.jobs.reopen("job", True)
    assert claim_step(ledger, first).attempts == 1


def test_a_second_failure_is_followed_by_a_backoff(open_ledger):
    ledger = open_ledger()
    first, second, *_ = add_job(ledger)
    for _ in range(2):
        ledger.steps.retry(claim_step(ledger, first), "the store is unavailable")
    assert claim_step(ledger, first) is None
    assert ledger.steps.get_next_ready("job") == second


def test_cancelling_fences_running_attempts(open_ledger):
    ledger = open_ledger()
    first, second, *_ = add_job(ledger)
    attempt = claim_step(ledger, first)
    assert ledger.jobs.end("job", JobState.CANCELLED)
    assert claim_step(ledger, second) is None
    with pytest.raises(LostStepError):
        ledger.steps.finish(attempt, StepOutcome(""))


def test_a_job_gets_one_message_for_each_slot_and_lost_ones_are_published_again(open_ledger, monkeypatch):
    monkeypatch.setattr(dispatch, "MESSAGE_TIMEOUT_SECONDS", -1)
    ledger = open_ledger()
    first, *_ = add_job(ledger, shards=9)
    slots = {"cpu": 1, "gpu": 2}

    def reserve_messages():
        return [(step.position, step.pool) for _, step in dispatch.reserve_messages(ledger.database, "job", slots)]

    assert reserve_messages() == [(1, "gpu"), (2, "gpu"), (3, "cpu")]
    assert reserve_messages() == []
    claim_step(ledger, first)  # By the cpu pool, which is now full: its message may simply be waiting.
    dispatch.reset_lost_messages(ledger.database, slots)
    assert reserve_messages() == [(2, "gpu"), (4, "gpu")]


def test_a_step_that_holds_every_slot_fills_its_pool(open_ledger, monkeypatch):
    monkeypatch.setattr(dispatch, "MESSAGE_TIMEOUT_SECONDS", -1)
    ledger = open_ledger()
    first, *_ = add_job(ledger)
    dispatch.reserve_messages(ledger.database, "job", {"cpu": 2})
    attempt = claim_step(ledger, first)
    for slot_count, expected_message_count in ((2, 0), (1, 1)):
        ledger.steps.renew(attempt, Progress(), slots=slot_count)
        dispatch.reset_lost_messages(ledger.database, {"cpu": 2})
        assert len(dispatch.reserve_messages(ledger.database, "job", {"cpu": 2})) == expected_message_count


def test_of_commands_that_take_over_a_job_one_wins(open_ledger):
    ledger = open_ledger()
    add_job(ledger)
    job = ledger.jobs.get("job")
    with ThreadPoolExecutor(4) as threads:
        assert sum(threads.map(lambda name: ledger.jobs.take_over(job, name), "abcd")) == 1


def test_a_listing_omits_the_large_fields_of_a_job(open_ledger):
    ledger = open_ledger()
    add_job(ledger)
    metrics = {"counts": {"scored": 3}, "diagnostics": ["a text with \0"]}
    ledger.jobs.update("job", metrics=metrics, destination=Destination("caf\udce9.csv", "out.csv", False, "host"))
    [job] = list_job_summaries(ledger.database, None)
    assert (job.id, job.state, job.model, job.counts) == ("job", "queued", None, RowCounts(scored=3))
    assert not hasattr(job, "metrics")
    assert job.destination == Destination("caf\udce9.csv", "out.csv", False, "host")


def test_a_model_version_is_never_reused(open_ledger):
    models = open_ledger().models
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda _: models.add("m", ModelFiles("models/m", {}), {}), range(4)))
    models.remove(models.list_versions("m")[0])
    models.add("m", ModelFiles("models/m", {}), {})
    assert [model.version for model in models.list_versions("m")] == [5, 3, 2, 1]


def test_a_stop_in_the_middle_of_a_query_leaves_sqlite_unlocked(tmp_path, request):
    def interrupt_selects(connection, cursor, statement, *_):
        if statement.startswith("SELECT"):
            signal.raise_signal(signal.SIGTERM)

    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGTERM, previous_handler))
    database = Database(f"sqlite:///{tmp_path / 'ledger.db'}")
    event.listen(database.engine, "after_cursor_execute", interrupt_selects)
    # Like a command that is requeuing its steps, this keeps the traceback, and with it the query's cursor.
    with pytest.raises(KeyboardInterrupt) as interrupt, database.begin_read() as session:
        session.execute(text("SELECT name FROM sqlite_master")).all()
    with closing(sqlite3.connect(tmp_path / "ledger.db", timeout=0)) as other:
        other.execute("BEGIN EXCLUSIVE")
        assert other.in_transaction and interrupt.traceback
    assert signal.getsignal(signal.SIGTERM) is signal.default_int_handler
