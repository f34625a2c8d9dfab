"""Heartbeats for library calls that have no progress callback."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

from sentmill.jobs.core.progress import ProgressReporter

Result = TypeVar("Result")

_INTERVAL_SECONDS = 0.5


def run_with_heartbeats(function: Callable[[], Result], progress: ProgressReporter) -> Result:
    """Return `function()`. It must have an iteration limit and not call `progress`: the watchdog cannot see it hang."""
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(function)
        while wait([future], _INTERVAL_SECONDS).not_done:
            progress.send_heartbeat()
        return future.result()
