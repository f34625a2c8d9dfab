"""Check and write a destination that is a database table, an S3 object or standard output."""

import socket
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from sentmill.jobs.core.workflow import Delivery
from sentmill.jobs.data.destinations import get_location
from sentmill.jobs.registry import get_workflow
from sentmill.storage.errors import InputError
from sentmill.storage.ledger.schema import Job
from sentmill.storage.payloads import Destination, RemoteOutput, Sources
from sentmill.storage.remote.connector import WriteRequest
from sentmill.storage.remote.locations import SQLITE_PREFIX, Location
from sentmill.storage.workspace import Workspace


def check_remote_destination(workspace: Workspace, location: Location, overwrite: bool) -> Destination:
    """Return the destination record for `location`, with the version of the table or object that is there now."""
    ledger_path = workspace.settings.database_path
    if ledger_path and location.url == f"{SQLITE_PREFIX}{ledger_path.resolve()}":
        raise InputError(f"{ledger_path} is Sentmill's own database. Choose another file for -o.")
    connector = location.create_connector()
    state = connector.get_output_state()
    if state.version is not None and not overwrite:
        raise InputError(f"{location.label} already exists. Pass --overwrite to replace it, or choose another name.")
    connector.check_writable()
    remote = RemoteOutput(location.url, state.server, state.identifier, location.table, location.format, state.version)
    return Destination(format_output_name(location), location.file_name, overwrite, socket.gethostname(), remote=remote)


def format_output_name(location: Location) -> str:
    return "standard output" if location.is_stream else location.label


def require_not_input(destination: Destination, sources: Sources) -> None:
    if destination.remote and destination.remote.identifier in sources.identifiers:
        raise InputError(f"The job reads {destination.path}, so its output cannot replace it. Choose another name.")


def deliver_remote_output(
    workspace: Workspace, job: Job, destination: Destination, check: Callable[[], None]
) -> Delivery:
    """Write the job's results to `destination`. If `check` raises, nothing is replaced."""
    assert destination.remote
    remote, connector = destination.remote, get_location(destination.remote).create_connector()

    def check_replaced(version: str | None) -> None:
        if version not in (None, remote.replaced_version):
            raise InputError(f"{destination.path} was created or changed after the command was given. It was kept.")

    def before_commit(version: str) -> None:
        check()
        if job.destination and remote == job.destination.remote:
            pending = replace(job.destination, remote=replace(remote, pending_version=version))
            workspace.ledger.jobs.update(job.id, destination=pending)

    state = connector.get_output_state()
    if state.server != remote.server:
        raise InputError(f"{destination.path} is not on the same server here as it was for the submitter.")
    if state.version and state.version == remote.pending_version:
        return Delivery(destination.path, state.version)
    with get_workflow(job.kind).open_results(workspace, job, destination, check) as results:
        written = connector.write(WriteRequest(results, job.sources.column_types, check_replaced, before_commit))
    return Delivery(destination.path, written.checksum, written.escaped_cell_count)


def is_remote_output_modified(remote: RemoteOutput, version: str) -> bool:
    """Return whether the output is known to differ from `version`. This process may lack the credentials to tell."""
    location = get_location(remote)
    with suppress(InputError):
        state = location.create_connector().get_output_state()
        return not location.is_stream and state.server == remote.server and state.version != version
    return False
