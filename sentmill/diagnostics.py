"""The function behind `sentmill doctor`."""

from sentmill.storage.workspace import Workspace
from sentmill.workers.cluster.doctor import CheckResult, run_checks


def run_diagnostics() -> list[CheckResult]:
    """Check the database, store, broker, workers and GPUs. Each result has `part`, `ok` and `detail`."""
    return run_checks(Workspace())  # Not the shared workspace, which raises if the database is unreachable.
