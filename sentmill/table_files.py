"""The temporary files through which in-memory tables and remote inputs reach a job, and their removal."""

import hashlib
import os
import secrets
import shutil
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from sentmill.columns import replace_surrogates
from sentmill.jobs.lifecycle.transitions import remove_job
from sentmill.storage.files import write_atomically
from sentmill.storage.ledger.jobs import UnknownJobError
from sentmill.storage.ledger.schema import UNFINISHED, Job
from sentmill.storage.liveness import find_live_runner_ids
from sentmill.storage.workspace import Workspace
from sentmill.workers.client.status import is_interrupted

# How long an interrupted or killed in-memory call stays resumable.
RETENTION_SECONDS = 3 * 24 * 3600


class TableFiles:
    """The files of one call, in a private directory under SENTMILL_HOME."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._contents: dict[str, pa.Buffer] = {}
        self.directory: Path | None = None

    def add_table(self, name: str, table: pa.Table) -> str:
        """Return the file name that `write_files` will use."""
        pq.write_table(table, stream := pa.BufferOutputStream())
        self._contents[f"{name}.parquet"] = stream.getvalue()
        return f"{name}.parquet"

    def add_text(self, name: str, texts: Iterable[str], separator: str) -> str:
        self._contents[f"{name}.txt"] = pa.py_buffer(replace_surrogates(separator.join(texts) + "\n").encode())
        return f"{name}.txt"

    def write_files(self, key: str | None) -> Path:
        """Write the files and return their directory. Paths and mtimes repeat for equal `key` and contents."""
        # A repeated call needs the same paths to join the job that has `key`.
        digest = hashlib.sha256(ascii(key).encode() if key else secrets.token_bytes())
        for content in self._contents.values() if key else ():
            digest.update(content)
        self.directory = create_root_directory(self._workspace) / digest.hexdigest()[:20]
        self.directory.mkdir(exist_ok=True)
        while self._contents:
            name, content = self._contents.popitem()
            with write_atomically(self.directory / name) as temporary_path:
                temporary_path.write_bytes(content)
                os.utime(temporary_path, ns=(0, 0))
        return self.directory

    def remove_files(self) -> None:
        if self.directory:
            shutil.rmtree(self.directory, ignore_errors=True)

    def replace_paths(self, message: str) -> str:
        """Refer to each temporary file in `message` by the parameter that it came from."""
        for path in self.directory.iterdir() if self.directory and self.directory.is_dir() else ():
            message = message.replace(str(path), f"`{path.stem}`")
        return message


def create_root_directory(workspace: Workspace) -> Path:
    """Return the private parent of all temporary directories, after removing the expired ones."""
    remove_expired_directories(workspace)
    _get_root(workspace).mkdir(mode=0o700, exist_ok=True)
    return _get_root(workspace)


def remove_job_directories(workspace: Workspace, job: Job) -> None:
    for directory in get_job_directories(workspace, job):
        shutil.rmtree(directory, ignore_errors=True)


def remove_expired_directories(workspace: Workspace) -> None:
    """Remove the directories older than `RETENTION_SECONDS`, and the stopped jobs whose output belongs in them."""
    cutoff = time.time() - RETENTION_SECONDS
    expired = set()
    for directory in _get_root(workspace).glob("*"):
        with suppress(FileNotFoundError):
            if directory.stat().st_mtime < cutoff:
                expired.add(directory)
    if not expired:
        return
    runner_ids = find_live_runner_ids(workspace)
    for job in workspace.ledger.jobs.list_newest():
        directories = get_job_directories(workspace, job) & expired
        if job.state in UNFINISHED and not is_interrupted(job, runner_ids):
            expired -= directories
        elif job.destination and Path(job.destination.path).parent in directories:
            with suppress(UnknownJobError):  # A concurrent call has removed it.
                remove_job(workspace, job)
    for directory in expired:
        shutil.rmtree(directory, ignore_errors=True)


def get_job_directories(workspace: Workspace, job: Job) -> set[Path]:
    root = _get_root(workspace)
    return {parent for name in job.sources.fingerprints for parent in Path(name).parents if parent.parent == root}


def _get_root(workspace: Workspace) -> Path:
    return workspace.settings.home.resolve() / "tables"
