"""Measure the Python API: the latency of a warm 100-row call, and a 100,000-row call against the command line.

The large runs alternate, each in a new process. The command is timed as a whole. The API is timed from
`import sentmill` to the returned DataFrame, and as a whole process, which also imports pandas and reads the file.
"""

import json
import statistics
import sys
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from common import SENTMILL, create_argument_parser, read_distinct_sentences, run_timed

from sentmill.jobs.scoring.spec import DEFAULT_ENCODER

SMALL_ROW_COUNT = 100
SMALL_CALL_COUNT = 21

# Each call embeds different rows, so that no cache of results could help.
SMALL_CALLS_SCRIPT = f"""
import json, sys, time, pandas, sentmill
frame, seconds = pandas.read_parquet(sys.argv[1]), []
for start in range(0, len(frame), {SMALL_ROW_COUNT}):
    started = time.perf_counter()
    result = sentmill.embed_texts(frame[start : start + {SMALL_ROW_COUNT}], model=sys.argv[2])
    seconds.append(time.perf_counter() - started)
    assert result["embedding"].count() == {SMALL_ROW_COUNT}
print(json.dumps(seconds))
"""

LARGE_CALL_SCRIPT = """
import sys, time, pandas
frame = pandas.read_parquet(sys.argv[1])
started = time.perf_counter()
import sentmill
result = sentmill.embed_texts(frame, model=sys.argv[2])
print(time.perf_counter() - started)
assert result["embedding"].count() == len(frame)
"""


def write_texts(path: Path, texts: list[str]) -> Path:
    pq.write_table(pa.table({"text": texts}), path)
    return path


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--model", default=DEFAULT_ENCODER)
    parser.add_argument("--rows", type=int, default=100_000, help="rows in the large call")
    parser.add_argument("--repeats", type=int, default=3, help="large runs of each interface; 0 skips them")
    options = parser.parse_args()
    sentences = read_distinct_sentences(options.data, 20_000)
    with tempfile.TemporaryDirectory() as scratch:
        directory = Path(scratch)
        home = directory / "home"
        small_input = write_texts(directory / "small.parquet", sentences[: SMALL_ROW_COUNT * SMALL_CALL_COUNT])
        # The suffix makes every row distinct.
        texts = [f"{sentences[row % len(sentences)]} {row // len(sentences)}" for row in range(options.rows)]
        large_input = write_texts(directory / "large.parquet", texts)
        command_options = ("-o", directory / "vectors.parquet", "--overwrite", "--model", options.model)
        run_timed(*SENTMILL, "embed", small_input, *command_options, home=home)  # Downloads and prepares the model.

        run = run_timed(sys.executable, "-P", "-c", SMALL_CALLS_SCRIPT, small_input, options.model, home=home)
        first, *warm = json.loads(run.stdout)
        print(
            f"{SMALL_ROW_COUNT} rows: first call {first:.3f} s, second {warm[0]:.3f} s, "
            f"median of {len(warm)} warm calls {statistics.median(warm):.3f} s, slowest {max(warm):.3f} s"
        )
        if not options.repeats:
            return

        command = (*SENTMILL, "embed", large_input, *command_options)
        run_timed(*command, home=home)  # A large job may calibrate a lower precision, once for each model.
        seconds: dict[str, list[float]] = {"command": [], "API call": [], "API process": []}
        for _ in range(options.repeats):
            seconds["command"].append(run_timed(*command, home=home).seconds)
            run = run_timed(sys.executable, "-P", "-c", LARGE_CALL_SCRIPT, large_input, options.model, home=home)
            seconds["API call"].append(float(run.stdout))
            seconds["API process"].append(run.seconds)
        for interface, runs in seconds.items():
            ratio = statistics.median(runs) / statistics.median(seconds["command"])
            times = ", ".join(f"{duration:.2f}" for duration in runs)
            print(f"{options.rows:,} rows, {interface}: {times} s; median {ratio:.3f} times the command's")


if __name__ == "__main__":
    main()
