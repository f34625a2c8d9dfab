"""A deduplication job: after the shard steps, one step to index, parallel ones to compare, and one to group."""

from collections.abc import Sequence
from pathlib import Path

from sentmill.jobs.corpus.payloads import Stage
from sentmill.jobs.corpus.workflow import CorpusWorkflow
from sentmill.jobs.data.destinations import require_distinct
from sentmill.jobs.kinds.deduplication.payloads import COMPARE, DROP, GROUP, INDEX
from sentmill.jobs.kinds.deduplication.spec import DeduplicationSpec
from sentmill.jobs.scoring.language import MULTILINGUAL_ENCODER
from sentmill.jobs.scoring.spec import ScoringSpec
from sentmill.storage.ledger.schema import Job
from sentmill.storage.payloads import Sources
from sentmill.storage.tables.reading import find_tables
from sentmill.storage.workspace import Workspace

_ROWS_PER_STEP = 50_000
# Every step reads all earlier vectors, so their number is bounded.
_MAX_COMPARE_STEPS = 64


class DeduplicationWorkflow(CorpusWorkflow[DeduplicationSpec]):
    def list_stages(self, spec: DeduplicationSpec, row_count: int) -> list[Stage]:
        rows_per_step = max(spec.shard_rows or _ROWS_PER_STEP, -(-row_count // _MAX_COMPARE_STEPS))
        compare = Stage("compare", COMPARE, rows_per_step)
        drop = [Stage("drop", DROP, reads=("group",))] if spec.drop else []
        return [Stage("index", INDEX), compare, Stage("group", GROUP), *drop]

    def list_tables(self, inputs: Sequence[Path], output: Path) -> list[Path]:
        """Keep the order of `inputs`, since it decides which row of a group is kept."""
        tables = (table for path in inputs for table in find_tables([path], exclude=output))
        return list({table.resolve(): table for table in tables}.values())

    def check_overwrite(
        self, workspace: Workspace, spec: ScoringSpec, inputs: Sequence[Path], output: Path, sources: Sources
    ) -> None:
        if isinstance(spec, DeduplicationSpec) and spec.drop:
            require_distinct(output, map(Path, sources.tables), "the job's input, whose duplicates --drop would delete")
        super().check_overwrite(workspace, spec, inputs, output, sources)

    def format_summary(self, job: Job, duration: str) -> str:
        count, verb = job.metrics["duplicates"], "Dropped" if job.spec["drop"] else "Found"
        found = f"{verb} {count:,} duplicate{'s' * (count != 1)}, {job.metrics['exact_duplicates']:,} of them exact."
        if unreadable_count := job.metrics["unreadable_texts"]:
            found += (
                f" The model cannot read {unreadable_count:,} of the distinct texts, so they matched only close"
                f" copies. To find rewordings in other languages, pass --model {MULTILINGUAL_ENCODER}."
            )
        return f"{found} {super().format_summary(job, duration)}"
