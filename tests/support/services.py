"""Real Redis and PostgreSQL servers, started from PATH on loopback."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, suppress

import psycopg
import pytest

# No port is returned twice, parallel processes start at different offsets, and all are below the ephemeral range.
_PORTS = iter(range(11000 + os.getpid() % 100 * 200, 32768))


def find_program(name):
    if path := shutil.which(name):
        return path
    return (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not on PATH")


def find_free_port():
    for port in _PORTS:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise RuntimeError("no port is free")


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def wait_until(condition, timeout=240):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"the condition is still false after {timeout} s"
        time.sleep(0.02)
    return value


class Redis:
    def __init__(self, password=None):
        self.port = find_free_port()
        self.url = f"redis://{f':{password}@' if password else ''}127.0.0.1:{self.port}/0"
        self._command = [find_program("redis-server"), "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        self._command += ["--requirepass", password] if password else []
        self.start()

    def start(self):
        self._process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        wait_until(lambda: is_listening(self.port))

    def stop(self):
        self._process.kill()
        self._process.wait()


class Postgres(ExitStack):
    def __enter__(self):
        initdb, self._server = find_program("initdb"), find_program("postgres")
        self.port = find_free_port()
        self._address = f"postgresql://tester@127.0.0.1:{self.port}"
        streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self._process_options = get_postgres_process_options(self) | streams
        options = ("-D", "data", "-U", "tester", "-A", "trust", "-E", "UTF8", "-N")
        subprocess.run([initdb, *options], check=True, **self._process_options)
        self.start()
        self.callback(self.stop)
        return self

    def start(self):
        options = ("-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", "", "-F")
        self._process = subprocess.Popen([self._server, *options], **self._process_options)
        wait_until(self._accepts_connections)

    def stop(self):
        """Stop as in a crash, so that the next start replays the write-ahead log."""
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait()

    def create_database(self):
        name = f"test_{time.time_ns()}"
        with psycopg.connect(f"{self._address}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"{self._address}/{name}"

    def _accepts_connections(self):
        try:
            psycopg.connect(f"{self._address}/postgres").close()
        except psycopg.OperationalError:
            return False
        return True


def get_postgres_process_options(stack):
    """Return `subprocess` options: a user other than root, which PostgreSQL refuses, and a temporary directory."""
    user = "postgres" if os.geteuid() == 0 else None
    directory = stack.enter_context(tempfile.TemporaryDirectory())
    if user:
        shutil.chown(directory, user)
    return {"user": user, "cwd": directory}
