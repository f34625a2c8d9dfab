"""Shared benchmark helpers: timing whole commands, and reading the public data sets."""

import argparse
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from sentmill.jobs.kinds.skipthought.documents import find_documents, read_sentences
from sentmill.storage.settings import Settings
from sentmill.storage.tables.options import ReadOptions
from sentmill.storage.tables.reading import read_table
from sentmill.storage.workspace import Workspace

SENTMILL = [sys.executable, "-P", "-m", "sentmill"]
PEERS = Path(__file__).parent / "peers"
WORD_VECTORS = "word2vec/googlenews-sample-300d.bin.gz"
ENVIRONMENT = {"OPENVINO_TELEMETRY_OPTOUT": "1", "NNCF_CI": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}

# File, whether it has a header, and its text columns by position.
_SENTENCE_FILES = [
    ("banking77/train.csv", True, [0]),
    ("banking77/test.csv", True, [0]),
    ("mrpc/msr_paraphrase_train.txt", True, [3, 4]),
    ("mrpc/msr_paraphrase_test.txt", True, [3, 4]),
    ("wikiqa/WikiQA-train.txt.gz", False, [0, 1]),
    ("sick/SICK_train.txt", True, [1, 2]),
    ("ag_news/test.csv", False, [1]),
    ("goemotions/test.tsv", False, [0]),
]


@dataclass(frozen=True)
class Run:
    seconds: float
    # Peak resident memory of the command and its children.
    peak_bytes: int
    # The same without memory-mapped files, which belong to the page cache.
    peak_private_bytes: int
    stdout: str

    @property
    def json_output(self) -> dict:
        return json.loads(self.stdout)


def create_argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, required=True, help="the directory of public data sets")
    return parser


def build_environment(home: Path | None, broker: str | None = None) -> dict[str, str]:
    """Return the environment without the user's Sentmill settings, so no benchmark uses their ledger or cluster."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("SENTMILL_")}
    overrides = {"SENTMILL_CONFIG": os.devnull, "SENTMILL_HOME": home, "SENTMILL_BROKER_URL": broker}
    return inherited | ENVIRONMENT | {name: str(value) for name, value in overrides.items() if value}


def run_timed(*command: object, home: Path | None = None, broker: str | None = None, watch_memory: bool = False) -> Run:
    environment = build_environment(home, broker)
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        started, peaks = time.perf_counter(), (0, 0)
        process = subprocess.Popen(
            [str(argument) for argument in command], stdout=stdout, stderr=stderr, env=environment
        )
        while watch_memory and process.poll() is None:
            peaks = tuple(map(max, peaks, _get_resident_bytes(process.pid)))
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.2)
        exit_status = process.wait()
        seconds = time.perf_counter() - started
        stdout.seek(0)
        stderr.seek(0)
        if exit_status:
            sys.exit(f"{' '.join(map(str, command))} failed:\n{stderr.read()}")
        return Run(seconds, *peaks, stdout.read())


def get_child_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def read_columns(path: Path, header: bool = True) -> list[list]:
    batches = [batch.cells for batch in read_table(path, ReadOptions(header=header))]
    return [[cell for cells in batches for cell in cells[index].to_pylist()] for index in range(batches[0].num_columns)]


def read_book_words(data: Path) -> list[str]:
    books = find_documents([data / "gutenberg"])
    return [word for book in books for line in read_sentences(book, "wrapped", None, "en") for word in line.split()]


def open_workspace(home: Path) -> Workspace:
    return Workspace(Settings(home, f"sqlite:///{home}/ledger.db", str(home / "store"), None, 30, None))


def describe_timeline(run: Run, home: Path) -> str:
    """Return the seconds that a scoring command spent in each phase."""
    prepare, *shards, merge = open_workspace(home).ledger.steps.list_for_job(run.json_output["id"])
    phases = {
        "loading and checking": prepare.finished_at - prepare.started_at,
        f"{len(shards)} shards": merge.started_at - prepare.finished_at,
        "writing": merge.finished_at - merge.started_at,
    }
    phases = {"start, reading and exit": run.seconds - sum(phases.values())} | phases
    return ", ".join(f"{name} {seconds:.1f} s" for name, seconds in phases.items())


def read_distinct_sentences(data: Path, count: int) -> list[str]:
    texts = set()
    for name, header, positions in _SENTENCE_FILES:
        table = read_columns(data / name, header)
        texts.update(" ".join(text.split()) for position in positions for text in table[position])
    return random.Random(0).sample(sorted(texts), count)


def _get_resident_bytes(pid: int) -> tuple[int, int]:
    try:
        process = psutil.Process(pid)
        memory = [memory_info.memory_info() for memory_info in [process, *process.children(recursive=True)]]
    except psutil.NoSuchProcess:
        return 0, 0
    return sum(memory_info.rss for memory_info in memory), sum(
        memory_info.rss - memory_info.shared for memory_info in memory
    )
