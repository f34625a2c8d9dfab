"""`jobs resume` on a training job whose staged file is missing."""

import json

import pyarrow.parquet as pq
import pytest

from sentmill.jobs.data.shards import read_shard
from sentmill.jobs.lifecycle import transitions
from sentmill.jobs.registry import get_spec_class
from sentmill.storage.ledger.schema import JobState, StepState
from sentmill.storage.ledger.steps import StepOutcome
from tests.support.models import generate_sentences


@pytest.mark.parametrize("is_parquet", [False, True])
def test_a_training_job_restarts_only_if_its_file_cannot_be_restored_exactly(sentmill, tiny_models, is_parquet):
    rows = [[text, "ab"[index % 2]] for index, text in enumerate(generate_sentences(40))]
    sentmill.write("in.csv", [["text", "label"], *rows])
    workspace, scratch = sentmill.open_workspace(), sentmill.directory
    ledger, store = workspace.ledger, workspace.store
    spec = get_spec_class("train topics").parse(
        {"name": "m", "model": str(tiny_models.encoder()), "frozen": True, "skip_baseline_check": True}
    )
    job = transitions.create_job(workspace, "train topics", spec, [scratch / "in.csv"], None, False, ["cpu"], None, "x")
    job = transitions.stage_job(workspace, job, scratch, lambda _: None)
    ledger.steps.finish(ledger.steps.claim(ledger.steps.get_next_ready(job.id), "x", None, "x")[1], StepOutcome(""))
    artifact = job.plan.files["train"]
    if is_parquet:  # As the first release staged it.
        pq.write_table(read_shard(store.get(artifact, scratch)), scratch / "train.parquet")
        ledger.jobs.record_restaged(job.id, {"train": store.put(scratch / "train.parquet", artifact.key)}, {})
    store.remove(artifact.key)
    ledger.jobs.end(job.id, JobState.FAILED, "damaged")

    job = transitions.reopen_job(workspace, ledger.jobs.get(job.id), ["cpu"], scratch, lambda _: None)

    assert all(map(store.is_intact, job.plan.files.values()))
    assert len(ledger.steps.list_for_job(job.id, StepState.PENDING)) == (2 if is_parquet else 1)
    if is_parquet:
        assert json.loads(sentmill.run_in_process("jobs", "resume", job.id, "--json"))["outputs"] == ["m:1"]
