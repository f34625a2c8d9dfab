"""The parameters of every job that reads labeled rows."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer

from sentmill.jobs.core.spec import Fraction, JobSpec
from sentmill.storage.tables.options import ReadOptions

# Absolute, because a resumed job may be staged from another working directory.
UserFile = Annotated[Path | None, AfterValidator(lambda path: path and path.absolute())]
RequiredUserFile = Annotated[Path, AfterValidator(Path.absolute)]
Positive = Annotated[str | None, Field(description="The label that means relevant, unless labels are 0/1 or yes/no.")]
LabelSeparator = Annotated[
    str | None,
    Field(min_length=1, description="What separates a row's several labels, or 'none'. Implies multi-label."),
]
LabelNames = Annotated[UserFile, Field(description="A file that names numeric labels, one to a line.")]


def parse_label_references(value: Any) -> list[str]:
    """Return `value` as a list. Stored specs and model metadata have a string or None for a single label column."""
    return [value] if isinstance(value, str) else list(value or ())


LabelReferences = Annotated[
    list[str],
    BeforeValidator(parse_label_references),
    PlainSerializer(lambda references: references if len(references) > 1 else next(iter(references), None)),
]


class LabeledSpec(ReadOptions, JobSpec):
    text: list[str] = Field([], description="The text column, by name or position; twice for pairs. Default: inferred.")
    label: LabelReferences = Field(
        [],
        description="The label column, by name or position; repeated for one 0/1 column per label. Default: inferred.",
    )
    max_errors: Fraction = Field(0.05, description="The maximum fraction of invalid rows, as 0.05 or 5%.")

    def list_other_inputs(self) -> list[Path]:
        """Return the files that the job reads besides its rows and models."""
        return [value for _, value in self if isinstance(value, Path)]
