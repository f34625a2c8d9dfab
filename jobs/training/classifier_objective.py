"""The losses and validation metrics for classifier training."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from torch.nn import functional

from sentmill.jobs.data.examples import Examples
from sentmill.jobs.data.splitting import compute_row_key
from sentmill.jobs.inference.tokenization.texts import Input
from sentmill.jobs.inference.tokenization.tokenizer import Tokenizer
from sentmill.jobs.inference.weights import Floats
from sentmill.jobs.metrics.classification import compute_average_precision, compute_mean_average_precision
from sentmill.jobs.training.cuda_graphs import Tensors, copy_to_device
from sentmill.jobs.training.spec import ClassifierSpec
from sentmill.jobs.training.transformer_objective import CapturableObjective, encode_inputs

_CONTRASTIVE_NEGATIVES = 3
# Class weights were the best remedy at 5% relevant rows. Near 30%, plain training does well without them.
_IMBALANCED_FRACTION = 0.15
# With fewer validation rows the loss selects the epoch: one row can give an untrained epoch the best accuracy.
_MIN_ROWS_FOR_METRIC = 100


def compute_class_weights(truth: np.ndarray) -> Floats:
    """Return weights inversely proportional to class frequency, with a mean of 1 over the rows."""
    counts = np.maximum(truth.sum(0), 1)
    return (counts.sum() / len(counts) / counts).astype(np.float32)


def compute_label_log_odds(truth: np.ndarray) -> Floats:
    """Return the log odds of each label's frequency, with add-one smoothing."""
    counts = truth.sum(0)
    return np.log((counts + 1) / (len(truth) - counts + 1)).astype(np.float32)


class ClassifierObjective(CapturableObjective):
    def __init__(
        self,
        accelerator: Accelerator,
        network: Any,
        tokenizer: Tokenizer,
        spec: ClassifierSpec,
        train: Examples,
        valid: Examples,
        send_heartbeat: Callable[[], None] = lambda: None,
    ) -> None:
        self._spec, self._train = spec, train
        # Validation reads long texts as scoring does by default.
        inputs, valid_long = (self._add_label_hints(train), valid.inputs), spec.scoring.model_fields["long"].default
        super().__init__(accelerator, network, tokenizer, spec.batch_size, *inputs, send_heartbeat, valid_long)
        labels = [network.config.id2label[index] for index in range(network.config.num_labels)]
        self._multi_label = network.config.problem_type == "multi_label_classification"
        self._truth, self._valid_truth = train.build_indicators(labels), valid.build_indicators(labels)
        self._class_weights = compute_class_weights(self._truth)
        self._targets = torch.from_numpy(self._truth)
        self._device_class_weights = torch.from_numpy(self._class_weights).to(accelerator.device)
        is_imbalanced = spec.positive_label and self._truth.mean(0).min() < _IMBALANCED_FRACTION
        self._imbalance = "weights" if spec.imbalance == "auto" and is_imbalanced else spec.imbalance
        # The square root of the weight that would give a label's positive rows as much weight as its negative rows.
        positive_weights = np.exp(-compute_label_log_odds(self._truth) / 2).clip(min=1)
        self._positive_weights = torch.from_numpy(positive_weights).to(accelerator.device)
        self._contrastive = spec.get_contrastive_weight()
        self._matches: dict[Input, set[Input]] = defaultdict(set)
        for texts, row_labels in zip(train.inputs, train.labels, strict=True):
            if self._contrastive and row_labels == (self._spec.positive_label,):
                self._matches[compute_row_key(texts[:1])] |= {compute_row_key(texts[1:]), compute_row_key(texts[:1])}
                self._matches[compute_row_key(texts[1:])].add(compute_row_key(texts[:1]))

    def collect_token_ids(self) -> set[int]:
        """Include all tokens of the training texts, since contrastive pairs are truncated at other positions."""
        texts = [(text,) for texts in self._train.inputs for text in texts] if self._contrastive else []
        return super().collect_token_ids() | set(
            np.unique(self._tokenizer.build_windows(texts, "chunks").token_ids).tolist()
        )

    def sample_epoch_rows(self, rng: np.random.Generator) -> list[int]:
        if self._imbalance != "sampling":
            return super().sample_epoch_rows(rng)
        sampling_weights = np.maximum((self._truth * self._class_weights).max(1), self._class_weights.min()).astype(
            float
        )
        return rng.choice(self.row_count, self.row_count, p=sampling_weights / sampling_weights.sum()).tolist()

    def compute_loss(self, network: torch.nn.Module, rows: list[int], rng: np.random.Generator) -> torch.Tensor:
        if not self._contrastive:
            return super().compute_loss(network, rows, rng)
        in_batch_negatives = self._sample_in_batch_negatives(rows, rng)
        negative_sequences = encode_inputs(
            self._tokenizer, [pair for pairs in in_batch_negatives.values() for pair in pairs]
        )
        logits = self._compute_logits(network, [*self._get_sequences(rows), *negative_sequences])
        total_loss = self._compute_loss(logits[: len(rows)], copy_to_device(self._targets[rows], logits.device).float())
        if in_batch_negatives:
            log_odds = logits[:, 1] - logits[:, 0]
            negative_log_odds = log_odds[len(rows) :].split([len(pairs) for pairs in in_batch_negatives.values()])
            for batch_index, others in zip(in_batch_negatives, negative_log_odds, strict=True):
                total_loss = (
                    total_loss - self._contrastive * torch.cat([log_odds[batch_index, None], others]).log_softmax(0)[0]
                )
        return total_loss

    def collate_static_batch(self, rows: list[int]) -> Tensors | None:
        """The contrastive term adds a variable number of pairs, so its batches have no static shape."""
        return None if self._contrastive else super().collate_static_batch(rows)

    def validate(self) -> dict[str, float]:
        if not self._valid:
            return {}
        logits, truth = self.compute_valid_logits(), self._valid_truth
        loss = float(self._compute_base_losses(torch.from_numpy(logits), torch.from_numpy(truth).float()).mean())
        selection = {"log_likelihood": -loss} if len(truth) < _MIN_ROWS_FOR_METRIC else {}
        return selection | self._compute_metric(logits, truth) | {"loss": loss}

    def _compute_metric(self, logits: Floats, truth: np.ndarray) -> dict[str, float]:
        # Ranking metrics need no threshold, which is only chosen afterwards.
        if self._spec.positive_label:
            return {"average_precision": compute_average_precision(truth[:, 1], logits[:, 1] - logits[:, 0])}
        if self._multi_label:
            return {"average_precision": compute_mean_average_precision(truth, logits)}
        return {"accuracy": float(truth[np.arange(len(truth)), logits.argmax(1)].mean())}

    def _compute_loss(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        if self._imbalance == "dice":
            # The smoothed dice loss of Li et al. (2020), for each row and label.
            probabilities = outputs.sigmoid() if self._multi_label else outputs.softmax(1)
            return (1 - (2 * probabilities * targets + 1) / (probabilities.square() + targets + 1)).sum()
        if self._imbalance == "auto" and self._multi_label:
            # The weights raise the optimal logits by their logarithm. Adding it keeps `outputs` calibrated.
            return self._compute_base_losses(
                outputs + self._positive_weights.log(), targets, self._positive_weights
            ).sum()
        weights = self._device_class_weights if self._imbalance == "weights" else None
        return self._compute_base_losses(outputs, targets, weights).sum()

    def _compute_base_losses(
        self, logits: torch.Tensor, truth: torch.Tensor, weights: torch.Tensor | None = None
    ) -> torch.Tensor:
        if self._multi_label:
            losses = functional.binary_cross_entropy_with_logits(logits, truth, pos_weight=weights, reduction="none")
            return losses.sum(1)
        return functional.cross_entropy(logits, truth, weights, reduction="none")

    def _sample_in_batch_negatives(self, rows: list[int], rng: np.random.Generator) -> dict[int, list[Input]]:
        """Pair each relevant row's first text with other rows' second texts that are not known matches."""
        in_batch_negatives: dict[int, list[Input]] = {}
        for batch_index, row in enumerate(rows):
            if self._train.labels[row] == (self._spec.positive_label,):
                query = self._train.inputs[row][0]
                others = (self._train.inputs[rows[other]][1] for other in rng.permutation(len(rows)).tolist())
                unmatched = [
                    text for text in others if compute_row_key((text,)) not in self._matches[compute_row_key((query,))]
                ]
                in_batch_negatives[batch_index] = [(query, text) for text in unmatched[:_CONTRASTIVE_NEGATIVES]]
        return in_batch_negatives

    def _add_label_hints(self, train: Examples) -> list[Input]:
        """Append labels to a fraction of the training texts. On validation rows this would leak the label."""
        hint_fraction = self._spec.get_label_hint_fraction()
        hinted = np.random.default_rng(self._spec.seed).random(len(train)) < hint_fraction
        return [
            (*texts, ", ".join(labels)) if is_hinted and labels else texts
            for texts, labels, is_hinted in zip(train.inputs, train.labels, hinted, strict=True)
        ]
