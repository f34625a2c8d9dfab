"""Loaded into every Sentmill process of a fault test through PYTHONPATH, and controlled by files in FAULT_DIRECTORY.

`failpoints/NAME` The first process to reach that boundary removes the file and kills itself.
`poison.json`     Rows that crash or hang the process that reads them.
`delay`           Seconds added to each shard and training step, so that a job lasts without using the CPU.
`blocked_step`    The id of a step that no worker may claim yet, so that its job cannot end too soon.
`max_batch_rows`  The largest batch that does not raise a simulated out-of-memory error in rank 1.
`processes/`      Each process creates a file named after its pid.
"""

import functools
import json
import os
import signal
import sys
import time
from pathlib import Path

DIRECTORY = Path(os.environ["FAULT_DIRECTORY"])
ROLE = (
    "child"
    if "sentmill.workers.execution.child" in sys.orig_argv
    else "worker"
    if "worker" in sys.orig_argv
    else "submitter"
)


def trigger_failpoint(failpoint):
    try:
        (DIRECTORY / "failpoints" / f"{ROLE} {failpoint}").unlink()
    except FileNotFoundError:
        return
    os.kill(os.getpid(), signal.SIGKILL)


def wrap(owner, name, before=None, after=None):
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*arguments, **options):
        if before:
            before(*arguments, **options)
        result = original(*arguments, **options)
        if after:
            after(result, *arguments, **options)
        return result

    setattr(owner, name, wrapped)


def wrap_with_failpoints(owner, name, label):
    """Add failpoints before and after the method. `label` maps the call's arguments to their name."""
    wrap(
        owner,
        name,
        lambda *arguments, **_: trigger_failpoint(f"before {label(*arguments)}"),
        lambda _, *arguments, **__: trigger_failpoint(f"after {label(*arguments)}"),
    )


def inject_delay(*_, **__):
    time.sleep(float((DIRECTORY / "delay").read_text() or 0))


def is_blocked(step_id):
    return (DIRECTORY / "blocked_step").read_text() == str(step_id)


def fail_on_poison_row(_, inputs, *__, **___):
    for texts, effect in json.loads((DIRECTORY / "poison.json").read_text()):
        if tuple(texts) in inputs:
            os.kill(os.getpid(), signal.SIGSEGV if effect == "crash" else signal.SIGSTOP)


def run_out_of_memory(_, __, ___, rows, ____):
    if len(rows) > int((DIRECTORY / "max_batch_rows").read_text()):
        raise sys.modules["torch"].OutOfMemoryError


def patch_child():
    from sentmill.jobs.core.progress import CheckpointSaved, ProgressReporter
    from sentmill.jobs.data import shards
    from sentmill.jobs.inference.tokenization.tokenizer import Tokenizer

    wrap(Tokenizer, "build_windows", fail_on_poison_row)
    wrap(shards, "write_shard", inject_delay, lambda *_: trigger_failpoint("after writing a result"))
    wrap(ProgressReporter, "__call__", lambda *_, **progress: "steps" in progress and inject_delay())
    wrap(
        ProgressReporter,
        "send_event",
        lambda _, event: isinstance(event, CheckpointSaved) and trigger_failpoint("after writing a checkpoint"),
    )
    if os.environ.get("RANK") == "1" and (DIRECTORY / "max_batch_rows").exists():
        from sentmill.jobs.training.classifier_objective import ClassifierObjective

        wrap(ClassifierObjective, "compute_loss", after=run_out_of_memory)


def patch_command():
    from sentmill.jobs.lifecycle import delivery
    from sentmill.storage.artifacts import Store
    from sentmill.storage.ledger.jobs import JobRecords
    from sentmill.storage.ledger.steps import StepRecords
    from sentmill.workers.cluster import broker

    def describe_stored_file(_, __, key):
        return "storing a model" if key.startswith("models/") else "storing a file"

    wrap_with_failpoints(JobRecords, "add", lambda *_: "adding the job")
    wrap_with_failpoints(JobRecords, "enqueue", lambda *_: "adding the steps")
    wrap_with_failpoints(Store, "put", describe_stored_file)
    wrap_with_failpoints(Store, "move_in", describe_stored_file)
    wrap_with_failpoints(
        StepRecords, "record", lambda _, __, note, output, ___: f"recording a {'checkpoint' if output else 'note'}"
    )
    wrap_with_failpoints(StepRecords, "finish", lambda _, step, __: f"finishing {step.name}")
    claim = StepRecords.claim
    StepRecords.claim = lambda records, step_id, *rest: None if is_blocked(step_id) else claim(records, step_id, *rest)
    wrap(StepRecords, "claim", after=lambda claimed, *_: claimed and trigger_failpoint("after claiming"))
    wrap(broker, "reserve_messages", after=lambda reserved, *_: reserved and trigger_failpoint("before publishing"))
    wrap(delivery, "require_replaceable", lambda *_: trigger_failpoint("before renaming the output"))
    wrap(delivery, "deliver_output", after=lambda *_: trigger_failpoint("after renaming the output"))
    broker._CONFIGURATION["broker_transport_options"]["visibility_timeout"] = 1  # Far shorter than a slowed step.


(DIRECTORY / "processes" / str(os.getpid())).touch()
patch_child() if ROLE == "child" else patch_command()
