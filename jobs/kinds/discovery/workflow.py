from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow as pa

from sentmill.jobs.core.formatting import format_table
from sentmill.jobs.corpus.payloads import Stage
from sentmill.jobs.corpus.stored import fetch_results
from sentmill.jobs.corpus.workflow import CorpusWorkflow
from sentmill.jobs.kinds.discovery.payloads import CLUSTER_STAGE, LABEL_STAGE, read_catalog
from sentmill.jobs.kinds.discovery.spec import DiscoverySpec
from sentmill.storage.ledger.schema import Job
from sentmill.storage.payloads import Destination
from sentmill.storage.tables.formats import get_format, is_gzip
from sentmill.storage.tables.writing import TableStream, write_table
from sentmill.storage.workspace import Workspace

_PRINTED_TOPICS = 20


class DiscoveryWorkflow(CorpusWorkflow[DiscoverySpec]):
    def list_stages(self, spec: DiscoverySpec, row_count: int) -> list[Stage]:
        return [CLUSTER_STAGE, LABEL_STAGE]

    def write_companion(self, workspace: Workspace, job: Job, destination: Destination, path: Path) -> str:
        """Write the `topic, text` rows that `score topics --topics` reads."""
        with open_cluster_file(workspace, job) as cluster_path:
            topics = read_catalog(cluster_path).topics
        table = pa.Table.from_pylist(
            [{"topic": topic.name, "text": text} for topic in topics for text in topic.defining_texts]
        )
        stream = TableStream({name: {pa.string()} for name in table.column_names}, len(table), lambda _: iter([table]))
        name = Path(destination.name)
        format = get_format(name)
        assert format
        return write_table(stream, path, format, is_gzip(name), self.parse_spec(job).raw_cells).checksum

    def format_result(self, job: Job) -> str:
        if not job.destination or job.destination.remote:  # Standard output may hold the rows.
            return ""
        topics = job.metrics["topics"]
        lines = format_table(
            ["TOPIC", "ROWS"], [[topic["name"], f"{topic['rows']:,}"] for topic in topics[:_PRINTED_TOPICS]]
        )
        hidden_count = len(topics) - _PRINTED_TOPICS
        return f"{lines}\n{hidden_count:,} more are in `sentmill jobs report {job.id}`." if hidden_count > 0 else lines

    def format_summary(self, job: Job, duration: str) -> str:
        companion = job.destination and job.destination.companion
        saved_note = f", and saved them to {companion.path}" if companion else ""
        count = len(job.metrics["topics"])
        return f"Found {count:,} topic{'s' * (count > 1)}{saved_note}. {super().format_summary(job, duration)}"


@contextmanager
def open_cluster_file(workspace: Workspace, job: Job) -> Iterator[Path]:
    """Yield the result of the `cluster` step, which must be done."""
    steps = [step for step in workspace.ledger.steps.list_for_job(job.id) if step.name == CLUSTER_STAGE.name]
    with TemporaryDirectory() as scratch:
        yield fetch_results(workspace.store, job, steps, Path(scratch)).results[CLUSTER_STAGE.name][0]
