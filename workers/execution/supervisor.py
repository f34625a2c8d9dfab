"""Start, call and stop child processes. Each is a fresh interpreter: CUDA and OpenMP break after a fork."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from pathlib import Path
from tempfile import TemporaryFile

from sentmill.jobs.core.calls import ChildFunction, RequestT, ResultT
from sentmill.jobs.core.progress import BatchTooLargeError, ChildCrashError, Event, Heartbeat, Watchdog
from sentmill.jobs.inference.device import Device
from sentmill.storage.errors import SentmillError
from sentmill.storage.records import from_json
from sentmill.storage.settings import Settings
from sentmill.workers.execution.messages import (
    Call,
    CheckpointRequest,
    ChildMessage,
    Failure,
    Result,
    receive_message,
    send_message,
)

_THREAD_COUNT_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "RAYON_NUM_THREADS")
_HUGGING_FACE_ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TRANSFORMERS_VERBOSITY": "error",
}
# Loading and validating a very large model sends no message for much longer than a batch takes.
_LOAD_TIMEOUT_FACTOR = 6


class ChildProcess:
    def __init__(self, device: Device, directory: Path, environment: Mapping[str, str] = {}) -> None:
        self.device = device
        self._directory = directory
        self._environment = (
            _HUGGING_FACE_ENVIRONMENT | dict.fromkeys(_THREAD_COUNT_VARIABLES, str(device.threads)) | {**environment}
        )
        self._running: tuple[subprocess.Popen[bytes], Connection] | None = None
        self._output = TemporaryFile(dir=directory)  # noqa: SIM115  (lives as long as this object)

    def start(self) -> Connection:
        """Start the process unless it is running, and return its connection."""
        if self._running and self._running[0].poll() is None:
            return self._running[1]
        self.stop()
        self._output.seek(0)
        self._output.truncate()
        parent_connection, child_connection = Pipe()
        with child_connection:
            arguments = (child_connection.fileno(), self.device.name, self.device.threads)
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "sentmill.workers.execution.child", *map(str, arguments)],
                pass_fds=[child_connection.fileno()],
                stdin=subprocess.PIPE,  # Never written to. It closes when this process dies, and that ends the child.
                stdout=self._output,
                stderr=self._output,
                cwd=self._directory,
                env={**os.environ, **self._environment},
                start_new_session=True,  # Ctrl-C reaches only the supervisor, which requeues the step.
            )
        self._running = process, parent_connection
        return parent_connection

    def send(self, message: Call | CheckpointRequest) -> None:
        assert self._running
        with suppress(ConnectionError):  # `receive` then reports its exit status.
            send_message(self._running[1], message)

    def receive(self) -> ChildMessage:
        assert self._running
        process, connection = self._running
        try:
            return receive_message(connection, ChildMessage)
        except (EOFError, OSError):
            status = process.wait()
            self._output.seek(max(0, self._output.seek(0, os.SEEK_END) - 4000))
            raise ChildCrashError(_describe_exit_status(status), self._output.read().decode(errors="replace")) from None

    def stop(self) -> None:
        if self._running:
            (process, connection), self._running = self._running, None
            with process:
                process.kill()
            connection.close()

    def close(self) -> None:
        self.stop()
        self._output.close()


def call_children(
    children: Sequence[ChildProcess],
    function: ChildFunction[RequestT, ResultT],
    request: RequestT,
    on_message: Callable[[Event | Heartbeat], None],
    check: Callable[[], None],
    hang_seconds: float = Settings.hang_seconds,
) -> ResultT:
    """Run `function` in each child. Pass the first child's messages to `on_message`, and return its result.

    `check` is called while waiting. If it raises, or any child fails, all are stopped.
    """
    try:
        pending = {child.start(): child for child in children}
        for child in children:
            child.send(Call(function.name, request))
        results = {}
        last_message_time, has_watchdog = time.monotonic(), False
        while pending:
            check()
            ready = wait(list(pending), 0.2)
            timeout = hang_seconds if has_watchdog else hang_seconds * _LOAD_TIMEOUT_FACTOR
            if not ready and time.monotonic() - last_message_time > timeout:
                raise ChildCrashError(f"the child process sent no heartbeat for {timeout:,.0f} s")
            for connection, child in [pair for pair in pending.items() if pair[0] in ready]:
                message = child.receive()
                if isinstance(message, Failure):
                    raise _build_error(message)
                if isinstance(message, Result):
                    results[pending.pop(connection)] = message.value
                elif child is children[0]:
                    if isinstance(message, Watchdog):
                        has_watchdog = message.is_enabled
                    else:
                        on_message(message)
                last_message_time = time.monotonic()
        return from_json(results[children[0]], function.result_type)
    except BaseException:
        for child in children:
            child.stop()
        raise


def _build_error(failure: Failure) -> Exception:
    if failure.traceback:
        return ChildCrashError(failure.message, failure.traceback)
    return BatchTooLargeError(failure.batch_size) if failure.batch_size else SentmillError(failure.message)


def _describe_exit_status(status: int) -> str:
    if status == -signal.SIGKILL:
        return "the child process was killed, perhaps for lack of memory (in training, a lower --batch-size needs less)"
    return f"the child process ended with {f'signal {-status}' if status < 0 else f'status {status}'}"
