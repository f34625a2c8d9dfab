"""Hashes of the rows that a model and its ancestors were trained on.

They are stored under the model's prefix, so they are removed with it, but are not among its exported artifacts.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

from msgspec.structs import replace

from sentmill.jobs.models.hash_files import read_hashes, write_hashes
from sentmill.jobs.models.references import compute_model_digest
from sentmill.storage.payloads import ExistingModel, ModelFiles
from sentmill.storage.workspace import Workspace


@dataclass
class RowHashes:
    # Rows whose labels were fitted.
    fitted: set[bytes] = field(default_factory=set)
    # Other rows that affected the model: validation rows, and the unlabeled rows of a distillation or of self-training.
    seen: set[bytes] = field(default_factory=set)
    # The rows of `seen` that never had a label.
    unlabeled: set[bytes] = field(default_factory=set)

    @property
    def labeled(self) -> set[bytes]:
        return self.fitted | (self.seen - self.unlabeled)

    def add(self, hashes: set[bytes], has_labels: bool, is_training_split: bool) -> None:
        self.unlabeled = self.unlabeled - hashes if has_labels else self.unlabeled | (hashes - self.labeled)
        (self.fitted if has_labels and is_training_split else self.seen).update(hashes)


def load_row_hashes(workspace: Workspace, models: Iterable[ExistingModel]) -> RowHashes:
    """Return the union for `models`. They are matched by content, so an exported directory has its hashes too."""
    digests, hashes = {model.digest for model in models}, RowHashes()
    with TemporaryDirectory() as scratch:
        for record in workspace.ledger.models.list_versions():
            if digests & {compute_model_digest(record.files.artifacts), *record.files.export_digests}:
                for name, artifact in record.files.row_hashes.items():
                    getattr(hashes, name).update(read_hashes(workspace.store.get(artifact, Path(scratch))))
    return hashes


def attach_row_hashes(workspace: Workspace, files: ModelFiles, hashes: RowHashes) -> ModelFiles:
    """Store `hashes` beside `files`, a result of `registry.store_model`, and return the extended record."""
    with TemporaryDirectory() as scratch:
        artifacts = {
            name: workspace.store.put(write_hashes(values, Path(scratch, name)), f"{files.prefix}/.rows-{name}")
            for name, values in vars(hashes).items()
            if values
        }
    return replace(files, row_hashes=artifacts)
