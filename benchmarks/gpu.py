"""Time each scoring job on a GPU, file to file, against its fp16 peer. Run `pytest -k cuda` first."""

import random
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow as pa
from common import SENTMILL, create_argument_parser, describe_timeline, read_book_words, read_columns, run_timed
from comparison import COMMANDS, HEADER, LONG_WORD_RANGE, SHORT_WORD_RANGE, Comparison, Peer, generate_text_rows

from sentmill.jobs.scoring.spec import DEFAULT_ENCODER
from sentmill.jobs.training.spec import DEFAULT_BASE

LENGTHS = {"short": SHORT_WORD_RANGE, "long": LONG_WORD_RANGE}
REFERENCE_ROWS = 1000
# The peer scores 1/PEER_SAMPLING_FACTOR of the rows.
PEER_SAMPLING_FACTOR = 10


def train_topic_model(data: Path, base: str, directory: Path) -> str:
    source, home = data / "banking77/train.csv", directory / "home"
    run_timed(*SENTMILL, "train", "topics", source, "--model", base, "--name", "topics", "--gpus", 1, home=home)
    run_timed(*SENTMILL, "models", "export", "topics", directory / "topic-model", home=home)
    return str(directory / "topic-model")


def generate_rows(data: Path, job: str, length: str, row_count: int) -> pa.Table:
    """Return word spans from books or, for the topic model, Banking77 test messages made distinct by a suffix."""
    if job != "topics":
        return generate_text_rows(job, read_book_words(data), row_count, LENGTHS[length])
    messages = read_columns(data / "banking77/test.csv")[0]
    if length == "long":
        return generate_text_rows(job, " ".join(messages).split(), row_count, LONG_WORD_RANGE)
    rng = random.Random(0)
    return pa.table({"text": [f"{rng.choice(messages)} {number}" for number in range(row_count)]})


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--rows", type=int, default=2_000_000, help="short rows; the long input has a tenth as many")
    parser.add_argument("--jobs", nargs="+", choices=COMMANDS, default=list(COMMANDS))
    parser.add_argument("--inputs", nargs="+", choices=LENGTHS, default=list(LENGTHS))
    parser.add_argument("--encoder", default=DEFAULT_ENCODER)
    parser.add_argument("--cross-encoder", default="cross-encoder/ms-marco-MiniLM-L6-v2")
    parser.add_argument("--base", default=DEFAULT_BASE, help="fine-tuned on Banking77 to give the topic model")
    options = parser.parse_args()
    python, row_counts = Path(sys.executable), {"short": options.rows, "long": options.rows // 10}
    with TemporaryDirectory() as scratch, ProcessPoolExecutor() as executor:
        directory, cases = Path(scratch), list(product(options.inputs, options.jobs))
        tables = [
            executor.submit(generate_rows, options.data, job, length, row_counts[length]) for length, job in cases
        ]
        models = dict.fromkeys(("embed", "relatedness"), options.encoder) | {"relevance": options.cross_encoder}
        if "topics" in options.jobs:
            models["topics"] = train_topic_model(options.data, options.base, directory)
        comparisons = []
        for (length, job), table in zip(cases, tables, strict=True):
            (comparison_directory := directory / f"{job}-{length}").mkdir()
            comparisons.append(Comparison(job, models[job], length, table.result(), comparison_directory))
        # Nothing is timed yet: these runs compute the fp32 references and fill Sentmill's caches.
        with ThreadPoolExecutor(len(comparisons)) as threads:
            list(threads.map(lambda comparison: comparison.compute_reference(python, REFERENCE_ROWS), comparisons))
        for comparison in comparisons[: len(options.jobs)]:
            run_timed(*comparison.build_command(100), home=directory / "home")
        print(HEADER)
        for comparison, (_, job) in zip(comparisons, cases, strict=True):
            comparison.run_peer(Peer("fp16", python, models[job], PEER_SAMPLING_FACTOR, "auto"))
            run = run_timed(*comparison.build_command(), home=directory / "home")
            comparison.record("Sentmill", run, describe_timeline(run, directory / "home"))
            comparison.print_results()
            run_timed(*SENTMILL, "jobs", "rm", run.json_output["id"], home=directory / "home")


if __name__ == "__main__":
    main()
