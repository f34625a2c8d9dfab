"""Keep child processes, and the models that they have loaded, alive between the jobs of one Python process."""

import atexit
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from sentmill.jobs.inference.device import Device
from sentmill.storage.errors import SentmillError
from sentmill.workers.client.job_client import JobClient
from sentmill.workers.execution.runner import Runner
from sentmill.workers.execution.slots import Slots

IDLE_TIMEOUT_SECONDS = 120.0
# Each concurrent job has its own children, so this limit bounds their memory.
MAX_CONCURRENT_JOBS = 4
_DEADLINE_CHECK_SECONDS = 0.2

# Slots are reused only under an equal key: their working directory, devices and CUDA_VISIBLE_DEVICES.
_PoolKey = tuple[Path, tuple[Device, ...], str | None]


class SlotsPool:
    def __init__(self) -> None:
        self._initialize_state()

    @contextmanager
    def lease_slots(
        self, directory: Path, devices: Sequence[Device], check_deadline: Callable[[], None]
    ) -> Iterator[Slots]:
        """Yield idle slots, or new ones, for exclusive use. Blocks while `MAX_CONCURRENT_JOBS` leases are active."""
        semaphore = self._semaphore
        while not semaphore.acquire(timeout=_DEADLINE_CHECK_SECONDS):
            check_deadline()
        try:
            key = directory, tuple(devices), os.environ.get("CUDA_VISIBLE_DEVICES")
            slots = self._acquire_slots(key)
            try:
                yield slots
            except SentmillError:
                self._release_slots(key, slots)
                raise
            except BaseException:
                # After a repeated KeyboardInterrupt, a step's thread may still be using the children.
                self._close_slots(slots)
                raise
            self._release_slots(key, slots)
        finally:
            semaphore.release()

    def close_idle_slots(self) -> None:
        for slots in list(self._idle):
            self._close_if_idle(slots)

    def reset_after_fork(self) -> None:
        """Close the inherited pipes, which would keep the parent's children alive after the parent has exited.

        No child is killed: `Popen.kill` sends no signal to a process that is not a child of the calling process.
        """
        inherited = self._open_slots
        self._initialize_state()
        for slots in inherited:
            slots.close()

    def _initialize_state(self) -> None:
        self._lock = threading.Lock()
        self._semaphore = threading.Semaphore(MAX_CONCURRENT_JOBS)
        self._open_slots: set[Slots] = set()
        self._idle: dict[Slots, tuple[_PoolKey, threading.Timer]] = {}

    def _acquire_slots(self, key: _PoolKey) -> Slots:
        directory, devices, _ = key
        with self._lock:
            # Most recently used first, so that surplus slots reach their idle timeout.
            for slots, (idle_key, timer) in reversed(self._idle.items()):
                if idle_key == key and directory.is_dir():
                    timer.cancel()
                    del self._idle[slots]
                    return slots
        self.close_idle_slots()
        directory.mkdir(mode=0o700, exist_ok=True)
        self._open_slots.add(slots := Slots(devices, directory))
        return slots

    def _release_slots(self, key: _PoolKey, slots: Slots) -> None:
        timer = threading.Timer(IDLE_TIMEOUT_SECONDS, self._close_if_idle, [slots])
        timer.daemon = True
        with self._lock:
            self._idle[slots] = key, timer
            timer.start()

    def _close_if_idle(self, slots: Slots) -> None:
        with self._lock:
            entry = self._idle.pop(slots, None)
        if entry:
            entry[1].cancel()
            self._close_slots(slots)

    def _close_slots(self, slots: Slots) -> None:
        slots.close()
        self._open_slots.discard(slots)


slots_pool = SlotsPool()
atexit.register(slots_pool.close_idle_slots)
os.register_at_fork(after_in_child=slots_pool.reset_after_fork)


class WarmJobClient(JobClient):
    """Runs an embedded job on slots from `slots_pool`.

    Its registration still ends with the call, so that an interrupted job can be resumed while this process lives.
    """

    @contextmanager
    def _open_runner(self, devices: Sequence[Device]) -> Iterator[Runner]:
        # A sibling of the runners' directories, so that the slots share their GPU lock files.
        directory = self._registration.directory.with_name("warm")
        with slots_pool.lease_slots(directory, devices, self._check_lease_deadline) as slots:
            runner = Runner(self._registration, [])
            runner.slots = slots
            yield runner

    def _check_lease_deadline(self) -> None:
        if self._is_overdue():
            raise SentmillError(
                f"The timeout expired while {MAX_CONCURRENT_JOBS} other jobs ran in this process. No job was started."
            )
