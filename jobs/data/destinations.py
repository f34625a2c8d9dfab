"""Overwrite checks: an output may replace only the file that the user named, and only without data loss."""

import math
import os
import socket
import stat
from collections.abc import Iterable, Sequence
from pathlib import Path

from msgspec import UNSET

from sentmill.storage.errors import InputError
from sentmill.storage.files import matches_checksum
from sentmill.storage.ledger.schema import Job
from sentmill.storage.payloads import Destination, FileIdentity, RemoteOutput, Sources
from sentmill.storage.records import Json
from sentmill.storage.remote.locations import Location
from sentmill.storage.tables.formats import Format, get_format
from sentmill.storage.workspace import Workspace


def check_destination(path: Path, overwrite: bool) -> Destination:
    """Return the destination record for `path`. Its `replaces` identifies the file that is there now, if any."""
    if path.is_dir():
        raise InputError(f"{path} is a directory. Give -o a file name, such as {path / 'scores.csv'}.")
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is a pipe or a device. Give -o the name of a regular file.")
    if path.exists() and not overwrite:
        raise InputError(f"{path} already exists. Pass --overwrite to replace it, or choose another name.")
    target = path.resolve()
    if not target.parent.is_dir():
        raise InputError(f"There is no directory {path.parent} to write {path.name} in. Create it first.")
    if not os.access(target.parent, os.W_OK | os.X_OK):
        raise InputError(f"You may not write in {target.parent}. Choose another directory for -o.")
    return Destination(
        str(target), path.name, overwrite, socket.gethostname(), _get_identity(target) if overwrite else None
    )


def get_location(remote: RemoteOutput) -> Location:
    return Location(remote.url, remote.table, format=remote.format)


def is_replaceable(workspace: Workspace, job: Job, destination: Destination) -> bool:
    """Return whether `destination.path` is absent, or is an unmodified file that `--overwrite` covers.

    It covers the file that was there at submission, and the output that an older job has written there since.
    """
    path = Path(destination.path)
    actual = _get_identity(path)
    if actual is None:
        return True
    if (expected := destination.replaces) is UNSET:
        return destination.overwrite and _is_replaceable_without_identity(workspace, job, path)
    if expected and destination.host != socket.gethostname():
        actual.inode = expected.inode  # Inode numbers of a shared file system can differ between hosts.
    if actual == expected:
        return True
    is_own_destination = (
        destination.overwrite and job.destination is not None and job.destination.path == destination.path
    )
    is_input = find_same_file(path, map(Path, job.sources.fingerprints))
    return is_own_destination and not is_input and _is_earlier_output(workspace, path, job.created_at)


def require_distinct(output: Path, paths: Iterable[Path], role: str) -> None:
    """Raise `InputError` if `output` is one of `paths`, which the job reads as `role`."""
    if path := find_same_file(output, paths):
        raise InputError(f"-o {output} would replace {path}, which is {role}. Choose another name for -o.")


def require_lossless(output: Path, sources: Sources, skip_rows: int | None) -> None:
    """Raise `InputError` if `output` is a file in `sources`, except a sole table that the results preserve."""
    tables = [*map(Path, sources.tables)]
    other_inputs = (Path(name) for name in sources.fingerprints if name not in sources.tables)
    require_distinct(output, other_inputs, "one of the job's other inputs or model files")
    require_distinct(output, list_snapshot_origins(sources), "the job's input")
    if len(tables) > 1:
        require_distinct(output, tables, "one of the job's input files")
    elif get_format(output) == Format.XLSX:
        require_distinct(output, tables, "the input workbook: its other sheets, formulas and styles would be lost")
    elif any(get_format(output) != get_format(table) for table in tables):
        require_distinct(output, tables, "the job's input, in another format")
    elif skip_rows:
        require_distinct(output, tables, "the job's input: the rows before its header would be lost")


def require_rewritable(output: Path, sources: Sources, spec: Json) -> None:
    """Raise `InputError` if `output` is an input table with content that reading it with `spec` discards."""
    if table := find_same_file(output, map(Path, sources.tables)):
        # `jobs list` imports this module, and needs neither Arrow nor pydantic.
        from sentmill.storage.tables.losses import describe_rewrite_loss
        from sentmill.storage.tables.options import ReadOptions

        options = ReadOptions(**{name: spec[name] for name in ReadOptions.model_fields.keys() & spec.keys()})
        if loss := describe_rewrite_loss(table, options, spec.get("text", [])):
            require_distinct(output, [table], f"the job's input: {loss} would be lost")


def list_snapshot_origins(sources: Sources) -> list[Path]:
    """Return the local files behind the remote inputs: SQLite databases, and a file redirected to standard input."""
    return [path for path in map(Path, sources.identifiers) if path.is_absolute()]


def require_earlier_output(workspace: Workspace, output: Path, tables: Sequence[Path]) -> None:
    """Raise `InputError` if `output` is one of an input directory's `tables`, unless a job wrote exactly that file."""
    if (path := find_same_file(output, tables)) and not _is_earlier_output(workspace, output.resolve()):
        raise InputError(
            f"-o {output} would replace {path}, which is in an input directory and is not the unmodified output of "
            "an earlier job, so its rows would be lost. Choose a name outside the directory, or remove the file first."
        )


def find_same_file(output: Path, paths: Iterable[Path]) -> Path | None:
    """Return the first of `paths` that is the file `output`, also through a symbolic or hard link."""
    return next((path for path in paths if path.exists() and path.samefile(output)), None) if output.exists() else None


def _get_identity(path: Path) -> FileIdentity | None:
    try:
        status = path.lstat()
    except FileNotFoundError:
        return None
    return FileIdentity(status.st_size, status.st_mtime_ns, status.st_ino)


def _is_earlier_output(workspace: Workspace, path: Path, submitted_before: float = math.inf) -> bool:
    """Return whether `path` has the bytes that its newest writer delivered, a job older than `submitted_before`."""
    writers = [
        job
        for job in workspace.ledger.jobs.list_newest()
        if job.delivered and job.destination and job.destination.path == str(path)
    ]
    # A file that was scored in place holds the only copy of its rows.
    inputs = {Path(name).resolve() for job in writers for name in job.sources.tables}
    is_older = bool(writers) and writers[0].created_at < submitted_before
    return is_older and path not in inputs and matches_checksum(path, writers[0].delivered or "")


def _is_replaceable_without_identity(workspace: Workspace, job: Job, path: Path) -> bool:
    """Return whether `path` predates `job` and passes the checks of a new submission.

    This applies to jobs stored with `overwrite` but without `replaces`.
    """
    status = path.lstat()
    if not stat.S_ISREG(status.st_mode) or status.st_ctime >= job.created_at:
        return False
    try:
        require_lossless(path, job.sources, job.spec.get("skip_rows"))
    except InputError:
        return False
    # The job's input directories were not recorded, so the common ancestor of its tables stands for them.
    ancestor = os.path.commonpath([Path(name).parent.resolve() for name in job.sources.tables])
    return not (job.sources.has_source_column and path.is_relative_to(ancestor)) or _is_earlier_output(workspace, path)


def describe_escaped_cells(metrics: Json) -> str:
    """Return a sentence, with a leading space, about `metrics["escaped_cells"]`; empty if there are none."""
    if not (count := metrics.get("escaped_cells")):
        return ""
    return f" Escaped {count:,} formula cell{'s' * (count > 1)} with a leading apostrophe; --raw-cells turns this off."


def format_fetch_hint(job: Job) -> str:
    return f"The results are kept: run `sentmill jobs fetch {job.id} -o FILE`."
