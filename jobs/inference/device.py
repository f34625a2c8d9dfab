"""The compute device of a child process, and the numeric precisions."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

Precision = Literal["int8", "half", "fp32"]


@dataclass(frozen=True)
class Device:
    # "cpu" or "cuda:N"
    name: str
    threads: int

    @property
    def is_gpu(self) -> bool:
        return self.name != "cpu"


def has_nvidia_driver() -> bool:
    return Path("/dev/nvidiactl").exists() or shutil.which("nvidia-smi") is not None
