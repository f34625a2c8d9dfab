"""Archive a home with aliases, corpus jobs and an evening pipeline that has not started, with their results.

    python -m tests.stored.make_production NAME

writes NAME.tar.xz with the code of the current checkout. An existing archive is never regenerated.
"""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.stored.make import add_base_model, copy_home, write_archive, write_inputs
from tests.stored.make_unfinished import wait_for_all_jobs
from tests.support.commands import Sentmill
from tests.support.labeled import generate_topic_rows
from tests.support.services import Redis

_TRAINING = "train topics topics.csv --model added --frozen --name topics --skip-baseline-check"
_SCORING = "score topics in.csv --text a --precision fp32 --model topics@prod"
CORPUS_JOBS = {
    "match": "match in.csv topics.csv --text 1 --top-k 2 --model added",
    "dedupe": "dedupe topics.csv --text 1 --model added",
    "discover": "discover topics.csv --text 1 --count 3 --model added",
    "check": "labels check topics.csv --model added",
    "next": "labels next test.csv --text 1 --count 3 --model topics@prod",
}
# Each is archived both done and queued.
JOBS_WITH_OUTPUT = CORPUS_JOBS | {
    "reused": f"{_SCORING} --reuse",
    "novelty": f"{_SCORING} --novelty",
}


def submit_job(sentmill, command):
    return sentmill.run_in_process(*command.split(), "--detach").strip()


def read_results(sentmill, job_ids):
    """Return the aliases' history, and the model and output rows of each job in `job_ids`."""
    history = json.loads(sentmill.run_in_process("models", "history", "topics", "--json"))
    results = {"history": [[change[key] for key in ("alias", "action", "model", "job")] for change in history]}
    for name, job_id in job_ids.items():
        sentmill.run_in_process("jobs", "fetch", job_id, "-o", "out.jsonl", "--overwrite")
        job = json.loads(sentmill.run_in_process("jobs", "show", job_id, "--json"))
        results[name] = {"job": [job["model"], job["priority"], job["after"]], "rows": sentmill.read_lines("out.jsonl")}
    return results


def create_jobs(sentmill):
    """Return the ids, by name, of the jobs that have an output."""
    sentmill.write("test.csv", generate_topic_rows(20, seed=1))
    add_base_model(sentmill)
    worker = sentmill.start_worker()
    for version in (1, 2):
        submit_job(sentmill, _TRAINING)
        wait_for_all_jobs(sentmill)
        sentmill.run_in_process("models", "promote", f"topics:{version}")
    sentmill.run_in_process("models", "rollback", "topics")
    job_ids = {name: submit_job(sentmill, f"{command} -o {name}.jsonl") for name, command in JOBS_WITH_OUTPUT.items()}
    wait_for_all_jobs(sentmill)
    worker.terminate()
    worker.wait()
    for name, command in JOBS_WITH_OUTPUT.items():
        job_ids[f"queued {name}"] = submit_job(sentmill, f"{command} --priority low -o queued-{name}.jsonl")
    submit_job(sentmill, f"{_TRAINING} --priority high")
    gate = "evaluate topics test.csv --precision fp32 --against topics@prod --require accuracy>=0.01 --promote prod"
    job_ids["gate"] = submit_job(sentmill, f"{gate} -o gate.jsonl")
    return job_ids | {"night": submit_job(sentmill, f"{_SCORING} --after {job_ids['gate']} -o night.jsonl")}


def main(name):
    redis = Redis()
    with TemporaryDirectory() as scratch:
        Path(scratch, "cache").mkdir()
        sentmill = Sentmill(Path(scratch), Path(scratch, "cache"))
        sentmill.environment |= {"PYTHONPATH": str(Path(__file__).parents[2]), "SENTMILL_BROKER_URL": redis.url}
        try:
            write_inputs(sentmill)
            job_ids = create_jobs(sentmill)
            directory = copy_home(sentmill)
            sentmill.start_worker()
            wait_for_all_jobs(sentmill)
            expected = {"job_ids": job_ids, "results": read_results(sentmill, job_ids)}
            (directory / "expected.json").write_text(json.dumps(expected))
            write_archive(directory, name)
        finally:
            sentmill.stop_all()
            redis.stop()


if __name__ == "__main__":
    main(*sys.argv[1:])
