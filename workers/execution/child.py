"""The child process, in which all model code runs. It serves its supervisor's requests and exits with it."""

import fcntl
import os
import signal
import sys
import threading
import traceback
from functools import partial
from multiprocessing.connection import Connection
from pkgutil import resolve_name
from queue import SimpleQueue

from sentmill.jobs.core.progress import BatchTooLargeError, ProgressReporter
from sentmill.jobs.inference.device import Device
from sentmill.storage.errors import SentmillError, summarize_error
from sentmill.storage.gc_tuning import raise_gc_threshold
from sentmill.storage.records import from_json
from sentmill.storage.tables.arrow_init import initialize_arrow_without_pandas
from sentmill.workers.execution.messages import Call, CheckpointRequest, Failure, Result, receive_message, send_message


def serve(connection: Connection, device: Device) -> None:
    send = partial(send_message, connection)
    progress = ProgressReporter(send)
    requests: SimpleQueue[Call] = SimpleQueue()
    threading.Thread(target=_receive_messages, args=(connection, requests, progress), daemon=True).start()
    initialize_arrow_without_pandas()
    # Preload what most requests need, while the supervisor is still busy with the ledger.
    resolve_name("sentmill.jobs.scoring.entrypoints")
    if device.is_gpu:
        resolve_name("sentmill.jobs.inference.torch.runtime")
    while True:
        call = requests.get()
        try:
            function = resolve_name(call.function)
            send(Result(function(from_json(call.request, function.declaration.request_type), device, progress)))
        except SentmillError as error:
            send(Failure(str(error)))
        except BatchTooLargeError as error:
            send(Failure(batch_size=error.rows))
        except Exception as error:
            send(Failure(f"{type(error).__name__}: {summarize_error(error)}", traceback.format_exc()))


def _receive_messages(connection: Connection, requests: SimpleQueue[Call], progress: ProgressReporter) -> None:
    try:
        while True:
            message = receive_message(connection, Call | CheckpointRequest)
            if isinstance(message, CheckpointRequest):
                progress.checkpoint_requested.set()
            else:
                requests.put(message)
    finally:
        os._exit(0)  # The supervisor has exited, so no further result could be recorded.


def _detach_from_terminal_signals() -> None:
    # systemd and Slurm send SIGTERM to every process of a worker, whose training has yet to save a checkpoint.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    # Linux kills this process when its stdin closes, even if a hung library never lets the listening thread run.
    if sys.platform == "linux":
        fcntl.fcntl(sys.stdin, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(sys.stdin, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(sys.stdin, fcntl.F_SETFL, os.O_ASYNC)


if __name__ == "__main__":
    _detach_from_terminal_signals()
    raise_gc_threshold()
    serve(Connection(int(sys.argv[1])), Device(sys.argv[2], int(sys.argv[3])))
