"""Standard input and standard output."""

import os
import shutil
import socket
import sys
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from sentmill.storage.errors import InputError
from sentmill.storage.remote.connector import Connector, OutputState, Snapshot, WriteRequest
from sentmill.storage.tables.writing import WrittenFile


class StreamConnector(Connector):
    def create_snapshot(self, directory: Path) -> Snapshot:
        if not hasattr(sys.stdin, "buffer") or sys.stdin.isatty():
            raise InputError("The input - reads standard input, but nothing is piped to it. Pipe data, or name a file.")
        path = directory / self.location.file_name
        with path.open("wb") as file:
            shutil.copyfileobj(sys.stdin.buffer, file)
        redirected_paths = []
        with suppress(OSError):
            redirected_paths.append(str(Path(f"/dev/fd/{sys.stdin.fileno()}").resolve(strict=True)))
        return Snapshot(path, redirected_paths)

    def get_output_state(self) -> OutputState:
        return OutputState(f"{socket.gethostname()}:{os.getpid()}", self.location.url, None)

    def check_writable(self) -> None:
        if not hasattr(sys.stdout, "buffer"):
            raise InputError("The output - needs a standard output that takes bytes. Name a file.")

    def write(self, request: WriteRequest) -> WrittenFile:
        # Through a file, so that the reader gets nothing if a result is damaged or does not fit the format.
        with TemporaryDirectory() as directory:
            written = request.results.write_file(path := Path(directory, "output"))
            try:
                sys.stdout.flush()
                with path.open("rb") as file:
                    shutil.copyfileobj(file, sys.stdout.buffer)
                sys.stdout.buffer.flush()
            except OSError as error:
                raise InputError(f"Cannot write to standard output: {error.strerror}.") from None
        return written
