"""Select the rows of a caller's table that a job's output shows."""

import numpy as np

from sentmill.jobs.corpus.results import ROW
from sentmill.jobs.corpus.stored import open_stored_results
from sentmill.jobs.corpus.workflow import CorpusWorkflow
from sentmill.jobs.registry import get_workflow
from sentmill.storage.workspace import Workspace
from sentmill.tables import TableAdapter


def select_output_rows(workspace: Workspace, job_id: str, table: TableAdapter) -> TableAdapter:
    """Return `table` with one row for each output row. A corpus job may drop, repeat and reorder its input rows."""
    job = workspace.ledger.jobs.get(job_id)
    if not isinstance(get_workflow(job.kind), CorpusWorkflow):
        return table
    with open_stored_results(workspace, job) as stored:
        assert stored
        rows = stored.table[ROW].to_numpy()
        return table if np.array_equal(rows, np.arange(table.row_count)) else table.take_rows(rows)
