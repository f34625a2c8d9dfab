"""One job under faults, and the invariants that hold when it has ended."""

import secrets

import pytest
import torch
from safetensors.torch import load_file

from sentmill.storage.ledger.schema import StepState
from tests.support.labeled import generate_topic_rows
from tests.support.models import generate_sentences

SHARD_ROWS = 40
_DISTINCT_TEXTS = list(dict.fromkeys(generate_sentences(7000, max_words=4)))
TEXTS = list(zip(_DISTINCT_TEXTS[:3200], _DISTINCT_TEXTS[3200:6400], strict=True))


class Round:
    def __init__(self, cluster, tiny_models, detach=False):
        self.cluster, self.sentmill, self.ledger = cluster, cluster.sentmill, cluster.ledger
        self.name = f"round-{secrets.token_hex(4)}"
        self.detach = detach
        self._command = (*self.prepare(tiny_models), "--key", self.name, *(["--detach"] if detach else []))

    def submit(self):
        """Start the command. Its key makes a second call resume the stopped job."""
        self.submitter = self.sentmill.start(*self._command)

    @property
    def job(self):
        return self.ledger.jobs.find_by_key(self.name)

    def list_steps(self, state=None):
        return self.ledger.steps.list_for_job(self.job.id, state)

    def finish(self):
        """Wait until the job is done and cleaned up, without resuming it."""

        def has_ended():
            job = self.job
            assert job is None or job.state != "failed", job.error
            return job and job.state == "done" and (job.delivered or not job.destination) and not job.needs_cleanup

        self.cluster.controls.set_delay(0)
        self.cluster.controls.block_step(None)
        self.cluster.wait_until(has_ended)
        self.cluster.wait_until(lambda: self.submitter.poll() is not None)
        assert self.submitter.returncode in (0, -9), self.submitter.log.read_text()
        self.cluster.wait_until(lambda: not self.cluster.list_stray_processes(), 20)
        self.cluster.wait_until(lambda: not (self.cluster.disk / f"store/jobs/{self.job.id}/staged").exists(), 20)


class ScoringRound(Round):
    delay_seconds = 1.2

    def prepare(self, tiny_models):
        self.poisoned = {}
        self.cluster.controls.set_poison([])
        self.sentmill.write("in.csv", [("row", "a", "b"), *((row, *texts) for row, texts in enumerate(TEXTS))])
        options = ("--model", tiny_models.encoder(), "--shard-rows", SHARD_ROWS, "--precision", "fp32")
        return ("score", "relatedness", "in.csv", *options, "-o", f"{self.name}.csv")

    def is_in_progress(self):
        return self.job.rows_done > 0

    def can_inject_fault(self):
        """Return whether enough shards remain for one more fault."""
        return len(self.list_steps(StepState.PENDING)) > 30

    def read_result(self):
        return self.sentmill.read(f"{self.name}.csv")

    def assert_equals(self, baseline):
        rows, expected = self.read_result(), baseline.read_result()
        assert [(int(row["row"]), (row["a"], row["b"])) for row in rows] == list(enumerate(TEXTS))
        assert {int(row["row"]) for row in rows if row["error"]} == {*self.poisoned}
        for number, (row, baseline_row) in enumerate(zip(rows, expected, strict=True)):
            if number in self.poisoned:
                assert row["relatedness"] == ""
            else:
                assert float(row["relatedness"]) == pytest.approx(float(baseline_row["relatedness"]), abs=1e-4)
        counts = self.job.metrics["counts"]
        assert (counts["scored"], counts["rejected"]) == (len(TEXTS) - len(self.poisoned), len(self.poisoned))
        self.cluster.wait_until(lambda: not [*self.sentmill.directory.glob(".*")], 20)


class TrainingRound(Round):
    delay_seconds = 0.4
    _STEPS = 200

    def prepare(self, tiny_models):
        self.sentmill.write("train.csv", generate_topic_rows(444))
        options = ("--epochs", 2, "--batch-size", 4, "--checkpoint-seconds", 0.5, "--precision", "fp32")
        options += ("--skip-baseline-check",)
        return ("train", "topics", "train.csv", "--model", tiny_models.base(), "--name", self.name, *options)

    def is_in_progress(self):
        return self.list_steps() and self.list_steps()[-1].output.checkpoint

    def can_inject_fault(self):
        return self.list_steps()[-1].output.checkpoint_step < self._STEPS / 2

    def read_result(self):
        [model] = self.ledger.models.list_versions(self.name)
        return load_file(self.cluster.disk / "store" / model.files.artifacts["model.safetensors"].key)

    def assert_equals(self, baseline):
        torch.testing.assert_close(self.read_result(), baseline.read_result(), atol=0, rtol=0)
        assert len(self.cluster.workspace.store.list_keys(f"models/{self.job.id}")) == 1
