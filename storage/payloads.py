"""The records in the ledger's JSON columns. `field(name=...)` gives the stored key, which must never change."""

from typing import TypeAlias

from msgspec import UNSET, UnsetType, field

from sentmill.storage.records import Json, Record


class Artifact(Record):
    """A file in the store, with one digest under the name of its algorithm."""

    key: str
    sha256: str = ""
    xxh3_128: str = ""


class ModelFiles(Record):
    """A registered model's files, all under `prefix` in the store."""

    prefix: str = field(name="folder")
    artifacts: dict[str, Artifact]
    # By the name of a `RowHashes` field.
    row_hashes: dict[str, Artifact] = field(default_factory=dict)
    # The digests of exports whose files were converted.
    export_digests: list[str] = field(default_factory=list)


class NetworkSignature(Record):
    kind: str
    config: Json


class ModelSignature(Record):
    """The part of a model's config that determines which jobs accept it. It is known before the model exists."""

    network: NetworkSignature
    settings: Json
    pooling: tuple[str, ...]
    metadata: Json = field(name="trained")


class _ModelReference(Record, tag_field="source", kw_only=True):
    name: str
    # The alias of `name` that the user gave. A waiting job resolves it again when it starts.
    alias: str | None = None
    # The ancestors of a registered model, nearest first.
    parents: list[str] = field(default_factory=list)
    # The job's other models, by role.
    others: "dict[str, ModelReference]" = field(default_factory=dict)


class RegisteredModel(_ModelReference, tag="registry", kw_only=True):
    version: int
    # Identifies the content of the files.
    digest: str
    files: dict[str, Artifact] = field(default_factory=dict)


class DirectoryModel(_ModelReference, tag="folder", kw_only=True):
    """`name` is a directory on the submitter's host. Workers read the copy in the job's plan."""

    version: str
    digest: str


class HubModel(_ModelReference, tag="hub", kw_only=True):
    version: str
    digest: str


class Upstream(Record):
    job_id: str = field(name="job")
    signature: ModelSignature = field(name="outline")


class AwaitedModel(_ModelReference, tag="awaited", kw_only=True):
    """A model that another job has yet to produce."""

    upstream: Upstream = field(name="awaits")


ExistingModel: TypeAlias = RegisteredModel | DirectoryModel | HubModel
ModelReference: TypeAlias = ExistingModel | AwaitedModel


class Sources(Record):
    """The user's files, as they were at submission."""

    # Each table's absolute path, mapped to its name as the user gave it.
    tables: dict[str, str]
    # The size and modification time of every file that staging reads.
    fingerprints: dict[str, list[int]]
    has_source_column: bool = field(default=False, name="several")
    added_column_count: int | None = None
    # The text columns and the label column of labeled rows.
    columns: tuple[list[str], str] = ([], "")
    # The spec's fields that the user did not set.
    default_options: list[str] = field(default_factory=list)
    # The values that `Workflow.check` chose from the input, for options that the submitter left out.
    chosen_options: Json = field(default_factory=dict)
    # The URL of each of `tables` that is a snapshot of a remote input.
    urls: dict[str, str] = field(default_factory=dict)
    # Those of the snapshots: see `Snapshot`.
    identifiers: list[str] = field(default_factory=list)
    column_types: dict[str, dict[str, str]] = field(default_factory=dict)


class FileIdentity(Record):
    size: int
    mtime_ns: int
    inode: int


class RemoteOutput(Record):
    """A `Location`, and its `OutputState` at submission."""

    url: str
    server: str
    identifier: str
    table: str | None = None
    format: str | None = None
    replaced_version: str | None = None
    # Recorded before each commit, so that a later attempt recognizes an output whose delivery was not recorded.
    pending_version: str | None = None


class Destination(Record):
    # For a remote output, its name in messages.
    path: str
    # The file name as the user gave it, which determines the format.
    name: str
    overwrite: bool
    host: str
    # The file that `overwrite` applies to, if one existed. UNSET in jobs of earlier releases.
    replaces: FileIdentity | UnsetType | None = UNSET
    # An unguessable file beside the output. A worker that finds it shares the submitter's directory.
    marker_path: str | None = field(default=None, name="proof")
    raw_cells: bool = False
    remote: RemoteOutput | None = None
    # A second, local file that is delivered with the output.
    companion: "Destination | None" = None


class StagedModel(Record):
    files: dict[str, Artifact]


class Plan(Record, kw_only=True):
    """What a job's steps share. A workflow subclasses it to add its own fields."""

    # Fetched for every step.
    files: dict[str, Artifact] = field(default_factory=dict)
    # The copy of each `DirectoryModel`, by role.
    models: dict[str, StagedModel] = field(default_factory=dict)
    staged_prefix: str | None = field(default=None, name="staged_in")
    text_columns: list[str] = field(default_factory=list)
    label_column: str | None = None
    # Of the model that the job will produce.
    signature: ModelSignature | None = field(default=None, name="outline")
    # The NAME:VERSION of that model, once it is registered.
    registered_model: str | None = field(default=None, name="produced")


class RowCounts(Record, omit_defaults=False):
    scored: int = 0
    rejected: int = 0
    truncated: int = 0
    # The scored rows whose results came from another job. UNSET without --reuse.
    reused: int | UnsetType = UNSET


class StepOutput(Record):
    """A finished step's result, or the state from which its next attempt continues."""

    counts: RowCounts = field(default_factory=RowCounts)
    result: Artifact | None = None
    engine: str | None = None
    first_error: str | None = None
    model_seconds: float = 0.0
    # The rows that a draft scored instead of the full model.
    drafted_count: int = 0
    # By the name of the file and the row's index, the reason for each row that crashes the child process.
    fatal_rows: dict[str, dict[str, str]] = field(default_factory=dict, name="fatal")
    checkpoint: Artifact | None = None
    checkpoint_step: int = field(default=0, name="step")


class Progress(Record):
    fraction: float = field(default=0.0, name="share")
    # The training loop's position. `steps` is 0 outside the loop.
    step: int = 0
    steps: int = 0
    loss: float = 0.0
