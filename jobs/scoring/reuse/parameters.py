"""What must be equal for one job's results to serve another."""

from sentmill.jobs.models.naming import get_models_by_role
from sentmill.jobs.scoring.spec import ScoringSpec
from sentmill.storage.ledger.schema import Job
from sentmill.storage.payloads import Artifact, AwaitedModel, HubModel
from sentmill.storage.records import Json
from sentmill.storage.tables.options import ReadOptions

# Increase this when the same texts, model and parameters give other results than in the last release.
RESULT_VERSION = 1
# Every other field of a spec counts as a parameter. The model is compared by its content.
_IGNORED_FIELDS = {*ReadOptions.model_fields, "text", "model", "max_errors", "shard_rows", "raw_cells", "reuse"}


def describe_parameters(job: Job, spec: ScoringSpec, reference: Artifact | None, version: int = RESULT_VERSION) -> Json:
    """Return all that determines a text's result, except the model."""
    options = spec.model_dump(mode="json", exclude=_IGNORED_FIELDS)
    if reference:  # It holds the content of the files that options name, so their paths do not count.
        paths = job.sources.fingerprints
        options = {name: value for name, value in options.items() if not (isinstance(value, str) and value in paths)}
    return {
        "version": version,
        "scorer": spec.scorer,
        "options": options,
        "reference": reference and reference.xxh3_128,
    }


def describe_models(job: Job) -> dict[str, tuple[str, str] | None]:
    """Return the identity of each of the job's models by role, or None for one that does not exist yet."""
    return {
        role: None
        if isinstance(model, AwaitedModel)
        else (model.name if isinstance(model, HubModel) else "", model.digest)
        for role, model in get_models_by_role(job.model).items()
    }
