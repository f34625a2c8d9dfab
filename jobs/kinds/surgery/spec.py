from typing import ClassVar

from pydantic import Field

from sentmill.jobs.data.labeled_spec import RequiredUserFile
from sentmill.jobs.training.spec import ModelSpec
from sentmill.storage.tables.options import ReadOptions

# Fitting takes about a second per term for a MiniLM. The cost of blending is negligible.
MAX_FITTED_BY_DEFAULT = 500


class SurgerySpec(ReadOptions, ModelSpec):
    """Teach a model new words or meanings, without training. The result is a new model; MODEL stays as it is."""

    inputs_metavar = None
    default_pools: ClassVar[list[str]] = ["cpu", "gpu"]

    model: str
    # Absolute, because a resumed job may be staged from another working directory.
    edits: RequiredUserFile = Field(
        description="A TOML file of edits, or a glossary: a table of terms and their meanings."
    )
    reuse_slots: bool = Field(False, description="Rename [unusedN] tokens, so that the matrix keeps its size.")
    fit: bool | None = Field(
        None,
        description="Tune each word whose meaning has several tokens, until it embeds like that meaning. "
        f"Default: for a glossary with up to {MAX_FITTED_BY_DEFAULT} such terms.",
    )
