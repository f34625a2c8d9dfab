"""Run `sentmill` as a user does: in its own process, from a directory of files."""

import csv
import json
import os
import subprocess
import sys
from contextlib import chdir, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import psutil
import pytest
from click.testing import CliRunner

from sentmill.cli.main import sentmill as command_line
from sentmill.storage.errors import SentmillError
from sentmill.storage.ledger.schema import StepState
from sentmill.storage.settings import Settings
from sentmill.storage.workspace import Workspace
from tests.support import forking
from tests.support.services import wait_until

# Limits the core count that joblib reports, and thereby the threads of a command's child process.
CORE_LIMIT_VARIABLE = "LOKY_MAX_CPU_COUNT"


class Sentmill:
    def __init__(self, directory, shared_cache):
        self.directory = directory / "work"
        self.home = directory / "home"
        self.directory.mkdir()
        self.home.mkdir()
        (self.home / "cache").symlink_to(shared_cache)
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith("SENTMILL_")}
        self.environment |= {"SENTMILL_HOME": str(self.home), "SENTMILL_CONFIG": os.devnull}
        self.program = str(Path(sys.executable).with_name("sentmill"))
        self._started = []

    def use_fresh_interpreters(self):
        """Start later commands and their child processes without the fork servers, and on all cores."""
        self.environment.pop(CORE_LIMIT_VARIABLE, None)
        self.environment.pop(forking.DIRECTORY_VARIABLE, None)

    def __call__(self, *arguments, status=0):
        result = subprocess.run(
            self._build_command(arguments), capture_output=True, text=True, timeout=240, **self._build_process_options()
        )
        assert result.returncode == status, result.stderr
        assert "Traceback" not in result.stderr
        return result

    @contextmanager
    def configure_current_process(self):
        """Make calls of the Python API use this home, config and working directory."""
        with pytest.MonkeyPatch.context() as monkeypatch:
            for name in os.environ.keys() - self.environment.keys():
                monkeypatch.delenv(name)
            for name in ("SENTMILL_HOME", "SENTMILL_CONFIG"):
                monkeypatch.setenv(name, self.environment[name])
            monkeypatch.chdir(self.directory)
            yield

    def run_in_process(self, *arguments, status=0):
        """Run a command that runs no step in this process. Return its stdout, or its error message."""
        with chdir(self.directory), patch.dict(os.environ, self.environment, clear=True):
            result = CliRunner().invoke(command_line, [*map(str, arguments)])
        error = result.exception
        assert (error.exit_status if isinstance(error, SentmillError) else error or 0) == status, (error, result.output)
        return str(error) if error else result.stdout

    def run_json(self, *arguments, status=0):
        return json.loads(self(*arguments, "--json", status=status).stdout)

    def start(self, *arguments, **environment):
        log = self.home / f"started-{len(self._started)}.log"
        with log.open("w") as output:
            process = subprocess.Popen(
                self._build_command(arguments), stdout=output, stderr=output, **self._build_process_options(environment)
            )
        process.log = log
        self._started.append(process)
        return process

    def start_worker(self, *arguments, **environment):
        worker = self.start("worker", "--pool", "cpu", "--cores", "1", *arguments, **environment)
        wait_until(lambda: " ready." in worker.log.read_text())
        return worker

    def stop_all(self):
        for process in self._started:
            if process.poll() is None:
                for member in [psutil.Process(process.pid), *list_child_processes(process)]:
                    subprocess.run(["kill", "-9", str(member.pid)], capture_output=True)
            process.wait()

    def open_workspace(self):
        database = self.environment.get("SENTMILL_DATABASE_URL", f"sqlite:///{self.home / 'ledger.db'}")
        store = self.environment.get("SENTMILL_STORAGE_URL", str(self.home / "store"))
        settings = Settings(self.home, database, store, None, 30, None)
        return Workspace(replace(settings, broker_url=self.environment.get("SENTMILL_BROKER_URL")))

    def wait_for_shards(self, count):
        """Wait until the newest running job has finished `count` shards, and return its id."""
        ledger = self.open_workspace().ledger
        job_id = wait_until(lambda: ledger.jobs.list_newest(states=["running"]))[0].id
        wait_until(lambda: len(ledger.steps.list_for_job(job_id, StepState.DONE)) > count)
        return job_id

    def write(self, name, rows):
        with (self.directory / name).open("w", newline="") as file:
            csv.writer(file).writerows(rows)

    def read(self, name):
        with (self.directory / name).open(newline="") as file:
            return list(csv.DictReader(file))

    def read_lines(self, name):
        return [json.loads(line) for line in (self.directory / name).read_text().splitlines()]

    def _build_command(self, arguments):
        return [self.program, *map(str, arguments)]

    def _build_process_options(self, environment=None):
        return {"cwd": self.directory, "env": self.environment | (environment or {}), "stdin": subprocess.DEVNULL}


def list_child_processes(process, recursive=True):
    """Return the descendants of `process`, including those that a fork server started for it."""
    parent = psutil.Process(process.pid)
    children = parent.children()
    for pid in forking.list_forked_pids(parent.pid):
        with suppress(psutil.NoSuchProcess):
            # Pids are reused, so the process must still be one of a fork server.
            child = psutil.Process(pid)
            if any(argument.endswith("fork_server.py") for argument in child.cmdline()):
                children.append(child)
    for child in list(children) if recursive else ():
        with suppress(psutil.NoSuchProcess):
            children += list_child_processes(child)
    return children


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
