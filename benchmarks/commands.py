"""Time the commands that no other script times, each on a small and a large input."""

import gzip
import json
import random
import shlex
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow as pa
from common import SENTMILL, WORD_VECTORS, create_argument_parser, get_child_cpu_seconds, read_columns, run_timed
from comparison import write_rows

# In order: later commands use the models of earlier ones. {job} is the id of the last job.
COMMANDS = {
    "train topics --frozen": "train topics {topics} --frozen --name topics",
    "train relatedness": "train relatedness {ratings} --name ratings",
    "evaluate": "evaluate topics {topics}",
    "distill --student static": "distill topics --texts {topics} --text text --student static --name static",
    "surgery --suggest": "surgery topics --suggest {topics} --text text",
    "surgery": "surgery topics --edits {glossary} --name edited",
    "neighbors": "neighbors topics card",
    "compare": "compare edited 'my card is lost' 'I lost a card' --against topics",
    "train skipthought --epochs 0": "train skipthought {books} --epochs 0 --name thoughts",
    "expand": "expand thoughts --vectors {vectors} --name expanded",
    "score topics": "score topics {topics} --model static -o {directory}/scored.csv",
    "jobs report": "jobs report {job} -o {directory}/report.html",
    "jobs fetch": "jobs fetch {job} -o {directory}/fetched.parquet",
    "jobs show": "jobs show {job}",
    "jobs list": "jobs list",
    "jobs rm": "jobs rm {job}",
    "models list": "models list",
    "models export": "models export topics {directory}/exported",
    "models add": "models add {directory}/exported --name added",
    "doctor": "doctor",
}
JOB_COMMANDS = ("distill", "train", "evaluate", "expand", "score")


def write_inputs(data: Path, directory: Path, row_count: int, book_count: int) -> dict[str, Path]:
    """Write CLINC150 intents, STS Benchmark ratings and a glossary, and link `book_count` novels."""
    splits = json.loads(gzip.decompress((data / "clinc150/data_full.json.gz").read_bytes()))
    rows = random.Random(0).sample(splits["train"], row_count)
    topics = pa.Table.from_pylist([{"text": text, "label": label} for text, label in rows])
    scores, first_texts, second_texts = read_columns(data / "stsbenchmark/sts-train.csv", header=False)[4:7]
    ratings = pa.table({"first": first_texts, "second": second_texts, "score": scores})[:row_count]
    words = sorted({word for text, _ in rows for word in text.split() if word.isalpha()})[: row_count // 20]
    glossary = pa.table({"term": [f"zq{word}" for word in words], "meaning": words})
    (books := directory / "books").mkdir()
    for book in sorted((data / "gutenberg").glob("*.txt"))[:book_count]:
        (books / book.name).symlink_to(book.absolute())
    tables = {"topics": topics, "ratings": ratings, "glossary": glossary}
    paths = {name: write_rows(table, directory / f"{name}.csv") for name, table in tables.items()}
    return paths | {"books": books, "vectors": data / WORD_VECTORS, "directory": directory}


def time_commands(paths: dict[str, Path], record: Callable[[str, float, float], None]) -> None:
    job_id = ""
    for name, template in COMMANDS.items():
        arguments = [word.format(job=job_id, **paths) for word in shlex.split(template)]
        is_job = arguments[0] in JOB_COMMANDS
        started = get_child_cpu_seconds()
        run = run_timed(*SENTMILL, *arguments, *["--json"] * is_job, home=paths["directory"] / "home")
        record(name, run.seconds, get_child_cpu_seconds() - started)
        job_id = run.json_output["id"] if is_job else job_id


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--sizes", nargs="+", choices=("small", "large"), default=("small", "large"))
    options = parser.parse_args()
    print("| Command | Input | Seconds | CPU seconds |\n| --- | --- | ---: | ---: |")
    for size in options.sizes:

        def print_row(name: str, seconds: float, cpu_seconds: float, size: str = size) -> None:
            print(f"| `{name}` | {size} | {seconds:.1f} | {cpu_seconds:.1f} |", flush=True)

        with TemporaryDirectory() as scratch:
            row_count, book_count = (1000, 1) if size == "small" else (15_000, 30)
            time_commands(write_inputs(options.data, Path(scratch), row_count, book_count), print_row)


if __name__ == "__main__":
    main()
