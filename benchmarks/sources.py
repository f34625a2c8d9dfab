"""Read and write each format and database as a job does, beside a plain Arrow, psycopg or sqlite3 copy.

Each case runs in a process of its own, and reports that process's CPU seconds and peak memory. A database server's
work is not counted. Reading includes the snapshot of a database; writing starts from an Arrow file of results.
"""

import argparse
import json
import multiprocessing
import random
import resource
import sqlite3
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import psycopg
import pyarrow as pa
import pyarrow.csv
import pyarrow.json
import pyarrow.parquet as pq

from sentmill.storage.remote.connector import Results, WriteRequest
from sentmill.storage.remote.locations import parse_url
from sentmill.storage.tables.arrow_init import initialize_arrow_without_pandas
from sentmill.storage.tables.formats import Format
from sentmill.storage.tables.options import ReadOptions
from sentmill.storage.tables.reading import read_table
from sentmill.storage.tables.writing import TableStream, write_table

SCHEMA = pa.schema({"id": pa.int64(), "text": pa.string(), "topic": pa.string(), "score": pa.float64()})
COLUMNS = "(id bigint, text text, topic text, score double precision)"
TABLES = ("sentmill_benchmark", "sentmill_benchmark_plain")
BATCH_ROWS = 10_000
WORDS = "my card was charged twice, and the refund has not arrived yet; where is it? I ordered two café chairs".split()  # noqa: SIM905


def generate_rows(directory: Path, row_count: int) -> None:
    generator = random.Random(0)
    texts = [" ".join(generator.choices(WORDS, k=16)) for _ in range(BATCH_ROWS)]
    with pa.ipc.new_stream(str(directory / "rows.arrow"), SCHEMA) as writer:
        for start in range(0, row_count, BATCH_ROWS):
            ids = range(start, start + BATCH_ROWS)
            bodies = [f"{text} {number}" for text, number in zip(texts, ids, strict=True)]
            scores = [round(generator.random(), 4) for _ in ids]
            writer.write_table(pa.table([ids, bodies, generator.choices(WORDS, k=BATCH_ROWS), scores], schema=SCHEMA))


def iterate_batches(directory: Path) -> Iterator[pa.Table]:
    with pa.OSFile(str(directory / "rows.arrow")) as file:
        yield from (pa.Table.from_batches([batch]) for batch in pa.ipc.open_stream(file))


def write_as_job(target: str, directory: Path, row_count: int) -> None:
    table = TableStream({field.name: {field.type} for field in SCHEMA}, row_count, lambda _: iterate_batches(directory))
    if "://" in target:
        request = WriteRequest(Results(table, NotImplemented), {}, lambda _: None, lambda _: None)
        replace(parse_url(target), table=TABLES[0]).create_connector().write(request)
    else:
        write_table(table, directory / f"rows.{target}", Format(target), compress=False)


def read_as_job(target: str, directory: Path, row_count: int) -> None:
    path = directory / f"rows.{target}"
    if "://" in target:
        path = replace(parse_url(target), table=TABLES[0]).create_connector().create_snapshot(directory).path
    assert sum(len(batch.errors) for batch in read_table(path, ReadOptions(), ["text"])) == row_count


def write_plain(target: str, directory: Path, row_count: int) -> None:
    batches, path = iterate_batches(directory), directory / f"plain.{target}"
    rows = (row for batch in batches for row in zip(*(column.to_pylist() for column in batch.columns), strict=True))
    if target.startswith("sqlite"):
        with sqlite3.connect(target.removeprefix("sqlite:///")) as connection:
            connection.execute(f"CREATE TABLE {TABLES[1]} {COLUMNS}")
            connection.executemany(f"INSERT INTO {TABLES[1]} VALUES (?, ?, ?, ?)", rows)
    elif target.startswith("postgres"):
        with psycopg.connect(target) as connection:
            connection.execute(f"CREATE TABLE {TABLES[1]} {COLUMNS}")
            with connection.cursor().copy(f"COPY {TABLES[1]} FROM STDIN") as copy:
                deque(map(copy.write_row, rows), 0)
    elif target == "jsonl":  # Arrow has no JSON writer.
        with path.open("w") as file:
            file.writelines(f"{json.dumps(row)}\n" for batch in batches for row in batch.to_pylist())
    else:
        with (pq.ParquetWriter if target == "parquet" else pyarrow.csv.CSVWriter)(path, SCHEMA) as writer:
            deque(map(writer.write_table, batches), 0)


def read_plain(target: str, directory: Path, row_count: int) -> None:
    path = directory / f"rows.{target}"
    if target.startswith("sqlite"):
        cursor = sqlite3.connect(target.removeprefix("sqlite:///")).execute(f"SELECT * FROM {TABLES[0]}")
        chunks = iter(lambda: cursor.fetchmany(BATCH_ROWS), [])
        actual = sum(len(pa.table(list(zip(*rows, strict=True)), schema=SCHEMA)) for rows in chunks)
    elif target.startswith("postgres"):
        statement = f"COPY {TABLES[0]} TO STDOUT (FORMAT csv, HEADER)"
        path = directory / "plain.csv"
        with (
            psycopg.connect(target) as connection,
            connection.cursor().copy(statement) as copy,
            path.open("wb") as file,
        ):
            file.writelines(copy)
        actual = sum(map(len, pyarrow.csv.open_csv(path)))
    elif target == "parquet":
        actual = sum(map(len, pq.ParquetFile(path).iter_batches()))
    else:
        actual = sum(map(len, (pyarrow.json.open_json if target == "jsonl" else pyarrow.csv.open_csv)(path)))
    assert actual == row_count


def measure_call(function: Callable[..., None], *arguments: object) -> tuple[float, int]:
    """Return the CPU seconds of the call, and the process's peak memory in MiB."""
    initialize_arrow_without_pandas()
    started_at = time.process_time()
    function(*arguments)
    return time.process_time() - started_at, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10


def measure_in_new_process(function: Callable[..., None], *arguments: object) -> tuple[float, int]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as executor:
        return executor.submit(measure_call, function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--postgres", metavar="URL", help=f"a database in which to create and drop {' and '.join(TABLES)}"
    )
    postgres_url = parser.parse_args().postgres
    for url in ("sqlite:///unused.db", "postgresql://"):
        parse_url(url).create_connector()  # Imports the module before any measurement.
    print("| Location | Rows | Operation | CPU s | Plain, CPU s | Relative speed | Peak MiB |")
    print("| --- | ---: | --- |" + " ---: |" * 4)
    for row_count in (100_000, 1_000_000):
        with tempfile.TemporaryDirectory() as directory:
            measure_in_new_process(generate_rows, Path(directory), row_count)
            for target in filter(None, ("csv", "jsonl", "parquet", f"sqlite:///{directory}/rows.db", postgres_url)):
                for operation, functions in ("write", (write_as_job, write_plain)), ("read", (read_as_job, read_plain)):
                    (seconds, peak), (plain_seconds, _) = (
                        measure_in_new_process(function, target, Path(directory), row_count) for function in functions
                    )
                    figures = f"{seconds:.2f} | {plain_seconds:.2f} | {plain_seconds / seconds:.2f} | {peak}"
                    print(f"| {target.partition(':')[0]} | {row_count:,} | {operation} | {figures} |", flush=True)
        if postgres_url:
            with psycopg.connect(postgres_url) as connection:
                connection.execute(f"DROP TABLE {', '.join(TABLES)}")


if __name__ == "__main__":
    main()
