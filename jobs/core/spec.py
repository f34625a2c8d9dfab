"""The base class of job parameters, which define both the command-line options and the ledger record."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from sentmill.storage.errors import InputError


def _parse_fraction(value: float | str) -> float:
    try:
        fraction = float(value[:-1]) / 100 if isinstance(value, str) and value.endswith("%") else float(value)
    except ValueError:
        fraction = -1
    if not 0 <= fraction <= 1:
        raise ValueError("give a fraction of the rows, such as 0.1 or 10%")
    return fraction


Fraction = Annotated[float, BeforeValidator(_parse_fraction)]


class JobSpec(BaseModel):
    """A field with a description becomes an option; one without becomes an argument."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)
    # The metavar of the input files in --help; None if the command takes none.
    inputs_metavar: ClassVar[str | None] = "INPUT..."
    # The arguments that follow the input files.
    trailing_arguments: ClassVar[tuple[str, ...]] = ()
    # Whether the command takes -o.
    writes_output: ClassVar[bool] = False
    # With `writes_output`: whether -o may be omitted.
    is_output_optional: ClassVar[bool] = False
    # The pools used without --pool, in order of preference.
    default_pools: ClassVar[list[str]] = ["gpu", "cpu"]

    def get_required_pool(self) -> str | None:
        return None

    def check_model(self, model_config: Any) -> None:
        """Raise `InputError` if the options do not fit the job's model, which `model_config` describes."""

    def get_companion_path(self) -> Path | None:
        """Return the path of a second file that the job writes besides -o, with `Workflow.write_companion`."""
        return None

    @classmethod
    def parse(cls, values: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as validation_error:
            error = validation_error.errors()[0]
            message = error["msg"].removeprefix("Value error, ").replace("Input should", "it should")
            if error["loc"]:
                message = f"--{str(error['loc'][0]).replace('_', '-')} cannot be {error['input']!r}: {message}."
            raise InputError(message) from None
