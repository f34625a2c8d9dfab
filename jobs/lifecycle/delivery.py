"""Write a job's output to its destination: atomically, and never over a file that `--overwrite` did not cover."""

import fcntl
import os
import secrets
import socket
import stat
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from msgspec.structs import replace

from sentmill.jobs.core.workflow import Delivery
from sentmill.jobs.data.destinations import (
    check_destination,
    find_same_file,
    format_fetch_hint,
    get_location,
    is_replaceable,
    list_snapshot_origins,
    require_distinct,
    require_lossless,
    require_rewritable,
)
from sentmill.jobs.data.sources import is_modified
from sentmill.jobs.lifecycle.remote_delivery import (
    check_remote_destination,
    deliver_remote_output,
    is_remote_output_modified,
    require_not_input,
)
from sentmill.jobs.registry import get_workflow
from sentmill.storage.errors import InputError, SentmillError
from sentmill.storage.files import matches_checksum, sync_path, write_atomically
from sentmill.storage.ledger.schema import Job
from sentmill.storage.payloads import Destination
from sentmill.storage.remote.locations import Location
from sentmill.storage.workspace import Workspace


def add_marker_path(destination: Destination) -> Destination:
    """Return `destination` with a random marker path beside the output.

    A process that finds the marker file has access to the submitter's directory.
    """
    destination = replace(destination, companion=destination.companion and add_marker_path(destination.companion))
    if destination.remote:  # It is identified by its server instead.
        return destination
    return replace(destination, marker_path=str(Path(destination.path).with_name(f".sentmill-{secrets.token_hex(12)}")))


def write_marker_file(destination: Destination | None) -> None:
    """Create the marker file. Call this after the ledger records its path, so that a crash cannot orphan it."""
    if destination and destination.marker_path:
        text = f"Sentmill will write {destination.name} here, and then remove this file.\n"
        Path(destination.marker_path).write_text(text)
    if destination:
        write_marker_file(destination.companion)


def can_reach_destination(job: Job, as_client: bool) -> bool:
    """Return whether this process can access the submitter's output directory. A worker needs the marker file."""
    # `deliver_remote_output` checks the server of a remote output.
    return bool(job.destination) and all(
        (destination.marker_path and os.access(destination.marker_path, os.F_OK))
        or (as_client and destination.host == socket.gethostname())
        for destination in _list_local_destinations(job)
    )


def _list_local_destinations(job: Job) -> list[Destination]:
    destinations = job.destination, job.destination and job.destination.companion
    return [destination for destination in destinations if destination and not destination.remote]


def is_output_writer(workspace: Workspace, job: Job, runner_id: str | None) -> bool:
    """Return whether `runner_id` writes the output.

    A live client takes precedence over workers, so that the user owns the file.
    """
    if job.destination and job.destination.remote and get_location(job.destination.remote).is_stream:
        return False  # A step can be retried, and a stream cannot be rewound.
    if job.client == runner_id:
        return can_reach_destination(job, as_client=True)
    has_live_client = any(runner.id == job.client for runner in workspace.ledger.runners.list_alive())
    return not has_live_client and can_reach_destination(job, as_client=False)


def deliver_output(
    workspace: Workspace, job: Job, destination: Destination, check: Callable[[], None] = lambda: None
) -> Delivery:
    """Write the job's results to `destination`, then its companion. If `check` raises, nothing more is replaced."""
    delivery = _deliver_results(workspace, job, destination, check)
    if companion := destination.companion:
        hint = f"`sentmill jobs fetch {job.id} -o FILE` writes {companion.name} beside a FILE in another directory."
        with _replace_atomically(job, Path(companion.path), hint) as temporary_path, _keep_results_on_error(job):
            checksum = get_workflow(job.kind).write_companion(workspace, job, companion, temporary_path)
            require_replaceable(workspace, job, companion, checksum, hint)
            check()
    return delivery


def _deliver_results(workspace: Workspace, job: Job, destination: Destination, check: Callable[[], None]) -> Delivery:
    if destination.remote:
        with _keep_results_on_error(job):
            return deliver_remote_output(workspace, job, destination, check)
    with _replace_atomically(job, Path(destination.path), format_fetch_hint(job)) as temporary_path:
        with (
            get_workflow(job.kind).open_results(workspace, job, destination, check) as results,
            _keep_results_on_error(job),
        ):
            written = results.write_file(temporary_path)
        sync_path(temporary_path)  # Before the last checks, so that the rename follows them immediately.
        require_replaceable(workspace, job, destination, written.checksum)
        check()
    return Delivery(destination.path, written.checksum, written.escaped_cell_count)


@contextmanager
def _keep_results_on_error(job: Job) -> Iterator[None]:
    try:
        yield
    except InputError as error:  # The rows are scored, so this is not the exit status of a refused job.
        raise SentmillError(f"{error} {format_fetch_hint(job)}") from error


def require_replaceable(
    workspace: Workspace, job: Job, destination: Destination, checksum: str, hint: str = ""
) -> None:
    """Raise `SentmillError` unless the output, which has `checksum`, may replace the file at `destination`."""
    path = Path(destination.path)
    # A file with the same bytes is from an attempt that died before it recorded the delivery.
    if not is_replaceable(workspace, job, destination) and not matches_checksum(path, checksum):
        raise SentmillError(
            f"Another file has appeared at {path}, or the file there has changed, since the command was given. "
            f"It was left alone. {hint or format_fetch_hint(job)}"
        )


def write_report(workspace: Workspace, job: Job, output: Path, overwrite: bool, render: Callable[[], str]) -> Path:
    """Write the text that `render` returns to `output`, which must not be an input of `job`. Return its real path."""
    destination = check_destination(output, overwrite)
    input_paths = [*map(Path, job.sources.fingerprints), *list_snapshot_origins(job.sources)]
    require_distinct(output, input_paths, "one of the job's inputs or model files")
    path, text, hint = Path(destination.path), render(), "Choose another name with -o."
    with _replace_atomically(job, path, hint) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")
        if not is_replaceable(workspace, job, destination):
            raise SentmillError(f"{path} was created or changed while the report was rendered. {hint}")
    return path


@contextmanager
def _replace_atomically(job: Job, path: Path, hint: str) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` on success. `hint` ends the message of an I/O error."""
    try:
        with ExitStack() as lock_stack, write_atomically(path, _get_temporary_label(job)) as temporary_path:
            # The lock stops `clean_up_destination` from removing the file.
            fcntl.flock(lock_stack.enter_context(temporary_path.open("wb")), fcntl.LOCK_EX)
            if path.exists():
                temporary_path.chmod(path.stat().st_mode | stat.S_IWUSR)  # A private file stays private.
            yield temporary_path
    except OSError as error:
        raise SentmillError(f"Cannot write {path}: {error.strerror or error}. {hint}") from error


def _record_delivery(workspace: Workspace, job: Job, delivery: Delivery) -> None:
    """Record `delivery` in the ledger.

    The marker file must remain until then: a worker needs it to finish the delivery after a crash.
    """
    workspace.ledger.jobs.record_delivery(job.id, delivery.checksum, delivery.metrics)


def ensure_delivered(workspace: Workspace, job: Job) -> None:
    """Deliver the output from the client if needed. Raise `SentmillError` if it is unreachable or modified."""
    assert job.destination
    path, remote = job.destination.path, job.destination.remote
    if job.delivered is None:
        if not can_reach_destination(job, as_client=True):
            raise SentmillError(f"This host cannot see {path}. {format_fetch_hint(job)}")
        _record_delivery(workspace, job, deliver_output(workspace, job, job.destination))
    elif (
        is_remote_output_modified(remote, job.delivered) if remote else not matches_checksum(Path(path), job.delivered)
    ):
        raise SentmillError(f"{path} was written, but has since been changed or removed. {format_fetch_hint(job)}")


def fetch_results(
    workspace: Workspace, job: Job, output: Path | Location | None, overwrite: bool, raw_cells: bool = False
) -> Delivery:
    """Write the results to `output`, or else to the job's own destination."""
    if not job.destination:
        raise InputError(f"Job {job.id} writes no file. See `sentmill jobs show {job.id}`.")
    if output is None and not can_reach_destination(job, as_client=True):
        raise InputError(f"Job {job.id} was submitted on {job.destination.host}. Name a file here with -o.")
    remote = job.destination.remote
    target = output or (get_location(remote) if remote else Path(job.destination.path))
    if output is None and isinstance(target, Location) and target.is_stream:
        raise InputError(f"Job {job.id} was submitted with -o -. Pass that again, or name a file with -o.")
    if output is None and not overwrite and (job.destination.overwrite or remote) and not job.delivered:
        destination = job.destination  # The submission's --overwrite covers only the data that it recorded.
    elif isinstance(target, Location):
        destination = check_remote_destination(workspace, target, overwrite)
        require_not_input(destination, job.sources)
    else:
        destination = check_destination(target, overwrite)
        destination.name = destination.name if output else job.destination.name
        _require_inputs_preserved(job, target)
    companion = _choose_fetched_companion(workspace, job, output)
    delivery = deliver_output(workspace, job, replace(destination, raw_cells=raw_cells, companion=companion))
    if delivery.path == job.destination.path:
        _record_delivery(workspace, job, delivery)
    clean_up_destination(job)
    return delivery


def _choose_fetched_companion(workspace: Workspace, job: Job, output: Path | Location | None) -> Destination | None:
    """Return the job's companion, moved beside `output` if that is given, or None if another file is there.

    The user may have edited that file, so the --overwrite of a fetch does not cover it.
    """
    if not job.destination or not (companion := job.destination.companion) or isinstance(output, Location):
        return None
    if output is None:
        return companion if is_replaceable(workspace, job, companion) else None
    path = output.with_name(companion.name)
    return None if path == output or os.path.lexists(path) else check_destination(path, overwrite=False)


def _require_inputs_preserved(job: Job, output: Path) -> None:
    """Raise `InputError` if `output` is an input of `job` and holds data that the job's results do not."""
    require_lossless(output, job.sources, job.spec.get("skip_rows"))
    table = find_same_file(output, map(Path, job.sources.tables))
    is_own_output = table and job.delivered and matches_checksum(table, job.delivered)
    if table and not is_own_output and is_modified(table, job.sources.fingerprints):
        raise InputError(
            f"{output} is the input of job {job.id} and has changed since the job read it, "
            "so the changes would be lost. Choose another name with -o."
        )
    if not is_own_output:
        require_rewritable(output, job.sources, job.spec)


def clean_up_destination(job: Job) -> None:
    """Remove the marker file, and the temporary files of killed attempts."""
    for destination in _list_local_destinations(job):
        with suppress(OSError):
            if destination.marker_path:
                Path(destination.marker_path).unlink(missing_ok=True)
            for temporary_path in Path(destination.path).parent.glob(f".{_get_temporary_label(job)}-*.part"):
                with suppress(OSError), temporary_path.open("rb") as lock:
                    fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    temporary_path.unlink()


def _get_temporary_label(job: Job) -> str:
    return f"sentmill-{job.id}"
