"""Runner liveness: by lock file on this host, and by ledger lease on other hosts."""

import fcntl
from contextlib import suppress
from typing import NamedTuple

from sentmill.storage.workspace import Workspace


class LocalRunners(NamedTuple):
    live_ids: set[str]
    dead_ids: set[str]


def probe_local_runners(workspace: Workspace) -> LocalRunners:
    """Classify the runners of this host and home. The kernel releases a lock exactly when its process exits."""
    runners = LocalRunners(set(), set())
    for path in workspace.run_directory.glob("[!.]*/lock"):
        with suppress(OSError), path.open() as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                runners.live_ids.add(path.parent.name)
            else:
                runners.dead_ids.add(path.parent.name)
    return runners


def find_responsive_runner_ids(workspace: Workspace) -> set[str]:
    """Return the runners with a current lease. Others must not wait for a stopped or starved process to write."""
    return {runner.id for runner in workspace.ledger.runners.list_alive()} - probe_local_runners(workspace).dead_ids


def find_live_runner_ids(workspace: Workspace) -> set[str]:
    """Return the runners whose process exists, including local ones that have not renewed their lease in time."""
    return find_responsive_runner_ids(workspace) | probe_local_runners(workspace).live_ids
