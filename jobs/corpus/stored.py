"""Fetch the results of a corpus job's steps from the store."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow as pa

from sentmill.jobs.corpus.payloads import ShardFile
from sentmill.jobs.corpus.rows import Corpus
from sentmill.jobs.data import shards
from sentmill.jobs.scoring.payloads import ScoringPlan
from sentmill.storage.artifacts import Store
from sentmill.storage.errors import DamagedFileError
from sentmill.storage.ledger.schema import Job, Step, StepState
from sentmill.storage.parallel import map_in_threads
from sentmill.storage.records import from_json
from sentmill.storage.workspace import Workspace


class DamagedResultsError(DamagedFileError):
    def __init__(self, errors: dict[int, DamagedFileError]) -> None:
        """`errors` is keyed by step id."""
        super().__init__(str(next(iter(errors.values()))))
        self.step_ids = list(errors)


@dataclass
class StoredResults:
    shards: list[ShardFile]
    # The files of the later steps by step name, in the order of the stages and then of the steps.
    results: dict[str, list[Path]]

    @cached_property
    def corpus(self) -> Corpus:
        return Corpus(self.shards)

    @property
    def last_paths(self) -> list[Path]:
        """The files that `write_results` wrote."""
        return list(self.results.values())[-1]

    @cached_property
    def table(self) -> pa.Table:
        """The added columns of each output row, and `ROW`."""
        return pa.concat_tables(map(shards.read_shard, self.last_paths))


def fetch_results(
    store: Store,
    job: Job,
    steps: Sequence[Step],
    scratch: Path,
    check: Callable[[], None] = lambda: None,
    names: Collection[str] | None = None,
    rows: range | None = None,
) -> StoredResults:
    """Fetch the shards that overlap `rows`, and the results of the other `steps` that have one of `names`.

    None selects all. Raise `DamagedResultsError` for results that are missing or corrupt.
    """
    shard_steps = [step for step in steps if step.name == "shard"]
    first_rows = {
        step.id: first_row
        for step, first_row in zip(
            shard_steps, accumulate((step.rows for step in shard_steps), initial=0), strict=False
        )
        if rows is None or (first_row < rows.stop and first_row + step.rows > rows.start)
    }
    selected = [
        step
        for step in steps
        if step.output.result
        and (step.id in first_rows if step.name == "shard" else names is None or step.name in names)
    ]

    text_fields = next(iter(from_json(job.plan_json, ScoringPlan).text_fields), [])

    def fetch(step: Step) -> Path | DamagedFileError:
        assert step.output.result
        try:
            return store.get(step.output.result, scratch)
        except DamagedFileError as error:
            return error

    stored, errors = StoredResults([], {}), {}
    for step, path in zip(selected, map_in_threads(fetch, selected), strict=True):
        check()
        if isinstance(path, DamagedFileError):
            errors[step.id] = path
        elif step.name == "shard":
            stored.shards.append(ShardFile(path, first_rows[step.id], text_fields))
        else:
            stored.results.setdefault(step.name, []).append(path)
    if errors:
        raise DamagedResultsError(errors)
    return stored


@contextmanager
def open_stored_results(
    workspace: Workspace, job: Job, check: Callable[[], None] = lambda: None
) -> Iterator[StoredResults | None]:
    """Yield all results of `job`, or None if a step before its merge is unfinished."""
    steps = [step for step in workspace.ledger.steps.list_for_job(job.id) if step.name != "merge"]
    is_finished = steps and all(step.state == StepState.DONE for step in steps)
    with TemporaryDirectory() as scratch:
        yield fetch_results(workspace.store, job, steps, Path(scratch), check) if is_finished else None
