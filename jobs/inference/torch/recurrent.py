"""GRUs over batches of sentences without padding, and the skip-thought encoder built from them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence


@dataclass(frozen=True)
class Packing:
    """A time-major layout of sentences: all first words, then all second words, and so on, longest sentence first."""

    lengths: NDArray[np.int64]
    # For each word in that order: its position in its sentence, and its sentence's index.
    steps: NDArray[np.int64]
    sentences: NDArray[np.int64]

    @classmethod
    def from_lengths(cls, lengths: NDArray[np.int64]) -> Self:
        order = np.argsort(-lengths, kind="stable")
        steps, ranks = np.nonzero(np.arange(lengths.max())[:, None] < lengths[order])
        return cls(lengths, steps, order[ranks])

    def get_indices(self, backwards: bool = False) -> NDArray[np.int64]:
        """Return the index of each packed word in the concatenated sentences."""
        steps = self.lengths[self.sentences] - 1 - self.steps if backwards else self.steps
        return (self.lengths.cumsum() - self.lengths)[self.sentences] + steps


class Gru(torch.nn.GRU):
    """A decoder's last input columns are the paper's C matrices: they map a thought vector to a bias for each gate."""

    weight_ih_l0: torch.Tensor
    weight_hh_l0: torch.Tensor
    bias_ih_l0: torch.Tensor
    bias_hh_l0: torch.Tensor

    def compute_states(
        self, words: torch.Tensor, packing: Packing, thoughts: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Return the hidden state after each of `words`, which are in packed order."""
        run = self.compute_fused_states if words.is_cuda else self.compute_stepwise_states
        return run(words, packing, thoughts)

    def compute_fused_states(
        self, words: torch.Tensor, packing: Packing, thoughts: torch.Tensor | None
    ) -> torch.Tensor:
        if thoughts is not None:
            words = torch.cat([words, gather_rows(thoughts, packing.sentences).to(words.dtype)], 1)
        return self(PackedSequence(words, torch.from_numpy(np.bincount(packing.steps))))[0].data

    def compute_stepwise_states(
        self, words: torch.Tensor, packing: Packing, thoughts: torch.Tensor | None
    ) -> torch.Tensor:
        """Return the states on the CPU, which has no fused GRU. Projecting `thoughts` only once doubles the speed."""
        width = words.shape[1]
        inputs = functional.linear(words, self.weight_ih_l0[:, :width], self.bias_ih_l0)
        if thoughts is not None:
            inputs = inputs + gather_rows(functional.linear(thoughts, self.weight_ih_l0[:, width:]), packing.sentences)
        split_sizes = [2 * self.hidden_size, self.hidden_size]
        state, states = inputs.new_zeros(len(packing.lengths), self.hidden_size), []
        for step in inputs.split(np.bincount(packing.steps).tolist()):
            state = state[: len(step)]
            gates_in, candidate_in = step.split(split_sizes, 1)
            gates, candidate = functional.linear(state, self.weight_hh_l0, self.bias_hh_l0).split(split_sizes, 1)
            reset, update = (gates_in + gates).sigmoid().chunk(2, 1)
            state = torch.lerp(torch.addcmul(candidate_in, reset, candidate).tanh(), state, update)
            states.append(state)
        return torch.cat(states)


class ThoughtEncoder(torch.nn.Module):
    def __init__(self, word_width: int, readers: Sequence[dict[str, Any]], pooling: Sequence[str]) -> None:
        super().__init__()
        self.readers = torch.nn.ModuleList(Gru(word_width, reader["width"]) for reader in readers)
        self._backwards = [reader["backwards"] for reader in readers]
        self._pooling = pooling

    def forward(self, words: torch.Tensor, packing: Packing) -> list[torch.Tensor]:
        """Return each GRU's pooled states. `words` holds the word vectors of the concatenated sentences."""
        thoughts = []
        for reader, backwards in zip(self.readers, self._backwards, strict=True):
            assert isinstance(reader, Gru)
            states = reader.compute_states(gather_rows(words, packing.get_indices(backwards)), packing)
            thoughts.append(torch.cat([_pool_states(states, packing, mode) for mode in self._pooling], 1))
        return thoughts


def gather_rows(rows: torch.Tensor, indices: NDArray[np.int64]) -> torch.Tensor:
    return rows.index_select(0, torch.from_numpy(indices).to(rows.device))


def _pool_states(states: torch.Tensor, packing: Packing, mode: str) -> torch.Tensor:
    sentence_count, max_length = len(packing.lengths), int(packing.lengths.max())
    if mode == "lasttoken":
        ends = np.flatnonzero(packing.steps == packing.lengths[packing.sentences] - 1)
        return gather_rows(states, ends[np.argsort(packing.sentences[ends])]).float()
    if len(states) < sentence_count * max_length:
        indices = torch.from_numpy(packing.steps * sentence_count + packing.sentences).to(states.device)
        # -1 is the lower bound of a GRU state.
        padded = states.new_full((sentence_count * max_length, states.shape[1]), -1 if mode == "max" else 0)
        states = padded.index_copy_(0, indices, states)
    states = states.view(max_length, sentence_count, -1)
    if mode == "max":
        return states.amax(0).float()
    return states.sum(0, dtype=torch.float32) / torch.from_numpy(packing.lengths).to(states.device)[:, None]
