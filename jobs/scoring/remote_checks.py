"""Check during staging, before any row is scored, that a remote destination can store the results."""

import pyarrow as pa

from sentmill.jobs.core.workflow import StagingContext
from sentmill.jobs.data import shards
from sentmill.jobs.data.destinations import get_location
from sentmill.jobs.models import references
from sentmill.jobs.scoring.results import map_output_names
from sentmill.jobs.scoring.spec import ScoringSpec


class RemoteOutputCheck:
    def __init__(self, context: StagingContext[ScoringSpec]) -> None:
        remote = context.job.destination.remote if context.job.destination else None
        self._connector = get_location(remote).create_connector() if remote else None
        self._context = context
        self._checked_names: set[str] = set()

    def check_table(self, staged: pa.Table) -> None:
        # A job that is staged again may be resumed without the credentials.
        if not self._connector or self._context.job.plan.staged_prefix:
            return
        names = shards.list_columns_with_prefix((shards.CELL, shards.SOURCE), staged)
        self._connector.check_cells(pa.table({name.removeprefix(shards.CELL): staged[name] for name in names}))
        if not self._checked_names.issuperset(names):
            self._checked_names.update(names)
            model_config = references.load_model_config(self._context.workspace, self._context.job.model)
            names += [*self._context.spec.build_output_schema(model_config).names, shards.TRUNCATED, shards.ERROR]
            self._connector.check_columns(list(map_output_names(names).values()))
