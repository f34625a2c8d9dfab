"""Archive a home whose jobs are all unfinished, with the results that the same code computes for them.

    python -m tests.stored.make_unfinished NAME

writes NAME.tar.xz with the code of the current checkout. An existing archive is never regenerated.
"""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from sentmill.storage.ledger.schema import SUCCEEDED, UNFINISHED, JobState, StepState
from tests.stored.make import add_base_model, copy_home, write_archive, write_inputs
from tests.support.commands import Sentmill
from tests.support.models import generate_sentences, save_transformer
from tests.support.services import Redis, wait_until

_TRAINING = "--epochs 3 --learning-rate 0.01"
_CHECKPOINTING = "--epochs 2 --learning-rate 0.01 --batch-size 4 --checkpoint-seconds 0"
_SKIP_THOUGHT = "train skipthought books --width 8 --word-width 6 --decoder-width 4"
_TEXTS, _PAIRS = "in.csv --text a --precision fp32", "in.csv --text a --text b --precision fp32"
# Stopped in the second epoch, after the given step.
CHECKPOINTED = {
    "checkpointed-topics": (f"train topics topics.csv --model added {_CHECKPOINTING}", 23),
    "checkpointed-relatedness": (f"train relatedness rated.csv --model added {_CHECKPOINTING}", 23),
    "checkpointed-skipthought": (f"{_SKIP_THOUGHT} {_CHECKPOINTING} --batch-size 16", 21),
}
HALF_SCORED = "embed long.csv --text a --model added --precision fp32 --shard-rows 4"
# One job of each kind. A job writes NAME.jsonl or registers the model NAME.
QUEUED = {
    "embeddings": f"embed {_TEXTS} --model added",
    "relatedness-scores": f"score relatedness {_PAIRS} --model added",
    "relevance-scores": f"score relevance {_PAIRS} --model cross-encoder",
    "topic-scores": f"score topics {_TEXTS} --model frozen",
    "evaluation": "evaluate frozen topics.csv",
    "topics": f"train topics topics.csv --model added {_TRAINING}",
    "relevance": f"train relevance pairs.csv --model added --positive Match {_TRAINING}",
    "relatedness": f"train relatedness rated.csv --model added {_TRAINING}",
    "skipthought": f"{_SKIP_THOUGHT} --epochs 1",
    "student": f"distill frozen --texts pairs.csv --text passage --student static --base added {_TRAINING}",
    "expanded": "expand thoughts --vectors vectors.txt",
    "edited": "surgery added --edits edits.toml",
}
WAITING = {
    "expanded-embeddings": f"embed {_TEXTS} --model expanded",
    "edited-embeddings": f"embed {_TEXTS} --model edited",
}


def submit_job(sentmill, name, command):
    arguments = command.split()
    if arguments[0] == "train" and arguments[1] != "skipthought":
        arguments.append("--skip-baseline-check")
    target = {"embed": ["-o", f"{name}.jsonl"], "score": ["-o", f"{name}.jsonl"], "evaluate": []}
    return sentmill.run_in_process(*arguments, *target.get(arguments[0], ["--name", name]), "--detach").strip()


def wait_for_all_jobs(sentmill):
    jobs = sentmill.open_workspace().ledger.jobs
    wait_until(lambda: not jobs.list_newest(states=UNFINISHED) and not jobs.list_pending_cleanup(), 480)
    assert [job.error for job in jobs.list_newest() if job.state not in SUCCEEDED] == []


def read_result(sentmill, job_id):
    """Return the job's JSON report, with the rows of its output under `output_rows`."""
    result = json.loads(sentmill.run_in_process("jobs", "show", job_id, "--json"))
    if result["kind"].startswith(("embed", "score")):
        sentmill.run_in_process("jobs", "fetch", job_id, "-o", "out.jsonl", "--overwrite")
        result["output_rows"] = sentmill.read_lines("out.jsonl")
    return result


def run_until(sentmill, name, command, condition):
    """Submit `command`, and cancel its job as soon as `condition` holds for the list of its steps."""
    job_id, ledger = submit_job(sentmill, name, command), sentmill.open_workspace().ledger
    wait_until(lambda: condition(ledger.steps.list_for_job(job_id)), 300)
    assert ledger.jobs.end(job_id, JobState.CANCELLED)
    return job_id


def create_unfinished_jobs(sentmill):
    """Return the jobs' ids by name."""
    sentmill.write("long.csv", [("a",), *zip(generate_sentences(80))])
    save_transformer(sentmill.directory / "cross-encoder", labels=["LABEL_0"], hidden_size=8, intermediate_size=8)
    add_base_model(sentmill)
    worker = sentmill.start_worker()
    submit_job(sentmill, "frozen", "train topics topics.csv --model added --frozen")
    submit_job(sentmill, "thoughts", f"{_SKIP_THOUGHT} --epochs 1")
    wait_for_all_jobs(sentmill)
    job_ids = {
        name: run_until(
            sentmill, name, command, lambda steps, last=last: any(step.output.checkpoint_step >= last for step in steps)
        )
        for name, (command, last) in CHECKPOINTED.items()
    }
    job_ids["half-scored"] = run_until(
        sentmill, "half-scored", HALF_SCORED, lambda steps: sum(step.state == StepState.DONE for step in steps) > 10
    )
    worker.terminate()
    worker.wait()
    for job_id in job_ids.values():
        sentmill.run_in_process("jobs", "resume", job_id, "--detach")
    return job_ids | {name: submit_job(sentmill, name, command) for name, command in (QUEUED | WAITING).items()}


def main(name):
    redis = Redis()
    with TemporaryDirectory() as scratch:
        Path(scratch, "cache").mkdir()
        sentmill = Sentmill(Path(scratch), Path(scratch, "cache"))
        sentmill.environment |= {"PYTHONPATH": str(Path(__file__).parents[2]), "SENTMILL_BROKER_URL": redis.url}
        try:
            write_inputs(sentmill)
            job_ids = create_unfinished_jobs(sentmill)
            directory = copy_home(sentmill)
            sentmill.start_worker()
            wait_for_all_jobs(sentmill)
            results = {job_name: read_result(sentmill, job_id) for job_name, job_id in job_ids.items()}
            fields = ("id", "kind", "rows", "metrics", "output_rows")
            expected = {job_name: {key: result.get(key) for key in fields} for job_name, result in results.items()}
            (directory / "expected.json").write_text(json.dumps(expected).replace(str(sentmill.directory), "/example"))
            write_archive(directory, name)
        finally:
            sentmill.stop_all()
            redis.stop()


if __name__ == "__main__":
    main(*sys.argv[1:])
