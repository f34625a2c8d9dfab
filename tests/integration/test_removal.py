"""Models and jobs cannot be removed while a job of any kind depends on them."""

import json

import pytest

from sentmill.jobs.registry import JOB_KINDS
from tests.support.labeled import generate_pair_rows, generate_topic_rows
from tests.support.models import WORDS
from tests.support.skipthought import generate_rated_rows, save_skip_thought, write_vectors

# Each command, and the model that it needs as `m`.
REQUIRED_MODELS = {
    "embed topics.csv --text text --model m -o out.npy": "encoder",
    "score relatedness pairs.csv --text 1 --text 2 --model m -o out.csv": "encoder",
    "score relevance pairs.csv --text 1 --text 2 --model m -o out.csv": "cross_encoder",
    "score topics topics.csv --text text --model m -o out.csv": "classifier",
    "train relatedness rated.csv --model m --name new": "encoder",
    "train relevance pairs.csv --positive Match --model m --name new": "encoder",
    "train topics topics.csv --model m --name new": "encoder",
    "train topics topics.csv --model other --augment masked --augment-model m --name new": "base",
    "train embeddings pairs.csv --text 1 --text 2 --label none --model m --name new": "encoder",
    "match topics.csv topics.csv --text text --corpus-text text --model m -o out.csv": "encoder",
    "dedupe topics.csv --text text --model m -o out.csv": "encoder",
    "discover topics.csv --text text --model m -o out.csv": "encoder",
    "labels check topics.csv --model m -o out.csv": "encoder",
    "labels next topics.csv --text text --model m --count 5 -o out.csv": "classifier",
    "evaluate other rated.csv --against m": "encoder",
    "expand m --vectors vectors.txt --name new": "skip_thought",
    "surgery m --edits edits.toml --name new": "encoder",
    "distill m --texts rated.csv --text 1 --text 2 --name new": "encoder",
    "distill other --texts rated.csv --text 1 --text 2 --base m --name new": "base",
}


@pytest.fixture
def run_command(sentmill, redis, tiny_models):
    """Run a command with a broker but no worker, so that jobs stay queued."""
    for name, rows in (
        ("topics", generate_topic_rows(60)),
        ("pairs", generate_pair_rows(80)),
        ("rated", generate_rated_rows(120)),
    ):
        sentmill.write(f"{name}.csv", rows)
    write_vectors(sentmill.directory / "vectors.txt", WORDS)
    (sentmill.directory / "edits.toml").write_text('[[edit]]\nword = "puppy"\nblend = { dog = 1 }\n')
    sentmill.run_in_process("models", "add", tiny_models.encoder(), "--name", "other")
    return lambda command, status=0: sentmill.run_in_process(*command.split(), status=status)


def test_every_kind_that_takes_a_model_is_covered():
    assert [kind for kind in JOB_KINDS if not any(command.startswith(kind) for command in REQUIRED_MODELS)] == [
        "train skipthought"
    ]


@pytest.mark.parametrize("command", REQUIRED_MODELS)
def test_a_model_stays_while_a_job_can_still_use_it(run_command, sentmill, tiny_models, tmp_path, command):
    is_skip_thought = REQUIRED_MODELS[command] == "skip_thought"
    directory = (
        save_skip_thought(tmp_path / "m")[0] if is_skip_thought else getattr(tiny_models, REQUIRED_MODELS[command])()
    )
    sentmill.run_in_process("models", "add", directory, "--name", "m")
    job_id = run_command(f"{command} --detach").strip()
    assert f"Job {job_id} (queued) needs m:1" in run_command("models rm m", status=2)
    assert "Stop it first" in run_command(f"jobs rm {job_id}", status=2)
    run_command(f"jobs cancel {job_id}")
    assert f"Job {job_id} (cancelled) needs m:1" in run_command("models rm m", status=2)
    for removal in (f"jobs rm {job_id}", "models rm m", "models rm other"):
        run_command(removal)
    assert [path for path in (sentmill.home / "store").rglob("*") if path.is_file()] == []
    assert [*sentmill.directory.glob(".*")] == []


def test_a_job_stays_while_another_waits_for_its_model(run_command):
    upstream_job = run_command("surgery other --edits edits.toml --name m --detach").strip()
    waiting = run_command("evaluate other rated.csv --against m --detach").strip()
    assert json.loads(run_command(f"jobs show {waiting} --json"))["waits_for"] == [upstream_job]
    for job_id in (upstream_job, waiting):
        assert "Stop it first" in run_command(f"jobs rm {job_id}", status=2)
    run_command(f"jobs cancel {upstream_job}")
    assert f"Job {waiting} (failed) needs other:1" in run_command("models rm other", status=2)
    run_command(f"jobs rm {upstream_job} {waiting}")
    run_command("models rm other")
