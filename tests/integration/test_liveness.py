"""A command whose lease has expired is alive for as long as it holds its lock file."""

from sqlalchemy import update

from sentmill.storage.ledger.schema import Job, RunnerRecord
from sentmill.storage.liveness import find_responsive_runner_ids
from sentmill.storage.payloads import Sources
from sentmill.workers.client.status import needs_resuming
from sentmill.workers.execution.heartbeat import list_live_workers, register_worker


def test_a_command_is_interrupted_only_when_its_lock_is_released(sentmill):
    workspace = sentmill.open_workspace()
    with register_worker(workspace) as command, register_worker(workspace, "cpu", 1):
        fields = {"spec": {}, "sources": Sources({}, {}), "on_cluster": False, "pools": ["cpu"]}
        job = workspace.ledger.jobs.add(Job(id="0123456789", kind="embed", client=command.id, **fields))
        with workspace.ledger.database.begin_write() as session:
            session.execute(update(RunnerRecord).values(lease_until=0))
        assert (find_responsive_runner_ids(workspace), list_live_workers(workspace)) == (set(), [])
        workspace.ledger.runners.remove([])  # Any exiting command deletes the expired rows.
        assert not needs_resuming(workspace, job)
        assert "interrupted" not in sentmill.run_in_process("jobs", "list")
        assert "still running" in sentmill.run_in_process("jobs", "resume", job.id, "--detach", status=2)
    assert "interrupted" in sentmill.run_in_process("jobs", "list")
