"""Find the jobs whose results can be reused, and read those results with their texts."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sentmill.jobs.core.workflow import get_job_prefix
from sentmill.jobs.data import shards
from sentmill.jobs.scoring.isolation import ScoringContext
from sentmill.jobs.scoring.reuse.hashes import HASH_TYPE, hash_texts
from sentmill.jobs.scoring.reuse.parameters import describe_models, describe_parameters
from sentmill.jobs.scoring.staging import list_shard_steps
from sentmill.storage.errors import DamagedFileError, InputError
from sentmill.storage.files import XXH3, compute_checksum
from sentmill.storage.ledger.jobs import UnknownJobError
from sentmill.storage.ledger.schema import Job, StepState
from sentmill.storage.payloads import Artifact
from sentmill.storage.records import Json, from_json
from sentmill.storage.tables.cells import convert_to_text
from sentmill.storage.tables.fields import FieldPath, extract_field, join_texts

# The file is damaged, was removed with its job, or is private to another user of a shared store.
_UNAVAILABLE_ERRORS = (DamagedFileError, FileNotFoundError, PermissionError)


@dataclass(frozen=True)
class SourceShard:
    # By row, with 0 for a rejected row.
    hashes: NDArray[np.uint64]
    # Returns the texts and the added columns, or None if the shard is unavailable.
    read_results: Callable[[], pa.Table | None]


def iterate_source_shards(context: ScoringContext) -> Iterator[SourceShard]:
    """Yield the finished shards of all other jobs with the same models and parameters, newest job first."""
    models = describe_models(context.job)
    for job in context.workspace.ledger.jobs.list_newest():
        if (
            job.id != context.job.id
            and describe_models(job) == models
            and _get_parameters(context, job) == context.plan.result_parameters
        ):
            yield from _SourceJob(context, job).iterate_shards()


def _get_parameters(context: ScoringContext, job: Job) -> Json | None:
    if "result_parameters" in job.plan_json:
        return dict(job.plan_json["result_parameters"])
    # Results have version 1 in jobs staged since XXH3 digests. A compound text column cannot be resolved again.
    plan = job.plan
    if (
        job.kind == context.job.kind
        and job.sources.added_column_count == context.job.sources.added_column_count
        and plan.files.get("sample", Artifact("")).xxh3_128
        and not {".", "+"} & set("".join(plan.text_columns))
    ):
        with suppress(InputError):
            return describe_parameters(job, context.spec.parse(job.spec), plan.files.get("reference"), version=1)
    return None


class _SourceJob:
    """The first reader of a job's results stores their hashes under its prefix, so that others need not read them."""

    def __init__(self, context: ScoringContext, job: Job) -> None:
        self._context, self._store, self._job_id = context, context.workspace.store, job.id
        plain_fields = [[[name]] for name in job.plan.text_columns]
        self._text_fields = from_json(job.plan_json.get("text_fields", plain_fields), list[list[FieldPath]])
        self._results = [
            (step.output.result, step.rows)
            for step in list_shard_steps(context.workspace, job)
            if step.state == StepState.DONE and step.output.result and step.rows
        ]
        # An index is named by the results that it covers, followed by its own checksum.
        result_keys = "\n".join(result.key for result, _ in self._results)
        self._index_directory = f"{get_job_prefix(job.id)}/index"
        self._index_prefix = f"{self._index_directory}/{hashlib.sha256(result_keys.encode()).hexdigest()[:32]}-"

    def iterate_shards(self) -> Iterator[SourceShard]:
        if not self._results:
            return
        with TemporaryDirectory(dir=self._context.scratch) as scratch:
            try:
                index = self._fetch_index(Path(scratch)).open("rb")
            except _UNAVAILABLE_ERRORS:
                yield from self._build_index(Path(scratch, "index"))
                return
            with index:
                for result, row_count in self._results:
                    hashes = np.frombuffer(index.read(row_count * HASH_TYPE.itemsize), HASH_TYPE)
                    yield SourceShard(hashes, partial(self._read_results, result))

    def _fetch_index(self, scratch: Path) -> Path:
        for key in self._store.list_keys(self._index_directory):
            if key.startswith(self._index_prefix):
                return self._store.get(Artifact(key, xxh3_128=key.removeprefix(self._index_prefix)), scratch)
        raise FileNotFoundError(self._index_prefix)

    def _build_index(self, path: Path) -> Iterator[SourceShard]:
        is_complete = True
        with path.open("wb") as index:
            for result, _ in self._results:
                read_results = cache(partial(self._read_results, result))
                if (table := read_results()) is None:
                    is_complete = False
                    continue
                index.write((hashes := hash_texts(table)).data)
                yield SourceShard(hashes, read_results)
        if is_complete:
            with suppress(*_UNAVAILABLE_ERRORS):
                self._store.move_in(path, self._index_prefix + compute_checksum(path, XXH3))
            try:
                self._context.workspace.ledger.jobs.get(self._job_id)
            except UnknownJobError:
                self._store.remove(get_job_prefix(self._job_id))

    def _read_results(self, result: Artifact) -> pa.Table | None:
        try:
            with TemporaryDirectory(dir=self._context.scratch) as scratch:
                table = shards.read_shard(self._store.get(result, Path(scratch)))
        except _UNAVAILABLE_ERRORS:
            return None
        cell_names = shards.list_columns_with_prefix(shards.CELL, table)
        cells = table.select(cell_names).rename_columns([name.removeprefix(shards.CELL) for name in cell_names])
        results = table.drop_columns(shards.list_columns_with_prefix((shards.CELL, shards.SOURCE), table))
        for index, fields in enumerate(self._text_fields):
            results = results.append_column(f"{shards.TEXT}{index}", _extract_texts(cells, fields, len(table)))
        return results


def _extract_texts(cells: pa.Table, fields: Sequence[FieldPath], row_count: int) -> pa.Array:
    return join_texts([convert_to_text(extract_field(cells, field, row_count)) for field in fields])
