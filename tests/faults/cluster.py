"""Redis, PostgreSQL and two workers, which are restarted when they exit, as by a service manager."""

import os
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress

from sqlalchemy.exc import OperationalError

from tests.faults.controls import Controls
from tests.support import services
from tests.support.commands import list_child_processes


class Cluster(ExitStack):
    def __init__(self, sentmill, rng, lease_seconds):
        super().__init__()
        self.sentmill, self.rng, self.lease_seconds = sentmill, rng, lease_seconds
        self.controls = Controls(sentmill)
        # The store and the workers' homes. Only root can give them a small file system that can really be filled.
        self.disk = sentmill.home / "disk"
        self.can_fill_disk = False
        self.workers = {}

    def __enter__(self):
        self.disk.mkdir()
        mount = ["mount", "-t", "tmpfs", "-o", "size=128m", "tmpfs", self.disk]
        if os.uname().sysname == "Linux" and subprocess.run(mount, capture_output=True).returncode == 0:
            self.can_fill_disk = True
            self.callback(subprocess.run, ["umount", "--lazy", self.disk], check=True)
        self.postgres = self.enter_context(services.Postgres())
        self.redis = services.Redis()
        self.callback(self.redis.stop)
        self.callback(self.sentmill.stop_all)
        self.sentmill.environment |= {
            "SENTMILL_BROKER_URL": self.redis.url,
            "SENTMILL_DATABASE_URL": self.postgres.create_database(),
            "SENTMILL_STORAGE_URL": str(self.disk / "store"),
            "SENTMILL_LEASE_SECONDS": str(self.lease_seconds),
            "SENTMILL_HANG_SECONDS": "12",
        }
        self.workspace = self.sentmill.open_workspace()
        self.ledger = self.workspace.ledger
        for _ in range(2):
            self._start_worker(None)
        return self

    def wait_until(self, condition, timeout=240):
        deadline = time.monotonic() + timeout
        while True:
            with suppress(OperationalError):
                if value := condition():
                    return value
            assert time.monotonic() < deadline, f"the condition is still false after {timeout} s"
            for worker in [worker for worker in self.workers if worker.poll() is not None]:
                # In its old home a worker detects dead runners at once. In a new one, only leases expire.
                self._start_worker(self.rng.choice([self.workers.pop(worker), None]))
            time.sleep(0.1)

    def get_step_worker(self, step):
        return next(
            (worker for worker in self.workers if f"pid {worker.pid}," in step.worker_label and worker.poll() is None),
            None,
        )

    @contextmanager
    def fill_disk(self):
        filler_path = self.disk / "filler"
        with filler_path.open("wb", buffering=0) as file:

            def fill():
                with suppress(OSError):
                    while file.write(bytes(1 << 20)):
                        pass

            yield fill
        filler_path.unlink()

    def list_stray_processes(self):
        """Return the processes that belong to no live worker."""
        live_workers = [worker for worker in self.workers if worker.poll() is None]
        owned_pids = {process.pid for worker in live_workers for process in (worker, *list_child_processes(worker))}
        return [process for process in self.controls.list_live_processes() if process.pid not in owned_pids]

    def stop_workers(self):
        self.wait_until(
            lambda: all(" ready." in worker.log.read_text() and worker.poll() is None for worker in self.workers)
        )
        workers, self.workers = self.workers, {}
        for worker in workers:
            worker.terminate()
        assert [worker.wait(60) for worker in workers] == [0, 0]

    def _start_worker(self, home):
        if home is None:
            home = self.disk / f"home-{time.time_ns()}"
            home.mkdir()
            (home / "cache").symlink_to((self.sentmill.home / "cache").resolve())
        self.workers[self.sentmill.start("worker", "--cores", 1, SENTMILL_HOME=str(home))] = home
