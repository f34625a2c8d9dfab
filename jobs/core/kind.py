"""The description of a job kind. It names its code as "module:name", so that listing the kinds imports none of it."""

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sentmill.jobs.core.spec import JobSpec
    from sentmill.jobs.core.workflow import Workflow


@dataclass(frozen=True)
class JobKind:
    # The `JobSpec` and `Workflow` subclasses, relative to `sentmill.jobs`.
    spec: str
    workflow: str
    # A function `(workspace, job, spec_class)` that yields the kind's own sections of the HTML report.
    report: str | None = None
    # The line in `sentmill --help`. A command in a group shows its spec's docstring instead.
    help: str = ""
    # What `Job.rows_read` counts; None if the job reads nothing countable.
    unit: str | None = "rows"
    # How the report names the rows that were not rejected.
    row_verb: str = "scored"

    def load_spec_class(self) -> "type[JobSpec]":
        return load_object(self.spec)

    def load_workflow(self) -> "Workflow[Any, Any]":
        return load_object(self.workflow)(self.load_spec_class())


def load_object(name: str) -> Any:
    """Import `name`, a "module:name" relative to `sentmill.jobs`."""
    return resolve_name(f"sentmill.jobs.{name}")
