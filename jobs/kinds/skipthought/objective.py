"""The skip-thought training objective, on triples of consecutive sentences sampled from the corpus on disk."""

import math
from collections.abc import Callable

import numpy as np
import torch
from accelerate import Accelerator

from sentmill.jobs.inference.torch.recurrent import Packing
from sentmill.jobs.kinds.skipthought.corpus import Corpus, IntArray, compute_noise_distribution
from sentmill.jobs.kinds.skipthought.network import Sentences
from sentmill.jobs.kinds.skipthought.spec import SkipThoughtSpec

_NOISE_WORD_COUNT = 256


class TripleObjective:
    def __init__(
        self, accelerator: Accelerator, network: torch.nn.Module, corpus: Corpus, spec: SkipThoughtSpec
    ) -> None:
        self.network, self.row_count = network, min(len(corpus.train), spec.epoch_triples or len(corpus.train))
        self._accelerator, self._corpus, self._spec = accelerator, corpus, spec
        self._noise_cdf = compute_noise_distribution(corpus.counts).cumsum()
        # The loss is normalized to about one token's, so that it is comparable across corpora.
        sample_lengths = corpus.get_sentences(corpus.train[:: max(1, len(corpus.train) // 2000)], spec.max_length)[1]
        self._words_per_triple = (
            float(sample_lengths.mean()) * (2 + spec.reconstruction) * len(spec.build_reader_configs())
        )

    def create_epoch_sampler(self, batch_size: int, rng: np.random.Generator) -> Callable[[int], list[int]]:
        """Return a function from a step to its row indices.

        A stride coprime to the triple count visits no triple twice, separates neighbors, and needs no permutation in
        memory.
        """
        triple_count, rows = len(self._corpus.train), range(self.row_count)
        start, stride = int(rng.integers(triple_count)), int(triple_count * (0.382 + rng.uniform(-0.001, 0.001)))
        while math.gcd(stride, triple_count) != 1:
            stride += 1
        return lambda step: [(start + row * stride) % triple_count for row in rows[step * batch_size :][:batch_size]]

    def compute_loss(self, network: torch.nn.Module, rows: list[int], rng: np.random.Generator) -> torch.Tensor:
        return self._compute_loss(network, self._corpus.train[rows], rng)

    @torch.no_grad()
    def validate(self) -> dict[str, float]:
        """Return the mean validation loss. Every call uses the same noise words."""
        centers, validation_batch_size, rng = self._corpus.valid, self._spec.batch_size, np.random.default_rng(0)
        if not len(centers):
            return {}
        self.network.eval()
        total_loss = sum(
            self._compute_loss(self.network, centers[start : start + validation_batch_size], rng)
            for start in range(0, len(centers), validation_batch_size)
        )
        # Averaged across ranks, so that all make the same early-stopping decision.
        loss = float(self._accelerator.reduce(total_loss, "mean")) / len(centers)
        return {"loss": loss}

    def _compute_loss(self, network: torch.nn.Module, centers: IntArray, rng: np.random.Generator) -> torch.Tensor:
        triple = (self._corpus.get_sentences(centers + offset, self._spec.max_length) for offset in (-1, 0, 1))
        noise = np.searchsorted(self._noise_cdf[:-1], rng.random(_NOISE_WORD_COUNT))
        return (
            network(*(Sentences(words, Packing.from_lengths(lengths)) for words, lengths in triple), noise)
            / self._words_per_triple
        )
