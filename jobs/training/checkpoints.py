"""Save and load the training state, weights and optimizer state as one safetensors file."""

import json
import math
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file


@dataclass
class TrainingState:
    step: int = 0
    rows: int = 0
    seconds: float = 0
    # The sum over the current epoch's steps.
    epoch_loss: float = 0
    history: list[dict[str, float]] = field(default_factory=list)
    best_score: list[float] = field(default_factory=list)
    stale_epochs: int = 0
    best_weights: dict[str, torch.Tensor] = field(default_factory=dict)

    def record_epoch(self, validation: dict[str, float], steps: int, network: torch.nn.Module) -> dict[str, float]:
        if not all(map(math.isfinite, validation.values())):
            raise FloatingPointError
        metrics = {"loss": self.epoch_loss / steps} | {f"valid_{name}": value for name, value in validation.items()}
        self.history.append(
            {"epoch": len(self.history) + 1} | {name: round(value, 6) for name, value in metrics.items()}
        )
        self.epoch_loss = 0
        if values := list(validation.values()):
            self.stale_epochs += 1
            score = [*values[:-1], -values[-1]]
            # An earlier release's checkpoint can hold other metrics. Only the loss is comparable then.
            start = 0 if len(score) == len(self.best_score) else -1
            if score[start:] > self.best_score[start:]:
                self.best_score, self.stale_epochs = score, 0
                weights = get_trainable_weights(network).items()
                self.best_weights = {name: weight.detach().to("cpu", copy=True) for name, weight in weights}
        return metrics


def get_trainable_weights(network: torch.nn.Module) -> dict[str, torch.nn.Parameter]:
    return {name: weight for name, weight in network.named_parameters() if weight.requires_grad}


def save_checkpoint(
    path: Path, network: torch.nn.Module, optimizer: Any, scaler: torch.GradScaler | None, training_state: TrainingState
) -> Path:
    tensors = {f"weight/{name}": weight.detach() for name, weight in get_trainable_weights(network).items()}
    tensors |= {f"best/{name}": weight for name, weight in training_state.best_weights.items()}
    for index, state in optimizer.state_dict()["state"].items():
        tensors |= {f"{index}/{name}": tensor for name, tensor in state.items()}
    metadata = {"progress": json.dumps(vars(training_state) | {"best_weights": {}})}
    if scaler:
        metadata["scaler"] = json.dumps(scaler.state_dict())
    save_file(tensors, path, metadata)
    return path


def load_checkpoint(
    path: Path, network: torch.nn.Module, optimizer: Any, scaler: torch.GradScaler | None
) -> TrainingState:
    groups: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
    with safe_open(path, "pt") as file:
        training_state = TrainingState(**json.loads(file.metadata()["progress"]))
        if scaler and "scaler" in file.metadata():
            scaler.load_state_dict(json.loads(file.metadata()["scaler"]))
        for key in file.keys():  # noqa: SIM118  (not a mapping)
            group, _, name = key.partition("/")
            groups[group][name] = file.get_tensor(key).clone()  # The next checkpoint deletes this file.
    network.load_state_dict(groups.pop("weight"), strict=False)
    training_state.best_weights = groups.pop("best", {})
    optimizer.load_state_dict(
        optimizer.state_dict() | {"state": {int(index): state for index, state in groups.items()}}
    )
    return training_state
