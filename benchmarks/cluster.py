"""Measure the queue delay of a small job behind a large one, and `jobs list` on a ledger with many jobs."""

import argparse
import secrets
import statistics
import tempfile
import time
from itertools import cycle
from pathlib import Path

from sqlalchemy import insert

from sentmill.storage.ledger.schema import Job, StepState
from tests.support import services
from tests.support.commands import Sentmill
from tests.support.labeled import generate_topic_rows
from tests.support.models import TinyModels, generate_sentences


def measure_queue_delay(sentmill: Sentmill, model: str, row_count: int) -> None:
    texts, ledger = generate_sentences(50_000), sentmill.open_workspace().ledger
    with (sentmill.directory / "big.csv").open("w") as file:
        file.write("text\n")
        file.writelines(f"{text} {row}\n" for row, text in zip(range(row_count), cycle(texts)))
    sentmill.write("small.csv", [["text"], *([text] for text in texts[:100])])
    worker = sentmill.start_worker()
    large_job_id = sentmill.run_json("embed", "big.csv", "--model", model, "-o", "big.npy", "--detach")["id"]
    services.wait_until(lambda: time.sleep(1) or len(ledger.steps.list_for_job(large_job_id, StepState.DONE)) > 6, 1800)
    delays = []
    for run in range(3):
        small_job_id = sentmill.run_json("embed", "small.csv", "--model", model, "-o", f"{run}.npy", "--detach")["id"]
        services.wait_until(
            lambda small_job_id=small_job_id: time.sleep(1) or ledger.jobs.get(small_job_id).state == "done", 1800
        )
        job = ledger.jobs.get(small_job_id)
        delays.append(
            f"started after {job.started_at - job.created_at:.1f} s, done after {job.finished_at - job.created_at:.1f}"
        )
    steps = ledger.steps.list_for_job(large_job_id)
    durations = [step.finished_at - step.started_at for step in steps[5:] if step.state == StepState.DONE]
    print(f"{row_count:,} rows in {len(steps) - 2} shards on one worker.")
    print(f"A full shard takes {statistics.median(durations):.1f} s (median), and at most {max(durations):.1f}.")
    print(*(f"A 100-row job {delay}." for delay in delays), sep="\n")
    worker.terminate()
    worker.wait()


def measure_job_listing(sentmill: Sentmill, tiny_models: TinyModels, job_count: int) -> None:
    """Time `jobs list` on `job_count` jobs: 90% copies of a scoring job, and 10% of a larger training record."""
    sentmill.write("train.csv", generate_topic_rows(1000))
    ledger = sentmill.open_workspace().ledger
    commands = (
        ("train", "topics", "train.csv", "--model", tiny_models.encoder(), "--frozen", "--name", "m"),
        ("score", "topics", "train.csv", "--model", "m", "-o", "out.csv"),
    )
    training, scoring = (ledger.jobs.get(sentmill.run_json(*command)["id"]) for command in commands)
    originals = [{key: getattr(job, key) for key, _ in Job.__mapper__.columns.items()} for job in (training, scoring)]
    with ledger.database.begin_write() as session:
        copies = [originals[bool(row % 10)] | {"id": secrets.token_hex(5)} for row in range(job_count - 2)]
        session.execute(insert(Job), copies)
    for options in ((), ("--limit", "0")):
        durations = []
        for _ in range(5):
            started = time.perf_counter()
            line_count = sentmill("jobs", "list", *options).stdout.count("\n") - 1
            durations.append(time.perf_counter() - started)
        print(
            f"`jobs list` shows {line_count:,} of {job_count:,} jobs "
            f"in {statistics.median(durations):.2f} s (median of 5)."
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenario", choices=["sharing", "listing"])
    parser.add_argument("--rows", type=int, default=10_000_000, help="rows in the large job")
    parser.add_argument("--model", help="for sharing; default: a tiny encoder")
    parser.add_argument("--jobs", type=int, default=10_000, help="jobs in the ledger")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        directory = Path(scratch)
        (directory / "cache").mkdir()
        sentmill, tiny_models = Sentmill(directory, directory / "cache"), TinyModels(directory)
        if options.scenario == "listing":
            return measure_job_listing(sentmill, tiny_models, options.jobs)
        with services.Postgres() as postgres:
            redis = services.Redis()
            postgres.callback(redis.stop)
            postgres.callback(sentmill.stop_all)
            sentmill.environment |= {
                "SENTMILL_BROKER_URL": redis.url,
                "SENTMILL_DATABASE_URL": postgres.create_database(),
            }
            return measure_queue_delay(sentmill, options.model or str(tiny_models.encoder()), options.rows)


if __name__ == "__main__":
    main()
