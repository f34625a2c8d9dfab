"""A handle to a job in the ledger."""

from typing import Any, Self

from sentmill.reports import build_job_report
from sentmill.storage.ledger.schema import JobState
from sentmill.storage.settings import Settings
from sentmill.workspaces import get_workspace


class Job:
    """Each property reads the job's current value from the ledger, until the job is done. Instances can be pickled."""

    def __init__(self, job_id: str, settings: Settings, summary: dict[str, Any] | None = None) -> None:
        self.id = job_id
        self._settings = settings
        # The fields as they were last read: all of them, or those of `jobs list`.
        self._fields = summary or self._read_fields()

    @property
    def kind(self) -> str:
        """The command that submitted the job, such as `score topics`."""
        return self._fields["kind"]

    @property
    def state(self) -> str:
        """One of staging, waiting, queued, running, interrupted, undelivered, done, failed and cancelled."""
        return self._get_field("state")

    @property
    def model(self) -> str:
        """The model that the job uses or starts from, with its version."""
        return self._get_field("model")

    @property
    def rows(self) -> dict[str, int]:
        """The row counts `read`, `scored`, `rejected` and `truncated`."""
        return self._get_field("rows")

    @property
    def metrics(self) -> dict[str, Any]:
        return self._get_field("metrics")

    @property
    def outputs(self) -> list[str]:
        """The path that the job has written, or the NAME:VERSION that it has registered."""
        return self._get_field("outputs")

    @property
    def error(self) -> str | None:
        return self._get_field("error")

    def to_dict(self) -> dict[str, Any]:
        """Return the object that `sentmill jobs show --json` prints."""
        self._fields = self._read_fields()
        return dict(self._fields)

    def wait(self, timeout: float | None = None, *, progress: bool = True) -> Self:
        """Block until the job is done and its output is complete. Raise a `JobError` otherwise."""
        # Imported here, so that listing jobs does not load the execution code.
        from sentmill.client import open_client
        from sentmill.progress import open_progress

        with (
            open_progress(progress, announce_job=False) as observer,
            open_client(get_workspace(self._settings), observer, timeout, keep_warm=False) as client,
        ):
            client.watch(self.id)
        self._fields = self._read_fields()
        return self

    def __repr__(self) -> str:
        return f"Job(id={self.id!r}, kind={self.kind!r}, state={self._fields['state']!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Job) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    def _get_field(self, name: str) -> Any:
        if self._fields["state"] != JobState.DONE or name not in self._fields:
            self._fields = self._read_fields()
        return self._fields[name]

    def _read_fields(self) -> dict[str, Any]:
        workspace = get_workspace(self._settings)
        return build_job_report(workspace, workspace.ledger.jobs.get(self.id))
