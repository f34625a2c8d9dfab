"""One optimizer step: forward, backward, gradient clipping and AdamW, without host synchronization."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Protocol

import numpy as np
import torch
from accelerate import Accelerator

from sentmill.jobs.core.progress import BatchTooLargeError
from sentmill.jobs.training.checkpoints import get_trainable_weights
from sentmill.jobs.training.cuda_graphs import GraphCache, Tensors
from sentmill.jobs.training.transformer_objective import CapturableObjective

_WEIGHT_DECAY = 0.01
_MAX_GRADIENT_NORM = 1.0


class Objective(Protocol):
    """The interface between a trainer and the training loop."""

    network: torch.nn.Module
    row_count: int

    def create_epoch_sampler(self, batch_size: int, rng: np.random.Generator) -> Callable[[int], list[int]]:
        """Return a function from step index to rows. An epoch has `row_count` rows, possibly with repeats."""

    def compute_loss(self, network: torch.nn.Module, rows: list[int], rng: np.random.Generator) -> torch.Tensor:
        """Return the loss summed over `rows`."""

    def validate(self) -> dict[str, float]:
        """Return the metrics to maximize, if any, followed by a loss. Return `{}` without validation rows."""


class StepRunner:
    """Uses CUDA graphs for a `CapturableObjective` on one GPU, unless `micro_batch_size` is set."""

    def __init__(self, accelerator: Accelerator, objective: Objective, micro_batch_size: int | None) -> None:
        self._accelerator, self._objective, self._micro_batch_size = accelerator, objective, micro_batch_size
        optimizer = _create_optimizer(objective.network.to(accelerator.device), accelerator.device)
        self._network, self.optimizer = accelerator.prepare(objective.network, optimizer)
        can_capture = accelerator.device.type == "cuda" and accelerator.num_processes == 1 and not micro_batch_size
        self._graphs = GraphCache(self._run_static_step, accelerator.device) if can_capture else None

    @property
    def graph_count(self) -> int:
        return self._graphs.graph_count if self._graphs else 0

    def run_step(self, batch: list[int], learning_rate: float, seed: list[int]) -> torch.Tensor:
        """Return the mean loss and the gradient norm, as one tensor on the device."""
        rng = np.random.default_rng([*seed, self._accelerator.process_index])
        torch.manual_seed(int(rng.integers(2**62)))
        for group in self.optimizer.param_groups:
            group["lr"].fill_(learning_rate)
        self._network.train()
        objective = self._objective
        if (
            self._graphs
            and isinstance(objective, CapturableObjective)
            and (tensors := objective.collate_static_batch(batch))
        ):
            with _request_smaller_batch_on_oom(len(batch)):
                return self._graphs.run_batch(tensors)
        return self._update_weights(self._accumulate_gradients(batch, rng))

    def _run_static_step(self, batch: Tensors) -> torch.Tensor:
        assert isinstance(self._objective, CapturableObjective)
        loss = self._objective.compute_batch_loss(self._network, batch) / len(batch["targets"])
        self._accelerator.backward(loss)
        return self._update_weights(loss.detach())

    def _accumulate_gradients(self, batch: list[int], rng: np.random.Generator) -> torch.Tensor:
        accelerator, size = self._accelerator, self._micro_batch_size or len(batch)
        rows = batch[accelerator.process_index :: accelerator.num_processes]
        # Gradients are averaged over ranks. A rank without rows must still join the all-reduce, with weight 0.
        weight = bool(rows) * accelerator.num_processes / len(batch)
        micro_batches = [rows[start : start + size] for start in range(0, len(rows), size)] or [batch[:1]]
        total_loss = torch.zeros((), device=accelerator.device)
        for micro_batch in micro_batches:
            sync_context = nullcontext() if micro_batch is micro_batches[-1] else accelerator.no_sync(self._network)
            with sync_context, _request_smaller_batch_on_oom(len(micro_batch)):
                loss = self._objective.compute_loss(self._network, micro_batch, rng) * weight
                accelerator.backward(loss)
            total_loss += loss.detach()
        return accelerator.reduce(total_loss, "mean")

    def _update_weights(self, loss: torch.Tensor) -> torch.Tensor:
        gradient_norm = self._accelerator.clip_grad_norm_(self._network.parameters(), _MAX_GRADIENT_NORM)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return torch.stack([loss, gradient_norm])


def _create_optimizer(network: torch.nn.Module, device: torch.device) -> torch.optim.Optimizer:
    weights = get_trainable_weights(network)
    decayed = {name for name, weight in weights.items() if weight.ndim > 1 and "embedding" not in name}
    groups = [
        {
            "params": [weight for name, weight in weights.items() if (name in decayed) == bool(decay)],
            "weight_decay": decay,
        }
        for decay in (_WEIGHT_DECAY, 0.0)
    ]
    # The learning rate is a tensor, because a CUDA graph would capture a float as a constant.
    return torch.optim.AdamW(groups, torch.zeros((), device=device), fused=True, capturable=device.type == "cuda")


@contextmanager
def _request_smaller_batch_on_oom(row_count: int) -> Iterator[None]:
    """The other ranks may be blocked on this rank's gradients, so only the supervisor can restart the step."""
    try:
        yield
    except torch.OutOfMemoryError:
        if row_count > 1:
            raise BatchTooLargeError(row_count) from None
        raise
