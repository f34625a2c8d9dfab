"""Each function injects a fault into a round whose job is running, and returns once it has taken effect."""

import signal
import time
from functools import partial

from sentmill.storage.ledger.schema import StepState
from sentmill.workers.cluster.broker import TASK_NAME, Broker
from tests.faults.rounds import SHARD_ROWS, TEXTS, ScoringRound, TrainingRound
from tests.support.commands import list_child_processes


def _find_busy_worker(round):
    def find_busy_worker():
        busy = [(step, round.cluster.get_step_worker(step)) for step in round.list_steps(StepState.RUNNING)]
        busy = [(step, worker) for step, worker in busy if worker and list_child_processes(worker)]
        return busy and round.cluster.rng.choice(busy)

    return round.cluster.wait_until(find_busy_worker)


def kill_child(round):
    list_child_processes(_find_busy_worker(round)[1])[0].kill()


def stop_worker(stop_signal, round):
    _, worker = _find_busy_worker(round)
    worker.send_signal(stop_signal)
    assert worker.wait(60) == (0 if stop_signal == signal.SIGTERM else -stop_signal)


def freeze_worker(round):
    _, worker = _find_busy_worker(round)
    worker.send_signal(signal.SIGSTOP)
    time.sleep(round.cluster.lease_seconds)
    round.cluster.wait_until(
        lambda: worker not in map(round.cluster.get_step_worker, round.list_steps(StepState.RUNNING))
    )
    worker.send_signal(signal.SIGCONT)


def _find_waiting_submitter(round):
    """Return the job's client process. Start one if the job is detached or its submitter was killed."""
    if round.submitter.poll() is not None:
        round.submitter = round.sentmill.start("jobs", "resume", round.job.id)
        runners = round.ledger.runners
        round.cluster.wait_until(
            lambda: (round.job.client, round.submitter.pid) in {(r.id, r.pid) for r in runners.list_alive()}
        )
    return round.submitter


def kill_submitter(round):
    _find_waiting_submitter(round).kill()
    round.submitter.wait()


def freeze_submitter(round):
    _find_waiting_submitter(round).send_signal(signal.SIGSTOP)
    time.sleep(round.cluster.lease_seconds + 1)
    round.submitter.send_signal(signal.SIGCONT)


def restart_service(service, round):
    server = getattr(round.cluster, service)
    server.stop()
    time.sleep(round.cluster.rng.choice([0, 1, round.cluster.lease_seconds + 1]))
    server.start()


def duplicate_messages(round):
    app = Broker(round.cluster.workspace).app
    for step in [step for step in round.list_steps() if step.pool] * 3:
        app.send_task(TASK_NAME, [step.id], queue="cpu")


def fill_disk(round):
    last_event_id = round.ledger.jobs.list_events(round.job.id)[-1].id

    def has_disk_full_event():
        fill()  # Repeated, because finishing steps free disk space.
        return any(
            "the disk is full" in event.message for event in round.ledger.jobs.list_events(round.job.id, last_event_id)
        )

    with round.cluster.fill_disk() as fill:
        round.cluster.wait_until(has_disk_full_event)


def _corrupt_artifact(round, artifact):
    with (round.cluster.disk / "store" / artifact.key).open("r+b") as file:
        file.seek(file.seek(0, 2) // 2)
        file.write(round.cluster.rng.randbytes(16))


def corrupt_result(round):
    done = [step for step in round.list_steps(StepState.DONE) if step.name == "shard"]
    _corrupt_artifact(round, round.cluster.rng.choice(done).output.result)


def _find_pending_shard(round):
    return round.list_steps(StepState.PENDING)[6]


def corrupt_input(round):
    """Workers cannot read the user's file, so this is the one fault that needs the command to be run again."""
    _corrupt_artifact(round, _find_pending_shard(round).input["shard"])
    round.cluster.wait_until(lambda: round.job.state == "failed" and round.submitter.poll() is not None)
    assert "no longer matches its checksum" in round.job.error
    round.submit()
    round.cluster.wait_until(lambda: round.job.state != "failed")
    if round.detach:
        assert round.submitter.wait() == 0


def corrupt_checkpoint(round):
    stop_worker(signal.SIGKILL, round)
    last_event_id = round.ledger.jobs.list_events(round.job.id)[-1].id
    _corrupt_artifact(round, round.list_steps()[-1].output.checkpoint)
    round.cluster.wait_until(
        lambda: any(
            "Restarting from step 0" in e.message for e in round.ledger.jobs.list_events(round.job.id, last_event_id)
        )
    )


def poison_row(effect, round):
    shard = _find_pending_shard(round)
    round.poisoned[(shard.position - 1) * SHARD_ROWS + round.cluster.rng.randrange(SHARD_ROWS)] = effect
    round.cluster.controls.set_poison([(TEXTS[row][:1], effect) for row, effect in round.poisoned.items()])
    round.cluster.wait_until(lambda: shard.id in {step.id for step in round.list_steps(StepState.DONE)}, 400)
    assert round.job.metrics["counts"]["rejected"] == len(round.poisoned)


def kill_at(failpoint, round):
    round.cluster.controls.arm(failpoint)
    round.cluster.wait_until(lambda: not round.cluster.controls.is_armed(failpoint))


def _list_failpoints(role, *actions):
    return [f"{role} {timing} {action}" for action in actions for timing in ("before", "after")]


def _build_kill_faults(*failpoints):
    return {f"kill {failpoint}": partial(kill_at, failpoint) for failpoint in failpoints}


_COMMON_FAULTS = {
    "kill child": kill_child,
    "kill worker": partial(stop_worker, signal.SIGKILL),
    "kill submitter": kill_submitter,
    "terminate worker": partial(stop_worker, signal.SIGTERM),
    "freeze worker": freeze_worker,
    "freeze submitter": freeze_submitter,
    "restart Redis": partial(restart_service, "redis"),
    "restart PostgreSQL": partial(restart_service, "postgres"),
    "duplicate messages": duplicate_messages,
    "fill the disk": fill_disk,
    **_build_kill_faults(*_list_failpoints("worker", "storing a file")),
}
MIDWAY_FAULTS = {
    ScoringRound: _COMMON_FAULTS
    | {"corrupt a result": corrupt_result, "corrupt an input shard": corrupt_input}
    | {"a row that crashes": partial(poison_row, "crash"), "a row that hangs": partial(poison_row, "hang")}
    | _build_kill_faults("worker after claiming", "worker before publishing", "child after writing a result")
    | _build_kill_faults(*_list_failpoints("worker", "finishing shard")),
    TrainingRound: _COMMON_FAULTS
    | {"corrupt the checkpoint": corrupt_checkpoint}
    | _build_kill_faults("child after writing a checkpoint", *_list_failpoints("worker", "recording a checkpoint")),
}

# The commit boundaries that a job passes only once, at its start or its end.
_SUBMISSION_FAILPOINTS = _list_failpoints("submitter", "adding the job", "storing a file", "adding the steps")
OPENING_FAILPOINTS = [
    *_SUBMISSION_FAILPOINTS,
    "submitter before publishing",
    *_list_failpoints("worker", "finishing prepare"),
]
CLOSING_FAILPOINTS = {
    ScoringRound: [
        *_list_failpoints("worker", "finishing merge", "renaming the output"),
        *_list_failpoints("submitter", "renaming the output"),
    ],
    TrainingRound: _list_failpoints("worker", "storing a model", "finishing train"),
}


def prepare_failpoint(failpoint, round):
    """The output is written by the command that waits, and by a worker only if none does."""
    if failpoint.startswith("submitter"):
        _find_waiting_submitter(round)
    elif "renaming" in failpoint and round.submitter.poll() is None:
        round.submitter.kill()
