"""A model's weights as float32 NumPy arrays, without torch."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open

from sentmill.jobs.models.files import list_weight_files

Floats = NDArray[np.float32]

# Checkpoints converted from TensorFlow keep its names.
_LEGACY_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}


def open_tensor_file(path: Path) -> Any:
    """Open the safetensors file `path` for NumPy. ml_dtypes is slow to import, so only a file that needs it does."""
    file = safe_open(path, framework="numpy")
    names = file.keys()
    if any(file.get_slice(name).get_dtype().startswith(("BF16", "F8", "F6", "F4")) for name in names):
        import ml_dtypes  # noqa: F401  (registers these dtypes with NumPy)
    return file


class Weights:
    """Reads each tensor on access, so that a model is never in memory twice."""

    def __init__(self, directory: Path, prefix: str = "") -> None:
        self._locations = {}
        for path in list_weight_files(directory):
            file = open_tensor_file(path)
            for stored_name in file.keys():  # noqa: SIM118  (not a mapping)
                name = stored_name.removeprefix(prefix)
                for old, new in _LEGACY_NAMES.items():
                    name = name.replace(old, new)
                self._locations[name] = file, stored_name

    def __contains__(self, name: str) -> bool:
        return name in self._locations

    def __getitem__(self, name: str) -> Floats:
        file, stored_name = self._locations[name]
        return file.get_tensor(stored_name).astype(np.float32, copy=False)

    def get_row_count(self, name: str) -> int:
        """Return the first dimension of tensor `name`, without reading it."""
        file, stored_name = self._locations[name]
        return int(file.get_slice(stored_name).get_shape()[0])

    def list_shapes(self) -> list[tuple[str, list[int]]]:
        """Return each tensor's stored name and shape, without reading it."""
        return [
            (stored_name, file.get_slice(stored_name).get_shape()) for file, stored_name in self._locations.values()
        ]

    def read_layer(self, name: str) -> tuple[Floats, Floats]:
        """Return the weight and the bias of layer `name`. A missing bias is zero."""
        weight = self[f"{name}.weight"]
        return weight, self[f"{name}.bias"] if f"{name}.bias" in self else np.zeros(len(weight), np.float32)
