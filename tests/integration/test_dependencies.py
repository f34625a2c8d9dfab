"""State transitions of a job that waits for an upstream job's model."""

import secrets

import pytest

from sentmill.jobs.lifecycle import transitions
from sentmill.jobs.lifecycle.dependencies import resolve_dependencies
from sentmill.jobs.models import references, registry
from sentmill.jobs.models.config import read_model_config
from sentmill.jobs.models.naming import format_model_name, get_awaited_models
from sentmill.storage.errors import InputError
from sentmill.storage.ledger.schema import Job, Step
from sentmill.storage.ledger.steps import NewModel, StepOutcome
from sentmill.storage.payloads import Plan, Sources
from sentmill.workers.client.status import get_blocking_reason, needs_resuming


class Pipeline:
    """Jobs of one step each, which the test itself claims and finishes."""

    def __init__(self, workspace, directory):
        self.workspace, self.ledger, self._directory = workspace, workspace.ledger, directory
        self._model_config = read_model_config(directory, "encoder")

    def submit(self, needs=None, makes=None, against=None, staged=True, on_cluster=True):
        model = references.resolve_model(self.workspace, needs or str(self._directory))[0]
        if against:
            model.others = {"against": references.resolve_model(self.workspace, against)[0]}
        fields = {"kind": "surgery", "sources": Sources({}, {}), "on_cluster": on_cluster, "pools": ["cpu"]}
        job = self.ledger.jobs.add(Job(id=secrets.token_hex(5), spec={"name": makes}, model=model, **fields))
        if staged:
            plan = Plan(signature=self._model_config.build_signature())
            self.ledger.jobs.enqueue(
                job.id, [Step(name="make", stage=0)], plan, 0, is_waiting=bool(get_awaited_models(model))
            )
        return job.id

    def claim(self, job_id):
        claimed = self.ledger.steps.claim(self.ledger.steps.list_for_job(job_id)[0].id, "runner", "cpu", "here")
        return claimed and claimed[1]

    def finish(self, job_id):
        files = registry.store_model(self.workspace, self._model_config, job_id)
        model = NewModel(self[job_id].spec["name"], files, {"job": job_id})
        self.ledger.steps.finish(self.claim(job_id), StepOutcome("", model=model))

    def __getitem__(self, job_id):
        resolve_dependencies(self.workspace)
        return self.ledger.jobs.get(job_id)


@pytest.fixture
def pipeline(sentmill, tiny_models):
    return Pipeline(sentmill.open_workspace(), tiny_models.encoder())


def test_a_job_gets_the_version_of_the_last_upstream_job_submitted_whichever_ends_last(pipeline):
    first, second, other = (pipeline.submit(makes=name) for name in "mmn")
    waiting = pipeline.submit(needs="m", makes="m", against="n")
    pipeline.finish(second)
    pipeline.finish(first)
    assert pipeline[waiting].state == "waiting"
    assert pipeline.claim(waiting) is None
    with pytest.raises(InputError, match=f"Job {waiting} .* needs m:1"):
        registry.remove_model(pipeline.workspace, "m:1")
    pipeline.finish(other)
    model = pipeline[waiting].model
    assert (format_model_name(model), format_model_name(model.others["against"])) == ("m:1", "n:1")
    assert pipeline.claim(waiting)


def test_a_failure_propagates_downstream_and_resuming_recovers(pipeline):
    first = pipeline.submit(makes="a")
    second = pipeline.submit(needs="a", makes="b")
    third = pipeline.submit(needs="b")
    pipeline.ledger.steps.fail(pipeline.claim(first), "The loss became NaN.")
    assert pipeline[third].state == "failed"
    assert all(fragment in pipeline[third].error for fragment in (first, second, "The loss became NaN."))
    for job_id in (first, second, third):
        pipeline.ledger.jobs.reopen(job_id, True, is_waiting=job_id != first)
    pipeline.finish(first)
    pipeline.finish(second)
    assert (pipeline[third].state, format_model_name(pipeline[third].model)) == ("queued", "b:1")


def test_an_upstream_job_cannot_be_removed_and_cancelling_it_fails_its_dependent(pipeline):
    upstream_job = pipeline.submit(makes="m", on_cluster=False)
    waiting = pipeline.submit(needs="m")
    assert needs_resuming(pipeline.workspace, pipeline[waiting])
    assert f"jobs resume {upstream_job}" in get_blocking_reason(pipeline.workspace, pipeline[waiting])
    with pytest.raises(InputError, match=f"Job {waiting} is waiting for"):
        transitions.require_no_dependents(pipeline.workspace, [upstream_job])
    transitions.require_no_dependents(pipeline.workspace, [upstream_job, waiting])
    transitions.cancel_job(pipeline.workspace, upstream_job)
    assert "was cancelled" in pipeline[waiting].error
    transitions.remove_job(pipeline.workspace, pipeline[upstream_job])
    pipeline.ledger.jobs.reopen(waiting, True, is_waiting=True)
    assert "was removed" in pipeline[waiting].error


def test_a_command_that_needs_the_pending_models_files_is_refused(pipeline, tmp_path):
    pipeline.finish(pipeline.submit(makes="m"))
    upstream_job = pipeline.submit(makes="m")
    with pytest.raises(InputError, match=f"Job {upstream_job} has yet to make m"):
        registry.export_model(pipeline.workspace, "m", tmp_path / "out")
    with pytest.raises(InputError, match="no version m:2 yet"):
        references.resolve_model(pipeline.workspace, "m:2")
    assert references.resolve_model(pipeline.workspace, "m:1")[0].version == 1


def test_a_submission_waits_while_the_upstream_job_reads_its_input(pipeline, sentmill):
    upstream_job = pipeline.submit(makes="m", staged=False)
    sentmill.write("in.csv", [["text"], ["the dog runs"]])
    refusal = sentmill("embed", "in.csv", "--model", "m", "-o", "out.npy", status=2).stderr
    assert f"Job {upstream_job}, which will make m, is still reading" in refusal
    assert f"jobs resume {upstream_job}" in refusal
