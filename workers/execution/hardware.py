"""Count this host's cores and GPUs, and allocate them to child processes."""

import os
from collections.abc import Sequence

from sentmill.jobs.inference.device import Device
from sentmill.storage.errors import InputError
from sentmill.workers.execution.gpus import list_usable_gpus

# Beyond this many cores, a child's Python code is the bottleneck.
_CORES_PER_CHILD = 8
# While one child computes on a GPU, the others read, tokenize and write. Each has its own copy of the model.
_CORES_PER_GPU_CHILD, _MAX_CHILDREN_PER_GPU = 2, 4


def count_cores() -> int:
    """Return the number of physical cores, limited by CPU affinity and the container's quota."""
    was_set = "KMP_INIT_AT_FORK" in os.environ
    import joblib  # Sets that variable, which must not leak into a Python caller's environment.

    if not was_set:
        os.environ.pop("KMP_INIT_AT_FORK", None)
    return min(joblib.cpu_count(), joblib.cpu_count(only_physical_cores=True))


def count_gpus() -> int:
    return len(list_usable_gpus())


def allocate_devices(pool: str, cores: int | None = None, children: int | None = None) -> list[Device]:
    """Return one device for each child. Their threads add up to `cores`."""
    cores = cores or count_cores()
    if pool == "gpu":
        if not count_gpus():
            raise InputError("This host has no GPU that torch can use. Pass --pool cpu, or see `sentmill doctor`.")
        cores_per_gpu = cores // count_gpus()
        children = max(1, min(_MAX_CHILDREN_PER_GPU, cores_per_gpu // _CORES_PER_GPU_CHILD))
        return [Device(f"cuda:{index}", max(1, cores_per_gpu // children)) for index in list_usable_gpus()] * children
    children = children or -(-cores // _CORES_PER_CHILD)
    if children > cores:
        raise InputError(f"{children} steps at once would oversubscribe {cores} cores. Lower --concurrency.")
    return [Device("cpu", (cores + index) // children) for index in range(children)]


def allocate_local_devices(pools: Sequence[str]) -> list[Device]:
    """Return the devices for an embedded job: those of the first of `pools` that this host has."""
    return allocate_devices(next((pool for pool in pools if pool == "cpu" or count_gpus()), "gpu"))
