"""Archive a home that one release wrote, so that every later release is tested on it.

    python -m tests.stored.make NAME CHECKOUT

writes NAME.tar.xz with the code in CHECKOUT. Never regenerate an archive: add one when a format is added or changed.
"""

import json
import shutil
import socket
import sqlite3
import sys
import tarfile
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.support.commands import Sentmill
from tests.support.labeled import generate_pair_rows, generate_topic_rows
from tests.support.models import WORDS, save_transformer
from tests.support.services import Redis
from tests.support.skipthought import generate_rated_rows, write_documents, write_vectors

_ANONYMOUS_OWNER = {"uid": 0, "gid": 0, "uname": "", "gname": ""}
_FAST_OPTIONS = "--epochs 3 --learning-rate 0.01"
_TEXTS, _PAIRS = "in.csv --text a", "in.csv --text a --text b"
# For each model, the command that creates it and one that uses it.
RECIPES = {
    "first-release": {
        "added": ("", f"embed {_TEXTS}"),
        "topics": (f"train topics topics.csv --model added {_FAST_OPTIONS}", f"score topics {_TEXTS}"),
        "frozen": ("train topics topics.csv --model added --frozen", f"score topics {_TEXTS}"),
        "relevance": (
            f"train relevance pairs.csv --model added --positive Match {_FAST_OPTIONS}",
            f"score relevance {_PAIRS}",
        ),
    },
    "skip-thought-and-surgery": {
        "thoughts": (
            "train skipthought books --width 8 --word-width 6 --decoder-width 4 --epochs 1",
            f"embed {_TEXTS}",
        ),
        "expanded": ("expand thoughts --vectors vectors.txt", f"embed {_TEXTS}"),
        "edited-thoughts": ("surgery expanded --edits edits.toml", f"embed {_TEXTS}"),
        "head": (f"train relatedness rated.csv --model added {_FAST_OPTIONS}", f"score relatedness {_PAIRS}"),
        "thought-head": (
            f"train relatedness rated.csv --model expanded {_FAST_OPTIONS}",
            f"score relatedness {_PAIRS}",
        ),
        "fine-tuned": (
            f"train relatedness rated.csv --model added --fine-tune {_FAST_OPTIONS}",
            f"score relatedness {_PAIRS}",
        ),
        "edited": ("surgery added --edits edits.toml", f"embed {_TEXTS}"),
    },
    "students": {
        "teacher": ("train topics topics.csv --model added --frozen", f"score topics {_TEXTS}"),
        "static": (
            f"distill teacher --texts pairs.csv --text passage --student static --base added {_FAST_OPTIONS}",
            f"score topics {_TEXTS}",
        ),
        "encoder": (
            f"distill added --texts pairs.csv --text query --text passage {_FAST_OPTIONS}",
            f"score relatedness {_PAIRS}",
        ),
    },
}
# Submitted, but left for a later release's worker to run.
QUEUED = {
    "first-release": [
        f"score topics {_TEXTS} --model topics -o queued.jsonl",
        "evaluate topics topics.csv",
        f"train topics topics.csv --model added --name queued {_FAST_OPTIONS}",
    ]
}


def write_inputs(sentmill):
    texts = ["the dog runs", "a puppy sees the red train", "rain today", "my kitten never eats snow"]
    sentmill.write("in.csv", [("a", "b"), *zip(texts, reversed(texts), strict=True)])
    for name, rows in (
        ("topics", generate_topic_rows(90)),
        ("pairs", generate_pair_rows(120)),
        ("rated", generate_rated_rows(90)),
    ):
        sentmill.write(f"{name}.csv", rows)
    write_documents(sentmill.directory / "books", sentence_count=150)
    write_vectors(sentmill.directory / "vectors.txt", [*WORDS, "kitten"])
    (sentmill.directory / "edits.toml").write_text('[[edit]]\nword = "puppy"\nblend = { dog = 0.8, child = 0.2 }\n')
    save_transformer(sentmill.directory / "base", hidden_size=8, num_hidden_layers=1, intermediate_size=8)


def add_base_model(sentmill):
    sentmill("models", "add", "base", "--name", "added")
    with closing(sqlite3.connect(sentmill.home / "ledger.db")) as ledger, ledger:
        # Model cards would repeat the directory, and cannot be edited once they have checksums.
        ledger.execute("UPDATE models SET card = replace(card, ?, '')", [f"{sentmill.directory}/"])


def populate_home(sentmill, name):
    """Return each scoring job's id, command and output."""
    add_base_model(sentmill)
    worker, scorings = sentmill.start_worker(), []
    for model, (training_command, scoring_command) in RECIPES[name].items():
        if training_command:
            sentmill(*training_command.split(), "--name", model)
        command = [*scoring_command.split(), "--model", model, "--precision", "fp32"]
        job_id = sentmill.run_json(*command, "-o", f"{model}.jsonl")["id"]
        scorings.append({"job": job_id, "command": command, "rows": sentmill.read_lines(f"{model}.jsonl")})
    worker.terminate()
    worker.wait()
    for command in QUEUED.get(name, ()):
        sentmill(*command.split(), "--detach")
    return scorings


def copy_home(sentmill):
    """Copy the store and a dump of the ledger, without this host's name and paths. Return the copy's directory."""
    directory = sentmill.directory.with_name("snapshot")
    shutil.copytree(sentmill.home / "store", directory / "store")
    shutil.copy(sentmill.directory / "in.csv", directory)
    with closing(sqlite3.connect(sentmill.home / "ledger.db")) as ledger:
        dump = "\n".join(ledger.iterdump()).replace(str(sentmill.directory), "/example")
    for template in ('"{}"', "{} (pid"):
        dump = dump.replace(template.format(socket.gethostname()), template.format("example"))
    (directory / "ledger.sql").write_text(dump)
    return directory


def write_archive(directory, name):
    with tarfile.open(Path(__file__).with_name(f"{name}.tar.xz"), "w:xz") as file:
        for path in sorted(path for path in directory.rglob("*") if path.is_file()):
            assert str(directory.parent).encode() not in path.read_bytes(), path
            file.add(
                path, path.relative_to(directory), filter=lambda entry: entry.replace(**_ANONYMOUS_OWNER, deep=False)
            )


def restore_home(sentmill, name):
    """Extract archive `name` into the home of `sentmill`, and return its ledger's schema revision."""
    with tarfile.open(Path(__file__).with_name(f"{name}.tar.xz")) as archive:
        archive.extractall(sentmill.home, filter="data")
    (sentmill.home / "in.csv").rename(sentmill.directory / "in.csv")
    with closing(sqlite3.connect(sentmill.home / "ledger.db")) as ledger:
        ledger.executescript((sentmill.home / "ledger.sql").read_text())
        [(revision,)] = ledger.execute("SELECT * FROM alembic_version").fetchall()
    return revision


def main(name, checkout):
    redis = Redis()
    with TemporaryDirectory() as scratch:
        Path(scratch, "cache").mkdir()
        sentmill = Sentmill(Path(scratch), Path(scratch, "cache"))
        sentmill.environment |= {"PYTHONPATH": str(Path(checkout).resolve()), "SENTMILL_BROKER_URL": redis.url}
        try:
            write_inputs(sentmill)
            scorings = populate_home(sentmill, name)
            directory = copy_home(sentmill)
            (directory / "scorings.json").write_text(json.dumps(scorings))
            write_archive(directory, name)
        finally:
            sentmill.stop_all()
            redis.stop()


if __name__ == "__main__":
    main(*sys.argv[1:])
