"""Write the modules that follow a network, so that the directory is a sentence-transformers model."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from sentmill.jobs.inference.weights import Floats


@dataclass(frozen=True)
class OutputModule:
    kind: str
    config: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, Floats] = field(default_factory=dict)


def create_dense_module(weight: Floats, bias: Floats, activation: str = "linear.Identity") -> OutputModule:
    config = {"in_features": weight.shape[1], "out_features": len(weight)}
    tensors = {"linear.weight": np.ascontiguousarray(weight), "linear.bias": bias}
    return OutputModule("Dense", config | {"activation_function": f"torch.nn.modules.{activation}"}, tensors)


def write_modules(directory: Path, existing: Sequence[tuple[str, str]], added: Sequence[OutputModule]) -> None:
    """Write the `added` modules and modules.json. `existing` has each existing module's kind and path."""
    entries = list(existing)
    for module in added:
        entries.append((module.kind, f"{len(entries)}_{module.kind}"))
        (module_directory := directory / entries[-1][1]).mkdir()
        if module.config:
            (module_directory / "config.json").write_text(json.dumps(module.config))
        if module.tensors:
            save_file(module.tensors, module_directory / "model.safetensors")
    modules = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (kind, path) in enumerate(entries)
    ]
    (directory / "modules.json").write_text(json.dumps(modules, indent=2))
