"""Time each scoring job through the command line, embedded and on Celery workers, against its peers."""

import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

import numpy as np
import pyarrow as pa
from common import SENTMILL, Run, build_environment, create_argument_parser, open_workspace, read_book_words, run_timed
from comparison import (
    COMMANDS,
    HEADER,
    LONG_WORD_RANGE,
    SHORT_WORD_RANGE,
    SMALL_ROW_COUNT,
    Comparison,
    Peer,
    generate_text_rows,
    write_rows,
)

from sentmill.jobs.data.shards import get_inputs
from sentmill.jobs.inference.device import Device
from sentmill.jobs.inference.model_cache import ModelCache, load_tokenizer
from sentmill.jobs.inference.openvino.engine import compile_graph, get_weight_limit
from sentmill.jobs.inference.openvino.nodes import build_int8_layers
from sentmill.jobs.inference.openvino.quantization import QuantizationGrid
from sentmill.jobs.inference.openvino.runtime import op, ov
from sentmill.jobs.models import hub
from sentmill.jobs.models.config import read_model_config
from sentmill.jobs.scoring.spec import DEFAULT_ENCODER
from sentmill.workers.execution.hardware import count_cores
from tests.support.services import Redis, wait_until

MODELS = dict.fromkeys(("embed", "relatedness"), DEFAULT_ENCODER) | {
    "relevance": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "topics": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
}
# The sampling factor of each backend. A classifier's int8 may not agree well enough, so bf16 also runs.
TUNED_PEERS = {job: {"openvino-int8": 8} for job in ("embed", "relatedness")} | {
    job: {"openvino-int8": 16, "openvino-bf16": 32} for job in ("relevance", "topics")
}
INPUTS = ("small", "short", "long", "repeated")
CLUSTERS = ("worker", "scaling")
WARM_UP_ROWS = 2500


def measure_matmul_peak() -> float:
    """Return the operations per second of the engine's int8 dense layers alone, on all cores."""
    row_count, hidden_size, layer_count, batch_count = 768, 768, 16, 40
    rng, zeros = np.random.default_rng(0), np.zeros(hidden_size, np.float32)
    grid = QuantizationGrid(zeros, zeros + 1, zeros)
    values = parameter = op.parameter([-1, hidden_size], np.float32)
    for _ in range(layer_count):
        weight = rng.standard_normal((hidden_size, hidden_size), np.float32) / hidden_size
        [values] = build_int8_layers(values, [(weight, zeros)], grid, get_weight_limit(), fused=True)
    compiled = compile_graph(ov.Model([values], [parameter]), Device("cpu", count_cores()), bf16=False)
    queue, inputs = ov.AsyncInferQueue(compiled, 2 * count_cores()), [np.ones((row_count, hidden_size), np.float32)]

    def time_batches() -> float:
        started = time.perf_counter()
        for _ in range(batch_count):
            queue.start_async(inputs)
        queue.wait_all()
        return time.perf_counter() - started

    return 2 * row_count * hidden_size**2 * layer_count * batch_count / min(time_batches() for _ in range(4))


def count_dense_operations(job: str, rows: pa.Table, directory: Path) -> float:
    """Return the minimum dense-layer operations for `rows`. A classifier's last layer needs only keys and values."""
    model_config = read_model_config(hub.download_model(MODELS[job]), job)
    inputs = get_inputs(rows.rename_columns([f"text:{name}" for name in rows.column_names]))
    inputs = [(text,) for pair in inputs for text in pair] if job == "relatedness" else inputs
    windows = load_tokenizer(model_config, ModelCache(directory / job)).build_windows([*{*inputs}], "cut")
    return (
        2
        * len(windows.token_ids)
        * model_config.hidden_size**2
        * (12 * model_config.layer_count - 10 * model_config.has_head)
    )


def format_overhead_fraction(run: Run, home: Path, child_count: int = 1) -> str:
    """Format the fractions of `run` spent in preparation and elsewhere outside the model.

    The latter covers start-up, reading, the queue, the ledger and writing.
    """
    steps = open_workspace(home).ledger.steps.list_for_job(run.json_output["id"])
    model_seconds = sum(step.output.model_seconds for step in steps) / child_count
    prepare_seconds = steps[0].finished_at - steps[0].started_at
    overhead = 1 - (model_seconds + prepare_seconds) / run.seconds
    return f"loading and checking {prepare_seconds / run.seconds:.1%}, all else outside the model {overhead:.1%}"


@contextmanager
def run_cluster(home: Path, worker_count: int, core_count: int) -> Iterator[str]:
    with ExitStack() as stack:
        stack.callback((redis := Redis()).stop)
        for _ in range(worker_count):
            log = stack.enter_context(TemporaryFile("a+"))
            command = [*SENTMILL, "worker", "--pool", "cpu", "--cores", str(core_count)]
            worker = subprocess.Popen(command, env=build_environment(home, redis.url), stdout=log, stderr=log)
            stack.enter_context(worker)
            stack.callback(worker.terminate)
            wait_until(lambda log=log: log.seek(0) or " ready." in log.read())
        yield redis.url


def run_sentmill(comparison: Comparison, home: Path, clusters: list[str], min_seconds: float | None) -> None:
    """Record Sentmill's runs. `min_seconds` is the matmul time alone, or None where that does not dominate."""
    run = run_timed(*comparison.build_command(), home=home, watch_memory=True)
    notes = min_seconds and f"{min_seconds / run.seconds:.0%} of the limit; {format_overhead_fraction(run, home)}"
    comparison.record("Sentmill", run, notes or "")
    topologies = {"a worker": (1, count_cores())} if "worker" in clusters else {}
    if "scaling" in clusters and min_seconds:
        topologies |= {"one one-core worker": (1, 1), "two one-core workers": (2, 1)}
    for name, (worker_count, core_count) in topologies.items():
        with run_cluster(home, worker_count, core_count) as broker:
            run_timed(*comparison.build_command(SMALL_ROW_COUNT), home=home, broker=broker)
            run = run_timed(*comparison.build_command(), home=home, broker=broker)
        job_duration = f"the job itself {run.json_output['metrics']['seconds']:.2f} s"
        comparison.record(
            f"Sentmill, {name}", run, format_overhead_fraction(run, home, worker_count) if min_seconds else job_duration
        )


def generate_job_rows(job: str, words: list[str], kind: str, row_count: int) -> pa.Table:
    if kind == "repeated":
        return generate_text_rows(job, words, row_count // 100, SHORT_WORD_RANGE).take(
            np.random.default_rng(0).integers(row_count // 100, size=row_count)
        )
    return generate_text_rows(
        job,
        words,
        {"small": SMALL_ROW_COUNT, "short": row_count, "long": row_count // 10}[kind],
        LONG_WORD_RANGE if kind == "long" else SHORT_WORD_RANGE,
    )


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--peers", type=Path, required=True, help="the Python of the peers' environment")
    parser.add_argument("--jobs", nargs="+", choices=COMMANDS, default=list(COMMANDS))
    parser.add_argument("--inputs", nargs="+", choices=INPUTS, default=INPUTS)
    parser.add_argument("--clusters", nargs="*", choices=CLUSTERS, default=CLUSTERS)
    parser.add_argument("--rows", type=int, default=100_000, help="short or repeated rows; long has a tenth as many")
    parser.add_argument("--keep", type=Path, help="a directory that caches the converted models between runs")
    options = parser.parse_args()
    words = read_book_words(options.data)
    peak_rate = measure_matmul_peak()
    print(f"int8 matrix products alone: {peak_rate / 1e9:,.0f} billion operations a second.\n\n{HEADER}", flush=True)
    with TemporaryDirectory() as scratch:
        directory = (options.keep or Path(scratch)).absolute()
        (home := directory / "home").mkdir(parents=True, exist_ok=True)
        for job in options.jobs:
            # Sentmill and the peers convert their models and fill their caches before anything is timed.
            model, sample = MODELS[job], generate_text_rows(job, words, WARM_UP_ROWS, SHORT_WORD_RANGE)
            if not (marker_path := directory / f"{job}.warm").exists():
                marker_path.write_text(
                    run_timed(*Comparison(job, model, "", sample, directory).build_command(), home=home).stdout
                )
            for kind in options.inputs:
                rows = generate_job_rows(job, words, kind, options.rows)
                comparison = Comparison(job, model, kind, rows, directory)
                length, tuning = ("long", rows[:300]) if kind == "long" else ("short", sample)
                tuning_path = write_rows(tuning, directory / f"{job}-{length}.csv")
                comparison.run_peer(Peer("default", options.peers, model, 50))
                for backend, sampling_factor in TUNED_PEERS[job].items():
                    comparison.run_peer(Peer.tune(job, backend, options.peers, model, sampling_factor, tuning_path))
                min_seconds = (
                    None if kind in ("small", "repeated") else count_dense_operations(job, rows, directory) / peak_rate
                )
                run_sentmill(comparison, home, options.clusters, min_seconds)
                comparison.print_results()


if __name__ == "__main__":
    main()
