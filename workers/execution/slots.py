"""A runner's child processes, each with its own device allocation, acquired by one step at a time."""

import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from itertools import islice
from pathlib import Path

from filelock import FileLock, Timeout

from sentmill.jobs.inference.device import Device
from sentmill.storage.errors import SentmillError
from sentmill.workers.execution.supervisor import ChildProcess

_POLL_SECONDS = 0.02
# Each training step frees its gradients. By default, glibc unmaps them and page-faults on the next step.
_MALLOC_SETTINGS = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}


class Slots:
    """Several children may share a GPU. A runner holds that GPU's file lock while any of them is acquired."""

    def __init__(self, devices: Sequence[Device], directory: Path) -> None:
        self.children = [ChildProcess(device, directory) for device in devices]
        self._directory = directory
        self._children_by_device: dict[str, list[ChildProcess]] = {}
        for child in self.children:
            self._children_by_device.setdefault(child.device.name, []).append(child)
        self._acquired: set[ChildProcess] = set()
        self._state_lock = threading.Lock()
        # Callers wait one at a time, so that one that needs several children is not starved.
        self._queue_lock = threading.Lock()
        # In the parent of the runners' directories, so that all runners of a host share each GPU's lock.
        self._gpu_locks = {
            device.name: FileLock(
                directory.parent / f"gpu-{_get_gpu_id(device).replace('/', '-')}.lock", thread_local=False
            )
            for device in devices
            if device.is_gpu
        }
        self.lacks_gpu = False

    def acquire(self, count: int, check: Callable[[], None]) -> list[ChildProcess]:
        """Wait for `count` idle children, or until `check` raises. Earlier children (already warm) are preferred."""
        return self._acquire_groups([[child] for child in self.children], count, check)

    def release(self, children: list[ChildProcess]) -> None:
        with self._state_lock:
            self._release(children)

    def reserve_devices(self, acquired_slots: list[ChildProcess], count: int, check: Callable[[], None]) -> None:
        """Replace `acquired_slots` with all children of `count` devices. Stop all but the first, to free memory."""
        if count > (available := len(self._children_by_device)):
            raise SentmillError(f"The job asks for {count} GPUs, but its host has {available}. Lower --gpus.")
        if count > 1 or acquired_slots != self._children_by_device[acquired_slots[0].device.name]:
            self.release(acquired_slots)
            acquired_slots += self._acquire_groups(list(self._children_by_device.values()), count, check)
        for child in acquired_slots[1:]:
            child.stop()

    @contextmanager
    def start_ranks(
        self, acquired_slots: list[ChildProcess], count: int, check: Callable[[], None]
    ) -> Iterator[list[ChildProcess]]:
        """Yield `count` new processes in place of `acquired_slots`: one per GPU, or with the cores divided evenly."""
        on_gpus = acquired_slots[0].device.is_gpu
        self.reserve_devices(acquired_slots, count if on_gpus else 1, check)
        acquired_slots[0].stop()
        threads = max(1, sum(child.device.threads for child in acquired_slots) // count)
        environment = {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count), "MASTER_ADDR": "127.0.0.1"}
        environment |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), _get_loopback_interface())
        environment |= _MALLOC_SETTINGS
        if on_gpus:
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(
                dict.fromkeys(_get_gpu_id(child.device) for child in acquired_slots)
            )
        with ExitStack() as stack:
            ranks = []
            for rank in range(count):
                device = Device(f"cuda:{rank}" if on_gpus else "cpu", threads)
                # With a local rank, accelerate would open a rendezvous port even for a single process.
                rank_environment = {"RANK": str(rank), "LOCAL_RANK": str(rank if count > 1 else -1)}
                ranks.append(
                    stack.enter_context(closing(ChildProcess(device, self._directory, environment | rank_environment)))
                )
            yield ranks

    def close(self) -> None:
        for child in self.children:
            child.close()

    def _acquire_groups(
        self, groups: list[list[ChildProcess]], count: int, check: Callable[[], None]
    ) -> list[ChildProcess]:
        """Acquire `count` groups atomically, so that two callers cannot deadlock on partial acquisitions."""
        with self._queue_lock:
            while True:
                check()
                with self._state_lock:
                    idle = [group for group in groups if self._acquired.isdisjoint(group)]
                    locked = list(islice(filter(self._try_acquire, idle), count))
                    children = [child for group in locked for child in group]
                    self.lacks_gpu = len(locked) < count <= len(idle)
                    if len(locked) == count:
                        return children
                    self._release(children)
                time.sleep(_POLL_SECONDS)

    def _try_acquire(self, group: list[ChildProcess]) -> bool:
        name = group[0].device.name
        if name in self._gpu_locks and not self._gpu_locks[name].is_locked:
            try:
                self._gpu_locks[name].acquire(blocking=False)
            except Timeout:
                return False
        self._acquired.update(group)
        return True

    def _release(self, children: list[ChildProcess]) -> None:
        self._acquired.difference_update(children)
        for name in {child.device.name for child in children} & self._gpu_locks.keys():
            if self._acquired.isdisjoint(self._children_by_device[name]):
                self._gpu_locks[name].release()
        children.clear()


def _get_gpu_id(device: Device) -> str:
    index = device.name.removeprefix("cuda:")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[int(index)] if visible else index


def _get_loopback_interface() -> str:
    return "lo0" if os.uname().sysname == "Darwin" else "lo"
