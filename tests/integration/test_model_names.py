"""Which version a name means, for each order of interrupted, running, failed and finished jobs."""

import shutil

import pytest

from sentmill.jobs.lifecycle import transitions
from sentmill.jobs.models import references, registry
from sentmill.jobs.models.naming import format_model_name
from tests.integration.test_dependencies import Pipeline


@pytest.fixture
def pipeline(sentmill, tiny_models):
    return Pipeline(sentmill.open_workspace(), tiny_models.encoder())


def resolve_label(pipeline):
    return format_model_name(references.resolve_model(pipeline.workspace, "m")[0])


@pytest.mark.parametrize("state", ["interrupted", "interrupted while staging", "running", "failed"])
def test_an_earlier_job_does_not_block_a_later_version(pipeline, state):
    earlier_id = pipeline.submit(makes="m", staged="staging" not in state, on_cluster="interrupted" not in state)
    attempt = pipeline.claim(earlier_id) if state in ("running", "failed") else None
    if state == "failed":
        pipeline.ledger.steps.fail(attempt, "The loss became NaN.")
    pipeline.finish(pipeline.submit(makes="m"))
    assert (
        resolve_label(pipeline)
        == format_model_name(references.resolve_existing_model(pipeline.workspace, "m")[0])
        == "m:1"
    )


def test_an_interrupted_job_does_not_block_a_model_added_later(pipeline, tiny_models):
    pipeline.submit(makes="m", on_cluster=False)
    registry.add_model(pipeline.workspace, str(tiny_models.encoder()), "m")
    assert resolve_label(pipeline) == "m:1"


def test_an_earlier_job_that_finishes_last_does_not_take_the_name(pipeline):
    earlier_id, later_id = pipeline.submit(makes="m"), pipeline.submit(makes="m")
    pipeline.finish(later_id)
    pipeline.finish(earlier_id)
    messages = [event.message for event in pipeline.ledger.jobs.list_events(earlier_id) if event.notable]
    assert messages == ["m still means m:1, which was submitted later. This model is m:2."]
    for job_id in (earlier_id, later_id):
        transitions.remove_job(pipeline.workspace, pipeline[job_id])
    assert resolve_label(pipeline) == "m:1"
    registry.remove_model(pipeline.workspace, "m:1")
    assert resolve_label(pipeline) == "m:2"


def test_a_later_job_keeps_the_name_until_it_is_cancelled(pipeline):
    earlier_id, later_id = pipeline.submit(makes="m"), pipeline.submit(makes="m", on_cluster=False)
    pipeline.finish(earlier_id)
    assert resolve_label(pipeline) == f"m (from job {later_id})"
    transitions.cancel_job(pipeline.workspace, later_id)
    assert resolve_label(pipeline) == "m:1"


def test_a_failed_job_leaves_its_name_on_the_earlier_version(pipeline):
    pipeline.finish(pipeline.submit(makes="m"))
    pipeline.ledger.steps.fail(pipeline.claim(pipeline.submit(makes="m")), "The loss became NaN.")
    assert resolve_label(pipeline) == "m:1"


def test_a_model_directory_gets_a_new_version_when_a_file_changes(pipeline, tiny_models, tmp_path, monkeypatch):
    monkeypatch.setattr(references, "_TIMESTAMP_RESOLUTION_SECONDS", -1)
    directory = shutil.copytree(tiny_models.encoder(), tmp_path / "model")
    versions = []
    for suffix in ("", "", "\n"):
        if suffix:
            (directory / "config.json").write_text((directory / "config.json").read_text() + suffix)
        versions.append(references.resolve_existing_model(pipeline.workspace, str(directory))[0].version)
    assert versions[0] == versions[1] != versions[2]
