import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from sentmill.jobs.core.calls import ChildFunction
from sentmill.jobs.core.progress import ChildCrashError
from sentmill.jobs.inference.device import Device
from sentmill.storage.errors import SentmillError
from sentmill.workers.execution import supervisor
from sentmill.workers.execution.gpus import has_kernels
from sentmill.workers.execution.slots import Slots
from tests.support.commands import has_exited, list_child_processes
from tests.support.services import wait_until

DECLARATION = "from sentmill.jobs.core.calls import ChildFunction\nCALL = ChildFunction('hanging:run', int, int)\n"


@pytest.mark.parametrize("children_per_gpu", [1, 2])
def test_no_gpu_is_acquired_twice_and_multi_gpu_steps_do_not_deadlock(tmp_path, children_per_gpu):
    """Two runners compete, as when two commands share a host."""
    runners = []
    for name in ("one", "two"):
        (tmp_path / name).mkdir()
        runners.append(Slots([Device(f"cuda:{index}", 1) for index in range(3)] * children_per_gpu, tmp_path / name))
    in_use = set()

    def run_step(slots, count):
        acquired_slots = slots.acquire(1, lambda: None)
        try:
            with slots.start_ranks(acquired_slots, count, lambda: None) as ranks:
                names = {child.device.name for child in acquired_slots}
                assert len(ranks) == len(names) == count
                assert not names & in_use
                in_use.update(names)
                time.sleep(0.002)
                in_use.difference_update(names)
        finally:
            slots.release(acquired_slots)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(run_step, runners * 40, [2, 3, 1, 2, 1] * 16, timeout=60))
    with pytest.raises(SentmillError, match="Lower --gpus"):
        run_step(runners[0], 4)


def test_a_runner_shares_a_gpu_among_its_children_but_not_with_another_runner(tmp_path):
    for name in ("one", "two"):
        (tmp_path / name).mkdir()
    first, second = (Slots([Device("cuda:0", 1)] * 2, tmp_path / name) for name in ("one", "two"))

    def raise_if_blocked():
        if second.lacks_gpu:
            second.lacks_gpu = False
            raise TimeoutError

    for acquired in [first.acquire(1, lambda: None) for _ in range(2)]:
        with pytest.raises(TimeoutError):
            second.acquire(1, raise_if_blocked)
        first.release(acquired)
    assert second.acquire(1, raise_if_blocked) == second.children[:1]


@pytest.mark.parametrize(
    ("capability", "expected"),
    [
        ((6, 1), False),
        ((7, 0), False),
        ((7, 5), True),
        ((8, 9), True),
        ((9, 0), True),
        ((10, 3), False),
        ((13, 0), True),
    ],
)
def test_a_gpu_is_usable_only_if_torch_has_kernels_for_it(capability, expected):
    assert has_kernels(["sm_75", "sm_86", "sm_90", "sm_100a", "compute_120"], *capability) == expected


def test_an_unresponsive_child_is_stopped(tmp_path):
    (tmp_path / "hanging.py").write_text(f"{DECLARATION}import time\n@CALL.implement\ndef run(*_): time.sleep(600)")
    child = supervisor.ChildProcess(
        Device("cpu", 1), tmp_path, {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    )
    with pytest.raises(ChildCrashError, match="no heartbeat"):
        supervisor.call_children(
            [child], ChildFunction("hanging:run", int, int), 0, print, lambda: None, hang_seconds=0.2
        )


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can end a process that runs no Python")
def test_a_hung_child_dies_with_its_supervisor(tmp_path):
    # The regular expression takes years, and never lets another thread run.
    (tmp_path / "hanging.py").write_text(
        f"{DECLARATION}import re\n@CALL.implement\ndef run(_, __, progress):\n"
        " progress.send_heartbeat()\n re.match('(a+)+b', 'a' * 99)"
    )
    script = (
        "from pathlib import Path; from sentmill.jobs.inference.device import Device; "
        "from sentmill.workers.execution.supervisor import *; from hanging import CALL;"
        "call_children([ChildProcess(Device('cpu', 1), Path())], CALL, 0, lambda _: "
        "Path('hung').touch(), int, 600)"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, env=environment) as parent:
        try:
            wait_until((tmp_path / "hung").exists)
            [child] = list_child_processes(parent)
        finally:
            parent.kill()
    try:
        wait_until(lambda: has_exited(child), 20)
    finally:
        if not has_exited(child):
            child.kill()
