"""Base classes for transformer objectives: tokenization, batching and validation logits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise, starmap
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from numpy.typing import NDArray

from sentmill.jobs.inference.model import join_windows
from sentmill.jobs.inference.tokenization.texts import Input
from sentmill.jobs.inference.tokenization.tokenizer import LongTextMode, Tokenizer
from sentmill.jobs.inference.tokenization.windows import Windows
from sentmill.jobs.inference.weights import Floats
from sentmill.jobs.training.cuda_graphs import Tensors, copy_to_device

_VALIDATION_BATCH_SIZE = 64
# Rows are sorted by length within this many batches: little padding, yet a different mix in each epoch.
_BATCHES_SORTED_TOGETHER = 50
# Given a 4D attention mask, these run without host synchronization, which graph capture requires.
_CAPTURABLE_MODEL_TYPES = {"bert", "camembert", "distilbert", "electra", "roberta", "xlm-roberta"}
# Each batch shape needs its own CUDA graph, so sequences are padded to one of these lengths.
_LENGTH_BUCKETS = (8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
# Larger batches run eagerly: they are compute-bound, and a graph's memory pool would double their memory use.
_MAX_GRAPH_TOKENS = 8192


@dataclass(frozen=True)
class EncodedInput:
    ids: NDArray[np.int32]
    types: NDArray[np.int32]


def split_windows(windows: Windows) -> list[EncodedInput]:
    """Return views of the flat arrays."""
    slices = starmap(slice, pairwise(windows.offsets.tolist()))
    return [EncodedInput(windows.token_ids[window], windows.token_types[window]) for window in slices]


def encode_inputs(tokenizer: Tokenizer, inputs: Sequence[Input]) -> list[EncodedInput]:
    """Tokenize `inputs` as scoring does. Single texts and pairs may be mixed."""
    encoded = {}
    for count in (1, 2):
        rows = [row for row, texts in enumerate(inputs) if len(texts) == count]
        windows = tokenizer.build_windows([inputs[row] for row in rows], "cut")
        for input_index, sequence in zip(windows.input_indices.tolist(), split_windows(windows), strict=True):
            encoded[rows[input_index]] = sequence
    return [encoded[row] for row in range(len(inputs))]


def create_length_grouped_sampler(
    rows: list[int], get_length: Callable[[int], int], batch_size: int, rng: np.random.Generator
) -> Callable[[int], list[int]]:
    """Return a function from step index to a batch of the shuffled `rows` that have similar lengths."""
    span = batch_size * _BATCHES_SORTED_TOGETHER
    spans = (sorted(rows[start : start + span], key=get_length) for start in range(0, len(rows), span))
    batches = [rows[start : start + batch_size] for rows in spans for start in range(0, len(rows), batch_size)]
    return [batches[index] for index in rng.permutation(len(batches)).tolist()].__getitem__


class TransformerObjective:
    def __init__(
        self,
        accelerator: Accelerator,
        network: Any,
        tokenizer: Tokenizer,
        batch_size: int,
        train: Sequence[Input],
        valid: Sequence[Input],
        send_heartbeat: Callable[[], None],
        valid_long: LongTextMode = "cut",
    ) -> None:
        self.network, self.row_count = network, len(train)
        self._accelerator = accelerator
        self._tokenizer = tokenizer
        self._batch_size = batch_size
        self._send_heartbeat = send_heartbeat
        self._valid_inputs, self._valid_windows = valid, tokenizer.build_windows(valid, valid_long)
        self._encoded, self._valid = encode_inputs(tokenizer, train), split_windows(self._valid_windows)
        self._config = config = network.config
        self._is_capturable = (
            config.model_type in _CAPTURABLE_MODEL_TYPES
            and config._attn_implementation == "sdpa"
            and not getattr(config, "is_decoder", False)
        )

    def collect_token_ids(self) -> set[int]:
        """Return the token ids of the truncated training and validation rows, which index a checkpoint's embeddings."""
        sequences = (*self._encoded, *encode_inputs(self._tokenizer, self._valid_inputs))
        return set(np.unique(np.concatenate([sequence.ids for sequence in sequences])).tolist())

    def sample_epoch_rows(self, rng: np.random.Generator) -> list[int]:
        return rng.permutation(self.row_count).tolist()

    def create_epoch_sampler(self, batch_size: int, rng: np.random.Generator) -> Callable[[int], list[int]]:
        return create_length_grouped_sampler(self.sample_epoch_rows(rng), self._get_length, batch_size, rng)

    @torch.no_grad()
    def compute_valid_logits(self) -> Floats:
        """Return the logits of all validation rows. Each rank computes a subset and gathers the rest."""
        self.network.eval()
        by_length = sorted(range(len(self._valid)), key=lambda row: len(self._valid[row].ids))
        batch_size = min(_VALIDATION_BATCH_SIZE, 2 * self._batch_size)
        batches = [by_length[start : start + batch_size] for start in range(0, len(by_length), batch_size)]
        local_batches = batches[self._accelerator.process_index :: self._accelerator.num_processes]
        batch_outputs = [
            (rows, self._compute_logits(self.network, [self._valid[row] for row in rows]).cpu().numpy())
            for rows in local_batches
        ]
        batch_outputs = gather_object(batch_outputs)
        output_size = batch_outputs[0][1].shape[1] if batch_outputs else self.network.config.num_labels
        logits = np.zeros((len(self._valid), output_size), np.float32)
        for rows, values in batch_outputs:
            logits[rows] = values
        return join_windows(logits, self._valid_windows, None)

    def _compute_logits(self, network: torch.nn.Module, rows: Sequence[EncodedInput]) -> torch.Tensor:
        if not network.training:
            self._send_heartbeat()
        return self._compute_output(network, self._copy_to_device(self._pad_sequences(rows)))

    def _pad_sequences(self, sequences: Sequence[EncodedInput], padded_length: int | None = None) -> Tensors:
        """Build the model's inputs in host memory. `padded_length` defaults to the longest sequence's length."""
        lengths = np.array([len(sequence.ids) for sequence in sequences])
        mask = np.arange(padded_length or lengths.max()) < lengths[:, None]
        if getattr(self._config, "summary_type", None) == "last":  # XLNet's head reads the last position.
            mask = mask[:, ::-1]
        arrays = {"input_ids": np.full(mask.shape, self._config.pad_token_id), "attention_mask": mask.astype(np.int64)}
        arrays["input_ids"][mask] = np.concatenate([sequence.ids for sequence in sequences])
        if self._tokenizer.uses_types:
            arrays["token_type_ids"] = np.zeros(mask.shape, np.int64)
            arrays["token_type_ids"][mask] = np.concatenate([sequence.types for sequence in sequences])
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    def _copy_to_device(self, tensors: Tensors) -> Tensors:
        return {name: copy_to_device(tensor, self._accelerator.device) for name, tensor in tensors.items()}

    def _get_length(self, row: int) -> int:
        return len(self._encoded[row].ids)

    def _compute_output(self, network: torch.nn.Module, inputs: Tensors) -> torch.Tensor:
        return self._run_network(network, inputs).logits.float()

    def _run_network(self, network: torch.nn.Module, inputs: Tensors) -> Any:
        if self._is_capturable:
            # transformers reads a 2D mask back to the host to check for padding, but passes a 4D mask through.
            inputs = inputs | {"attention_mask": inputs["attention_mask"][:, None, None].bool()}
        return network(**inputs)


class CapturableObjective(TransformerObjective):
    """An objective whose loss depends only on a batch of tensors, so that its step can be captured as a CUDA graph."""

    # In host memory, indexed by training row.
    _targets: torch.Tensor

    def compute_loss(self, network: torch.nn.Module, rows: list[int], rng: np.random.Generator) -> torch.Tensor:
        return self.compute_batch_loss(network, self._copy_to_device(self._collate_batch(rows)))

    def collate_static_batch(self, rows: list[int]) -> Tensors | None:
        """Return the batch padded to a length bucket, or None if it must run eagerly."""
        longest = max(map(self._get_length, rows))
        bucket = next((length for length in _LENGTH_BUCKETS if length >= longest), None)
        if not self._is_capturable or not bucket or bucket * len(self._get_sequences(rows)) > _MAX_GRAPH_TOKENS:
            return None
        return self._collate_batch(rows, min(bucket, self._tokenizer.max_length))

    def compute_batch_loss(self, network: torch.nn.Module, batch: Tensors) -> torch.Tensor:
        inputs = {name: tensor for name, tensor in batch.items() if name != "targets"}
        return self._compute_loss(self._compute_output(network, inputs), batch["targets"].float())

    def _collate_batch(self, rows: list[int], padded_length: int | None = None) -> Tensors:
        return self._pad_sequences(self._get_sequences(rows), padded_length) | {"targets": self._targets[rows]}

    def _get_sequences(self, rows: list[int]) -> list[EncodedInput]:
        return [self._encoded[row] for row in rows]

    def _compute_loss(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """Return the sum over the batch. It must neither synchronize nor copy from the host."""
        raise NotImplementedError
