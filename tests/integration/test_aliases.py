"""Aliases, promotion by a gate, `--after`, job filters and the SQL views, on both databases."""

import json
import secrets
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import text, update

from sentmill.jobs.lifecycle.dependencies import check_dependencies, has_dependencies, resolve_dependencies
from sentmill.jobs.models import references, registry
from sentmill.jobs.models.config import read_model_config
from sentmill.jobs.models.naming import format_model_name
from sentmill.storage.errors import InputError
from sentmill.storage.ledger.schema import Job, JobState, Step
from sentmill.storage.ledger.steps import NewModel, StepOutcome
from sentmill.storage.payloads import Destination, Plan, RowCounts, Sources, StepOutput
from sentmill.workers.client.status import get_blocking_reason
from sentmill.workers.cluster.events import format_public_reason


class Registry:
    """Versions of the model `m`, and jobs of one step each, which the test itself claims and finishes."""

    def __init__(self, sentmill, directory):
        self.workspace, self.run = sentmill.open_workspace(), sentmill.run_in_process
        self.ledger, self._model_config = self.workspace.ledger, read_model_config(directory, "encoder")
        for _ in range(3):
            registry.add_model(self.workspace, str(directory), "m")

    def run_json(self, *arguments):
        return json.loads(self.run(*arguments, "--json"))

    def get_production_model(self):
        return self.run_json("models", "show", "m@prod")["model"]

    def submit(self, reference, after=(), output=None, on_cluster=True, **spec):
        model, sources = references.resolve_model(self.workspace, reference)[0], Sources({}, {})
        if "against" in spec:
            model.others["against"] = references.resolve_model(self.workspace, spec["against"])[0]
        check_dependencies(self.workspace, after, model, sources)
        job = Job(id=secrets.token_hex(5), kind="embed", spec={"model": reference} | spec, model=model, sources=sources)
        job.on_cluster, job.pools, job.after_job_ids = on_cluster, ["cpu"], list(after)
        job.destination = output and Destination(output, output, False, "host")
        job, plan = self.ledger.jobs.add(job), Plan(signature=self._model_config.build_signature())
        self.ledger.jobs.enqueue(job.id, [Step(name="step", stage=0)], plan, 0, is_waiting=has_dependencies(job))
        return job.id

    def claim(self, job_id):
        resolve_dependencies(self.workspace)
        return self.ledger.steps.claim(self.ledger.steps.list_for_job(job_id)[0].id, "runner", "cpu", "here")[1]

    def finish(self, job_id, **outcome):
        self.ledger.steps.finish(self.claim(job_id), StepOutcome("", **outcome))

    def finish_training(self, job_id, metrics):
        files = registry.store_model(self.workspace, self._model_config, job_id)
        card = {"job": job_id, "kind": "an encoder", "base": "", "metrics": metrics}
        self.finish(job_id, model=NewModel("m", files, card), metrics=metrics)

    def get_job(self, job_id):
        resolve_dependencies(self.workspace)
        return self.ledger.jobs.get(job_id)

    def query(self, statement):
        with self.ledger.database.begin_read() as session:
            return [tuple(row) for row in session.execute(text(statement))]


@pytest.fixture(params=["sqlite", "postgresql"])
def models(request, sentmill, tiny_models):
    if request.param == "postgresql":
        sentmill.environment["SENTMILL_DATABASE_URL"] = request.getfixturevalue("new_postgres_database")()
    return Registry(sentmill, tiny_models.encoder())


def test_rollback_undoes_promotions_in_order_and_skips_removed_versions(models):
    for version in (1, 2, 2, 3):
        models.run("models", "promote", f"m:{version}")
    for reference in ("m:3", "m@prod"):
        assert "while it is m@prod" in models.run("models", "rm", reference, status=2)
    models.run("models", "rollback", "m")
    assert models.get_production_model() == "m:2"
    models.run("models", "promote", "m:3")
    models.run("models", "rm", "m:2")
    assert models.run_json("models", "rollback", "m@prod")["model"] == "m:1"
    assert "no earlier version" in models.run("models", "rollback", "m", status=2)
    models.run("models", "promote", "m@prod", "--alias", "staging")
    assert [model["aliases"] for model in models.run_json("models", "list")] == [[], ["prod", "staging"]]
    assert models.query("SELECT model, aliases FROM sentmill_models ORDER BY version") == [
        ("m:1", "prod,staging"),
        ("m:3", None),
    ]
    models.run("models", "unalias", "m")
    assert "The aliases of m: staging." in models.run("models", "show", "m@prod", status=2)
    models.run("models", "rollback", "m")
    history = [(change["action"], change["model"]) for change in models.run_json("models", "history", "m@prod")]
    assert history[::-1] == [
        *[("promote", "m:1"), ("promote", "m:2"), ("promote", "m:3"), ("rollback", "m:2"), ("promote", "m:3")],
        *[("rollback", "m:1"), ("unalias", None), ("rollback", "m:1")],
    ]
    assert models.query("SELECT count(*) FROM sentmill_promotions") == [(len(history) + 1,)]
    for command, message in {
        "promote m": "several versions",
        "promote m:2": "no version m:2",
        "promote m:1 --alias 7": "cannot be an alias",
        "promote other:1": "no registered model",
        "show m:1@prod": "both a version and an alias",
        "show other@prod": "no registered model 'other'",
        "rollback m:1": "no version",
        "unalias m@test": "There is no m@test",
        "history other": "no registered model",
        "rollback other": "no registered model",
    }.items():
        assert message in models.run("models", *command.split(), status=2)


def test_concurrent_promotions_form_one_chain(models):
    with ThreadPoolExecutor(6) as executor:
        list(executor.map(lambda index: models.ledger.aliases.promote("m", "prod", index % 3 + 1), range(12)))
    changes = models.ledger.aliases.list_history("m")
    assert [change.previous_version for change in changes] == [*(change.version for change in changes[1:]), None]
    assert models.get_production_model() == f"m:{changes[0].version}"


@pytest.mark.parametrize("outcome", ["passed", "failed gate", "failed training", "cancelled training"])
def test_a_job_after_a_gate_uses_the_version_that_is_promoted_when_it_starts(models, outcome):
    models.run("models", "promote", "m:1")
    training = models.submit("m:1", name="m")
    gate = models.submit("m", promote="prod")
    scoring = models.submit("m@prod", after=[gate])
    assert models.get_job(models.submit("m@prod")).state == "queued"
    assert f"waiting for job {gate} to end" in get_blocking_reason(models.workspace, models.get_job(scoring))
    if outcome == "failed training":
        models.ledger.steps.fail(models.claim(training), "The loss became NaN.")
    elif outcome == "cancelled training":
        models.run("jobs", "cancel", training)
    else:
        models.finish_training(training, {})
        assert models.get_job(scoring).state == "waiting"
        models.finish(gate, promote="prod", failure=None if outcome == "passed" else "Not met.")
    job = models.get_job(scoring)
    assert (job.state, format_model_name(job.model)) == ("queued", "m:4" if outcome == "passed" else "m:1")

    models.claim(scoring)
    models.run("jobs", "cancel", scoring)
    models.run("models", "promote", "m:2")
    assert not has_dependencies(models.get_job(scoring))  # Resuming must not mix two versions in one output.


def test_the_first_gate_creates_the_alias_that_a_job_waits_for(models):
    failing_gate = models.submit("m", promote="prod")
    with pytest.raises(InputError, match=f"pass --after {failing_gate}"):
        models.submit("m@prod")
    scoring = models.submit("m@prod", after=[failing_gate])
    models.finish(failing_gate, promote="prod", failure="Not met.")
    assert "There is no m@prod" in models.get_job(scoring).error
    gate = models.submit("m", promote="prod")
    scoring = models.submit("m@prod", after=[gate])
    models.finish(gate, promote="prod")
    assert format_model_name(models.get_job(scoring).model) == "m:3"


def test_a_gate_promotes_once_and_does_not_undo_a_rollback(models):
    models.run("models", "promote", "m:1")
    gate = models.submit("m", output="out.csv", promote="prod")
    models.ledger.jobs.update(gate, client="exited")
    models.finish(gate, promote="prod")
    assert models.get_production_model() == "m:3"
    models.run("models", "rollback", "m")
    models.ledger.jobs.requeue_deliveries([])
    models.finish(gate, promote="prod", delivered="checksum")
    assert (models.get_job(gate).state, models.get_production_model()) == ("done", "m:1")
    models.finish(gate := models.submit("m", promote="prod"), promote="prod")
    assert "m:3 was not promoted" in models.get_job(gate).error
    models.run("models", "promote", "m:3", "--alias", "staging")
    models.finish(gate := models.submit("m@staging", promote="prod"), promote="prod")
    assert "m:3 was not promoted" in models.get_job(gate).error
    models.finish(gate := models.submit("m:3", promote="prod"), promote="prod")
    models.run("jobs", "rm", gate)
    assert (models.get_production_model(), models.run_json("models", "history", "m")[0]["job"]) == ("m:3", gate)


def test_a_gate_does_not_replace_a_version_that_it_was_not_compared_with(models):
    models.run("models", "promote", "m:1")
    slow_gate, fast_gate = (models.submit(model, against="m@prod", promote="prod") for model in ("m:2", "m:3"))
    models.finish(fast_gate, promote="prod")
    models.finish(slow_gate, promote="prod")
    assert "m@prod has moved" in models.get_job(slow_gate).error
    assert models.get_production_model() == "m:3"


def test_a_job_fails_if_its_alias_has_moved_to_another_kind_of_model(models, tiny_models):
    models.run("models", "promote", "m:1")
    scoring = models.submit("m@prod", after=[earlier_job := models.submit("m:1")])
    models.run("models", "add", tiny_models.classifier(), "--name", "m")
    models.run("models", "promote", "m:4")
    models.finish(earlier_job)
    assert "m@prod is now m:4" in models.get_job(scoring).error


def test_after_is_refused_for_an_unknown_job_and_for_an_input_that_is_yet_to_be_written(models):
    with pytest.raises(InputError, match="There is no job 'unknown'"):
        models.submit("m", after=["unknown"])
    writer = models.submit("m", output="/example/out.csv")
    with pytest.raises(InputError, match=r"has yet to write /example/out\.csv"):
        check_dependencies(models.workspace, [writer], None, Sources({}, {"/example/out.csv": [1, 1]}))
    models.finish(writer := models.submit("m", output="s3://example/out.csv"))
    assert models.get_job(writer).state == "undelivered"
    sources = Sources({}, {}, urls={"/snapshot": "s3://example/out.csv"})
    with pytest.raises(InputError, match="has yet to write s3:"):
        check_dependencies(models.workspace, [writer], None, sources)
    models.ledger.jobs.record_delivery(writer, "checksum", {})
    check_dependencies(models.workspace, [writer], None, sources)


def test_list_show_and_sql_agree_on_each_state(models):
    job_ids = {
        "undelivered": models.submit("m", output="a.csv"),
        "done": models.submit("m", output="b\udcff\U0001f600.csv"),
        "interrupted": models.submit("m", on_cluster=False),
        **{state: models.submit("m") for state in ("failed", "cancelled", "queued", "running")},
    }
    job_ids["waiting"] = models.submit("m", after=[job_ids["queued"]])
    models.finish(job_ids["undelivered"], output=StepOutput(RowCounts(scored=7, rejected=2)))
    models.finish(job_ids["done"])
    models.ledger.jobs.record_delivery(job_ids["done"], "checksum", {})
    models.ledger.jobs.end(job_ids["failed"], JobState.FAILED, "The disk\nis full.")
    models.run("jobs", "cancel", job_ids["cancelled"])
    models.claim(job_ids["running"])
    assert dict(models.query("SELECT state, id FROM sentmill_jobs")) == job_ids
    for state, job_id in job_ids.items():
        assert models.run_json("jobs", "show", job_id)["state"] == state
        assert [(job["id"], job["state"]) for job in models.run_json("jobs", "list", "--state", state)] == [
            (job_id, state)
        ]
    columns = "model, target, rows_scored, rows_rejected, priority"
    assert models.query(f"SELECT {columns} FROM sentmill_jobs WHERE state = 'undelivered'") == [
        ("m:3", "a.csv", 7, 2, "normal")
    ]
    assert models.run("jobs", "list", "--state", "failed").endswith("The disk is full.\n")
    for state, command in {"undelivered": "fetch", "interrupted": "resume"}.items():
        assert f"`sentmill jobs {command} {job_ids[state]}`" in models.run("jobs", "list", "--state", state)

    with models.ledger.database.begin_write() as session:
        session.execute(update(Job).values(created_at=time.time() - 86_400))
        session.execute(update(Job).where(Job.state == "cancelled").values(finished_at=time.time() - 13 * 3600))
    states = ("--state", "failed,cancelled", "--state", "interrupted")
    for since, expected_count in {"12h": 2, "0.6d": 3, "2001-02-03": 3, "2999-01-01T00:00Z": 1}.items():
        assert len(models.run_json("jobs", "list", *states, "--since", since)) == expected_count
    assert "such as 30m" in models.run("jobs", "list", "--since", "12", status=2)
    assert "Choose from" in models.run("jobs", "list", "--state", "broken", status=2)


def test_the_metrics_view_has_numbers_only_and_outlives_a_training_job(models):
    metrics = {"f1": 0.5, "accuracy": 0.75, "diagnostics": ["NUL \0, lone \ud800, \\u0000"], "is_large": True}
    if models.ledger.database.engine.name == "sqlite":
        metrics["history"] = [float("nan"), {"loss": float("-inf")}]
    models.finish_training(training := models.submit("m:1", name="m"), metrics)
    models.finish(evaluation := models.submit("m"), metrics={"against": {"model": "m:1", "accuracy_difference": -0.25}})
    expected = [
        (training, "m:4", "accuracy", 0.75),
        (evaluation, "m:4", "against.accuracy_difference", -0.25),
        (training, "m:4", "f1", 0.5),
    ]
    statement = "SELECT job_id, model, metric, value FROM sentmill_metrics ORDER BY metric"
    assert models.query(statement) == expected
    models.run("models", "promote", "m:4")
    models.run("jobs", "rm", training)
    assert all(
        map(models.workspace.store.is_intact, models.ledger.aliases.find_model("m", "prod").files.artifacts.values())
    )
    assert models.query(statement) == expected
    assert "accuracy 0.7500" in models.run("models", "list").splitlines()[1]


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("2 of 4 rows were rejected (0.25). The first: secret.", "2 of 4 rows were rejected (0.25)"),
        ("KeyError: secret", "KeyError"),
        ("The model's label 'it\\'s. secret' and \"secret's\" differ.", "The model's label '...' and '...' differ"),
    ],
)
def test_a_reason_for_flower_quotes_no_row(message, expected):
    assert format_public_reason(message) == expected
