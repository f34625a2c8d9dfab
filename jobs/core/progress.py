"""Progress messages from a child process to its supervisor."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec.structs import replace

from sentmill.storage.payloads import Progress
from sentmill.storage.records import Json, Record

_PROGRESS_INTERVAL_SECONDS = 0.25


class ChildCrashError(Exception):
    """The child process died, hung or raised an unexpected exception. A retry may succeed."""

    def __init__(self, summary: str, details: str = "") -> None:
        super().__init__(summary)
        self.details = details


class GraphCaptureError(Exception):
    """A training step cannot be captured as a CUDA graph. The child's CUDA state is unusable afterwards."""


class BatchTooLargeError(Exception):
    """The GPU ran out of memory when training at micro-batch size `rows`."""

    def __init__(self, rows: int) -> None:
        self.rows = rows


class Note(Record, tag=True):
    """An entry for the job's log, with an update of its metrics."""

    text: str
    metrics: Json


class CheckpointSaved(Record, tag=True):
    path: Path
    step: int


class RowStarted(Record, tag=True):
    index: int


class Heartbeat(Record, tag=True):
    progress: Progress | None = None


class Watchdog(Record, tag=True):
    is_enabled: bool


Event = Note | CheckpointSaved | RowStarted


class ProgressReporter:
    def __init__(self, send: Callable[[Event | Heartbeat | Watchdog], None]) -> None:
        self._send = send
        self._reported_at = 0.0
        # Set when the process is about to be stopped.
        self.checkpoint_requested = threading.Event()

    def __call__(self, fraction: float, step: int = 0, steps: int = 0, loss: float = 0.0) -> None:
        """Report the completed `fraction` of the work. Reports are rate-limited."""
        self.send_heartbeat(Progress(fraction, step, steps, loss))

    def send_heartbeat(self, progress: Progress | None = None) -> None:
        """Send a rate-limited progress message, so that the supervisor does not time out a long operation."""
        if time.monotonic() - self._reported_at > _PROGRESS_INTERVAL_SECONDS:
            self._reported_at = time.monotonic()
            self._send(Heartbeat(progress))

    def select_range(self, start: float, end: float) -> "ProgressReporter":
        """Return a reporter for a part of the work, whose fractions from 0 to 1 are reported as `start` to `end`."""

        def send(message: Event | Heartbeat | Watchdog) -> None:
            if isinstance(message, Heartbeat) and (progress := message.progress):
                message = Heartbeat(replace(progress, fraction=start + (end - start) * progress.fraction))
            self._send(message)

        reporter = ProgressReporter(send)
        reporter.checkpoint_requested = self.checkpoint_requested
        return reporter

    def send_event(self, event: Event) -> None:
        """Send `event` to the supervisor. Events are not rate-limited."""
        self._send(event)

    @contextmanager
    def enable_watchdog(self) -> Iterator[None]:
        """Shorten the hang timeout, for code that loads no model and reports after every batch."""
        self._send(Watchdog(True))
        yield
        self._send(Watchdog(False))
