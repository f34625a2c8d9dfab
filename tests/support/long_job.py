"""A job with enough shards to be interrupted, and its expected output."""

import shutil
from functools import cache

import pytest
from sentence_transformers import SentenceTransformer

from sentmill.storage.ledger.schema import StepState
from tests.support.models import generate_sentences
from tests.support.services import wait_until

SHARDS = 60
# Two lengths only, because OpenVINO compiles kernels for each batch shape.
FIRST, SECOND = (generate_sentences(SHARDS * 100, seed, max_words=4) for seed in (1, 2))


@cache
def compute_expected_scores(model):
    encoder = SentenceTransformer(str(model))
    return 1 + 4 * (encoder.encode(FIRST, batch_size=512) * encoder.encode(SECOND, batch_size=512)).sum(1).clip(0)


@cache
def copy_with_zero_floor(model):
    """Calibrated, a random encoder scores nearly every row between 1 and 1.1, which could hide misplaced rows."""
    directory = shutil.copytree(model, model.with_name(f"{model.name}-zero-floor"))
    (directory / "sentmill.json").write_text('{"similarity_floor": 0}')
    return directory


class LongJob:
    def __init__(self, sentmill, model):
        model = copy_with_zero_floor(model)
        self._sentmill, self._model = sentmill, model
        sentmill.write("in.csv", [("row", "a", "b"), *zip(range(len(FIRST)), FIRST, SECOND, strict=True)])
        self.command = ("score", "relatedness", "in.csv", "--model", model, "--shard-rows", 100, "--precision", "fp32")
        self.command += ("-o", "out.csv")
        # For tests that do not interrupt the job.
        self.quick_command = (*self.command, "--shard-rows", 2000)

    def assert_output_is_correct(self):
        rows = self._sentmill.read("out.csv")
        assert [(int(row["row"]), row["a"]) for row in rows] == list(enumerate(FIRST))
        assert [float(row["relatedness"]) for row in rows] == pytest.approx(
            compute_expected_scores(self._model), abs=1e-4
        )
        wait_until(
            lambda: sorted(path.name for path in self._sentmill.directory.iterdir()) == ["in.csv", "out.csv"], 20
        )

    def get_finished_steps(self, job_id):
        steps = self._sentmill.open_workspace().ledger.steps.list_for_job(job_id, StepState.DONE)
        return {step.label: step.finished_at for step in steps}
