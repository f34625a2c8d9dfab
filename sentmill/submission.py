"""Submit a job of any kind, for the API functions and for the command line."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from sentmill.arguments import CallArguments
from sentmill.client import open_client, validate_pool
from sentmill.errors import JobError, JobInterruptedError, JobTimeoutError, RejectedRowsError
from sentmill.job import Job
from sentmill.jobs.lifecycle import transitions
from sentmill.jobs.registry import get_spec_class
from sentmill.options import JobOptions
from sentmill.paths import convert_location
from sentmill.progress import open_progress
from sentmill.remote import RemoteInputs, list_location_options, parse_output
from sentmill.storage.errors import InputError, SentmillError
from sentmill.storage.ledger.jobs import UnknownJobError
from sentmill.storage.ledger.schema import JobState, Priority
from sentmill.storage.remote.locations import Location
from sentmill.table_files import TableFiles
from sentmill.table_rows import select_output_rows
from sentmill.workers.client.job_client import Submission
from sentmill.workspaces import get_workspace

_MAX_KEY_LENGTH = 200
_RESULT_FILE = "result.parquet"
_RESULT_BATCH_ROWS = 2048


def prepare_submission(
    kind: str,
    values: Mapping[str, Any],
    inputs: Sequence[str | Path],
    output: str | Path | None,
    overwrite: bool,
    pool: str | None,
    key: str | None,
    detach: bool,
    priority: str | None = None,
    after: Job | str | Iterable[Job | str] | None = None,
) -> AbstractContextManager[Submission]:
    """Validate the options; None in `values` selects the default. Entering the result copies the remote inputs."""
    values = {name: value for name, value in values.items() if value is not None}
    target = parse_output(output, values.get("output_table"), values.get("output_format"))
    if isinstance(target, Location) and target.is_stream and (detach or key):
        raise InputError(
            "Only a command that runs its own job can write to -. Omit --detach and --key, or name a file."
        )
    remote_inputs = RemoteInputs(get_spec_class(kind), inputs, values)
    spec = get_spec_class(kind).parse(remote_inputs.values)
    if key is not None and not (
        isinstance(key, str) and key.strip() and key.isprintable() and len(key) <= _MAX_KEY_LENGTH
    ):
        raise InputError(f"--key needs a name of 1 to {_MAX_KEY_LENGTH} printable characters.")
    validate_pool(pool)
    required_pool = spec.get_required_pool()
    if pool and required_pool and pool != required_pool:
        raise InputError(f"The other options need the {required_pool} pool. Leave --pool {pool} out.")
    pools = [selected_pool] if (selected_pool := pool or required_pool) else spec.default_pools
    if priority is not None and priority not in list(Priority):
        raise InputError(f"`priority` cannot be {priority!r}. Pass one of {', '.join(Priority)}.")
    submission = Submission(
        kind,
        spec,
        remote_inputs.paths,
        target,
        overwrite,
        pools,
        key,
        None,
        priority or Priority.NORMAL,
        _list_job_ids(after),
    )
    return nullcontext(submission) if remote_inputs.is_empty else _open_snapshots(submission, remote_inputs)


def _list_job_ids(jobs: Job | str | Iterable[Job | str] | None) -> list[str]:
    if jobs is None:
        return []
    items = jobs if isinstance(jobs, Iterable) and not isinstance(jobs, str) else [jobs]
    return list(dict.fromkeys(job.id if isinstance(job, Job) else str(job) for job in items))


@contextmanager
def _open_snapshots(submission: Submission, inputs: RemoteInputs) -> Iterator[Submission]:
    workspace = get_workspace()
    # Before a long download. With a key, the output may be that of the job to join.
    if submission.output and not submission.key:
        transitions.check_output(workspace, submission.output, submission.overwrite)
    with inputs.open_snapshots(workspace, submission.key):
        spec = submission.spec.parse(inputs.values)
        yield replace(submission, spec=spec, inputs=inputs.paths, snapshots=inputs.snapshots)


def run_job(kind: str, data: Any, options: Mapping[str, Any]) -> Any:
    """Return the `Job`, or for a scoring call without `output`, `data` with the added columns."""
    return _Call(kind, options).run(data)


class _Call:
    def __init__(self, kind: str, options: Mapping[str, Any]) -> None:
        self._kind = kind
        self._spec_type = get_spec_class(kind)
        writes_output = self._spec_type.writes_output
        call_keywords = {*JobOptions.__annotations__, *(("output", "overwrite") if writes_output else ())}
        value_keywords = {*self._spec_type.model_fields, *list_location_options(self._spec_type)}
        if unexpected := sorted(options.keys() - call_keywords - value_keywords):
            raise TypeError(f"`{kind}` got an unexpected keyword argument {unexpected[0]!r}")
        self._options = options
        self._values = {name: value for name, value in options.items() if name not in call_keywords}
        self._returns_table = writes_output and not self._spec_type.is_output_optional and options.get("output") is None
        if self._returns_table and options.get("detach"):
            raise InputError("A detached job cannot return a table. Pass `output`, or omit `detach`.")
        self._workspace = get_workspace()
        self._files = TableFiles(self._workspace)
        self._job_id: str | None = None

    def run(self, data: Any) -> Any:
        arguments = CallArguments(self._spec_type, data, self._values, self._files, self._returns_table)
        is_resumable = False
        try:
            arguments.write_files(self._options.get("key"))
            self._submit_job(arguments)
            assert self._job_id
            return self._read_result(arguments) if self._returns_table else Job(self._job_id, self._workspace.settings)
        except (KeyboardInterrupt, SystemExit, JobTimeoutError, JobInterruptedError):
            is_resumable = True
            raise
        except SentmillError as error:
            error.args = (self._files.replace_paths(str(error)),)
            if self._returns_table and isinstance(error, RejectedRowsError):
                error.result = self._read_result(arguments)
                error.add_note("The `result` attribute of this exception holds the table.")
            elif self._returns_table and isinstance(error, JobError):
                error.add_note("The job was removed with its copy of the table. Repeat the call to run it again.")
            raise
        finally:
            self._clean_up(is_resumable)

    def _submit_job(self, arguments: CallArguments) -> None:
        options = self._options
        output = None if options.get("output") is None else convert_location(options["output"])
        overwrite, detach = bool(options.get("overwrite")), bool(options.get("detach"))
        if self._returns_table:
            output, overwrite = Path(arguments.inputs[0]).with_name(_RESULT_FILE), True
        pool, key, priority, after = map(options.get, ("pool", "key", "priority", "after"))
        prepared = prepare_submission(
            self._kind, arguments.values, arguments.inputs, output, overwrite, pool, key, detach, priority, after
        )
        with (
            open_progress(options.get("progress") is not False, announce_job=not self._returns_table) as observer,
            open_client(self._workspace, observer, options.get("timeout"), keep_warm=True) as client,
            prepared as submission,
        ):
            try:
                client.submit(submission, detach)
            finally:
                self._job_id = client.job_id

    def _read_result(self, arguments: CallArguments) -> Any:
        assert arguments.table and self._job_id
        with pq.ParquetFile(Path(arguments.inputs[0]).with_name(_RESULT_FILE), pre_buffer=False) as file:
            added_names = [name for name in file.schema_arrow.names if name not in arguments.written_columns]
            # Small batches decode vectors faster than one read does.
            batches = file.iter_batches(_RESULT_BATCH_ROWS, columns=added_names)
            results = pa.Table.from_batches(batches, pa.schema(map(file.schema_arrow.field, added_names)))
        return select_output_rows(self._workspace, self._job_id, arguments.table).append_results(results)

    def _clean_up(self, is_resumable: bool) -> None:
        """Remove the temporary files, and an in-memory call's job, unless resuming the job needs them."""
        if self._files.directory is None:
            return
        with suppress(UnknownJobError):
            job = self._workspace.ledger.jobs.get(self._job_id or "")
            if is_resumable if self._returns_table else job.state == JobState.STAGING:
                return
            if self._returns_table and not job.spec.get("reuse"):  # A later call reuses the stored results.
                transitions.remove_job(self._workspace, job)
        self._files.remove_files()
