"""Write the files that control `wiring/sitecustomize.py`."""

import json
import os
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.commands import has_exited


class Controls:
    def __init__(self, sentmill):
        self._directory = sentmill.home / "faults"
        for name in ("failpoints", "processes"):
            (self._directory / name).mkdir(parents=True)
        self.set_delay(0)
        self.set_poison([])
        self.block_step(None)
        paths = [str(Path(__file__).with_name("wiring")), *filter(None, [os.environ.get("PYTHONPATH")])]
        sentmill.environment |= {"FAULT_DIRECTORY": str(self._directory), "PYTHONPATH": os.pathsep.join(paths)}

    def set_delay(self, seconds):
        self._write("delay", str(seconds))

    def set_poison(self, rows):
        """Set the poison rows: pairs of a model input and its effect, "crash" or "hang"."""
        self._write("poison.json", json.dumps(rows))

    def block_step(self, step_id):
        self._write("blocked_step", str(step_id))

    def set_max_batch_rows(self, rows):
        self._write("max_batch_rows", str(rows))

    def arm(self, failpoint):
        (self._directory / "failpoints" / failpoint).touch()

    def disarm(self, failpoint):
        """Return whether `failpoint` was still armed."""
        with suppress(FileNotFoundError):
            (self._directory / "failpoints" / failpoint).unlink()
            return True
        return False

    def is_armed(self, failpoint):
        return (self._directory / "failpoints" / failpoint).exists()

    def list_live_processes(self):
        processes = []
        for path in (self._directory / "processes").iterdir():
            with suppress(psutil.NoSuchProcess):
                process = psutil.Process(int(path.name))
                if not has_exited(process) and process.create_time() < path.stat().st_mtime + 2:  # Ids are reused.
                    processes.append(process)
        return processes

    def _write(self, name, text):
        (self._directory / "temporary").write_text(text)
        (self._directory / "temporary").replace(self._directory / name)
