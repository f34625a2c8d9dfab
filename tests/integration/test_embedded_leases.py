"""A suspended or starved command keeps its step, because no other runner could take it."""

import threading

import pytest
from sqlalchemy import update

from sentmill.jobs.kinds.embedding.spec import EmbeddingSpec
from sentmill.jobs.registry import get_workflow
from sentmill.storage.ledger.schema import JobState, Step, StepState
from sentmill.storage.ledger.steps import LostStepError
from sentmill.workers.execution.attempt import Attempt
from sentmill.workers.execution.heartbeat import reap_dead_runners, register_worker
from tests.integration.test_staging import stage_texts


@pytest.fixture
def staged(sentmill, tiny_models):
    return stage_texts(sentmill, EmbeddingSpec(model=str(tiny_models.encoder())), ["the dog runs", "a cat eats"])


def expire_and_reap(workspace, job):
    with workspace.ledger.database.begin_write() as session:
        session.execute(update(Step).values(lease_until=0))
    reap_dead_runners(workspace)
    return workspace.ledger.steps.list_for_job(job.id)[0].state


@pytest.mark.parametrize(("pool", "expected"), [(None, StepState.RUNNING), ("cpu", StepState.PENDING)])
def test_only_a_running_embedded_attempt_outlives_its_lease(staged, pool, expected):
    (workspace, job), steps = staged, staged[0].ledger.steps
    workspace.ledger.jobs.update(job.id, on_cluster=pool is not None)
    with register_worker(workspace, pool) as registration:
        _, step = steps.claim(steps.get_next_ready(job.id), registration.id, pool, "test")
        with registration.create_scratch_directory(step):
            assert expire_and_reap(workspace, job) == expected
        assert expire_and_reap(workspace, job) == StepState.PENDING


def test_an_attempt_past_its_deadline_continues_unless_the_ledger_refuses_renewal(staged):
    (workspace, job), steps = staged, staged[0].ledger.steps
    with register_worker(workspace) as registration:
        job, step = steps.claim(steps.get_next_ready(job.id), registration.id, None, "test")
        attempt = Attempt(registration, None, [], threading.Event(), job, step)
        with attempt.run(get_workflow(job.kind)):
            assert expire_and_reap(workspace, job) == StepState.RUNNING
            attempt._lease_deadline = 1e-9
            attempt.check_alive()
        workspace.ledger.jobs.end(job.id, JobState.CANCELLED)
        attempt._lease_deadline = 1e-9
        with pytest.raises(LostStepError):
            attempt.check_alive()
