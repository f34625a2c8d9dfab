"""The GPUs that the installed torch can use. The answer is cached, because importing torch takes seconds."""

import hashlib
import json
import os
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

import platformdirs

from sentmill.jobs.inference.device import has_nvidia_driver
from sentmill.storage.files import write_atomically

# Runs in another process, because this one must never initialize CUDA.
_PROBE = (
    "import json, torch; count = torch.cuda.device_count() if torch.cuda.is_available() else 0;"
    "print(json.dumps([torch.cuda.get_arch_list(), [torch.cuda.get_device_capability(i) for i in range(count)]]))"
)
# Changing the driver or a card changes one of these.
_HOST_STATE_FILES = ("/proc/sys/kernel/random/boot_id", "/proc/driver/nvidia/version")


@cache
def list_usable_gpus() -> list[int]:
    """Return the CUDA indices of the GPUs for which torch has kernels."""
    if not has_nvidia_driver():
        return []
    cache_path = platformdirs.user_cache_path("sentmill") / f"gpus-{_hash_configuration()}.json"
    with suppress(OSError, ValueError):
        return json.loads(cache_path.read_bytes())
    probe = subprocess.run([sys.executable, "-P", "-c", _PROBE], capture_output=True, text=True, check=False)
    architectures, capabilities = json.loads(probe.stdout.splitlines()[-1]) if probe.returncode == 0 else ([], [])
    indices = [index for index, capability in enumerate(capabilities) if has_kernels(architectures, *capability)]
    if indices:  # A failure may be temporary, so it is not cached.
        with suppress(OSError):
            cache_path.parent.mkdir(parents=True, exist_ok=True)
            with write_atomically(cache_path) as temporary_path:
                temporary_path.write_text(json.dumps(indices))
    return indices


def has_kernels(architectures: Sequence[str], major: int, minor: int) -> bool:
    """Return whether a torch build for `architectures`, such as sm_80 or compute_90, runs on this compute capability.

    Machine code runs on later minor versions of its major version, and PTX (compute_) on all later versions. A
    suffix `a` restricts either to one version.
    """
    for architecture in architectures:
        kind, _, version = architecture.partition("_")
        built_for = divmod(int(version.rstrip("af")), 10)
        is_forward_compatible = not version.endswith("a") and (kind == "compute" or built_for[0] == major)
        if built_for == (major, minor) or (is_forward_compatible and built_for < (major, minor)):
            return True
    return False


def _hash_configuration() -> str:
    state = [sys.executable, metadata.version("torch"), *sorted(map(str, Path("/dev").glob("nvidia[0-9]*")))]
    state += [f"{name}={os.environ.get(name)}" for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")]
    state += [path.read_text() for path in map(Path, _HOST_STATE_FILES) if path.exists()]
    return hashlib.sha256(json.dumps(state).encode()).hexdigest()[:16]
