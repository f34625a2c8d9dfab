"""Find the labeled rows that a model has been trained on."""

from collections.abc import Iterable
from pathlib import Path

from sentmill.jobs.data import shards
from sentmill.jobs.data.labeled_spec import LabeledSpec
from sentmill.jobs.data.splitting import hash_row
from sentmill.jobs.scoring.labeled_rows import read_labeled_tables
from sentmill.jobs.scoring.spec import ScoringSpec
from sentmill.storage.files import compute_checksum
from sentmill.storage.ledger.schema import Job
from sentmill.storage.records import Json


def hash_training_files(
    job: Job, spec: LabeledSpec, scoring: type[ScoringSpec], model_metadata: Iterable[Json]
) -> set[bytes]:
    """Hash the rows of the job's files whose checksums are in a model's sentmill.json (`model_metadata`).

    This covers models without stored row hashes, such as an export from another ledger.
    """
    checksums = {digest for metadata in model_metadata for digest in metadata.get("data_sha256", {}).values()}
    paths = [path for path in map(Path, job.sources.tables) if checksums and compute_checksum(path) in checksums]
    tables = (table for table, _ in read_labeled_tables(paths, spec, scoring, job.sources.columns))
    return {
        hash_row(texts) for table in tables for texts in shards.get_inputs(table.filter(table[shards.ERROR].is_null()))
    }
