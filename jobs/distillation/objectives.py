"""Distillation objectives for transformer students: match the teacher's logits or its cosine similarities."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from torch.nn import functional

from sentmill.jobs.inference.pooling import compute_cosines
from sentmill.jobs.inference.tokenization.texts import Input
from sentmill.jobs.inference.tokenization.tokenizer import Tokenizer
from sentmill.jobs.inference.torch.engine import get_output_layer
from sentmill.jobs.inference.weights import Floats
from sentmill.jobs.training.calibration import Calibration
from sentmill.jobs.training.cuda_graphs import Tensors, copy_to_device
from sentmill.jobs.training.transformer_objective import CapturableObjective, EncodedInput

# Flattens both distributions, so that low-probability labels contribute to the loss (Hinton et al., 2015).
_TEMPERATURE = 3.0


class SoftLabels:
    def __init__(self, train: Floats, valid: Floats, multi_label: bool) -> None:
        self.train_logits = torch.from_numpy(train)
        self._valid = torch.from_numpy(valid)
        self._multi_label = multi_label

    def compute_loss(self, logits: torch.Tensor, rows: list[int]) -> torch.Tensor:
        return self.compute_divergence(logits, copy_to_device(self.train_logits[rows], logits.device).float())

    def compute_metrics(self, valid_logits: Floats) -> dict[str, float]:
        """Return only the loss: on a few hundred rows, label agreement is too noisy to select the best epoch."""
        return {"loss": float(self.compute_divergence(torch.from_numpy(valid_logits), self._valid)) / len(valid_logits)}

    def compute_divergence(self, *logits: torch.Tensor) -> torch.Tensor:
        class_logits = [torch.stack([values, 0 * values], -1) if self._multi_label else values for values in logits]
        student, teacher = ((values / _TEMPERATURE).log_softmax(-1) for values in class_logits)
        return functional.kl_div(student, teacher, reduction="sum", log_target=True) * _TEMPERATURE**2


class LabelObjective(CapturableObjective):
    def __init__(self, labels: SoftLabels, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._labels, label_count = labels, self.network.config.num_labels
        self._targets = labels.train_logits
        # Without a gain, a new head needs hundreds of steps to reach the logit magnitude of a many-label teacher.
        self._gain = max(1.0, label_count**0.5 / 2)
        with torch.no_grad():
            for weight in get_output_layer(self.network).parameters():
                weight.div_(self._gain)
        self.to_scale = Calibration(np.full(label_count, self._gain), np.zeros(label_count), [])

    def _compute_loss(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return self._labels.compute_divergence(self._gain * outputs, targets)

    def validate(self) -> dict[str, float]:
        return self._labels.compute_metrics(self._gain * self.compute_valid_logits())


class CosineObjective(CapturableObjective):
    """Match the cosines of separately encoded texts, which works for any two hidden sizes. Each row is a pair."""

    def __init__(
        self,
        targets: tuple[Floats, Floats],
        accelerator: Accelerator,
        network: Any,
        tokenizer: Tokenizer,
        batch_size: int,
        train: Sequence[Input],
        valid: Sequence[Input],
        send_heartbeat: Callable[[], None],
    ) -> None:
        single_texts = ([(text,) for pair in pairs for text in pair] for pairs in (train, valid))
        super().__init__(
            accelerator, network, tokenizer, batch_size, next(single_texts), next(single_texts), send_heartbeat
        )
        self.row_count, self._targets = len(train), torch.from_numpy(targets[0])
        self._valid_cosines = compute_cosines(*targets[1].astype(np.float32).swapaxes(0, 1))

    def _get_sequences(self, rows: list[int]) -> list[EncodedInput]:
        return [self._encoded[2 * row + text_index] for row in rows for text_index in (0, 1)]

    def _compute_loss(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        candidate, baseline = functional.normalize(outputs), targets.flatten(0, 1)
        errors = (candidate @ candidate.T - baseline @ baseline.T).square()
        # The error of each row's pair, plus that of all in-batch pairs, scaled to the magnitude of other losses.
        return 100 * (errors[0::2, 1::2].diagonal().sum() + errors.mean(1).sum())

    def validate(self) -> dict[str, float]:
        vectors = self.compute_valid_logits()
        return {"mse": float(np.square(compute_cosines(vectors[0::2], vectors[1::2]) - self._valid_cosines).mean())}

    def _get_length(self, row: int) -> int:
        return max(len(self._encoded[2 * row + text_index].ids) for text_index in (0, 1))

    def _compute_output(self, network: torch.nn.Module, inputs: Tensors) -> torch.Tensor:
        mask = inputs["attention_mask"][..., None]
        return (self._run_network(network, inputs).last_hidden_state.float() * mask).sum(1) / mask.sum(1)
