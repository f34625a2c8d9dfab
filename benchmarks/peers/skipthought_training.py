"""Skip-thoughts in plain PyTorch: padded batches, decoders run one step at a time, and a full softmax.

Prints triples per second. It uses Sentmill's sizes and corpus, so only the computation differs.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from sentmill.jobs.kinds.skipthought.corpus import CORPUS_FILES, Corpus
from sentmill.jobs.kinds.skipthought.spec import DEFAULT_WORD_WIDTH, SkipThoughtSpec

SPEC = SkipThoughtSpec(name="peer")
PADDING = -100


class SkipThoughts(nn.Module):
    def __init__(self, vocabulary_size: int) -> None:
        super().__init__()
        self.embeddings = nn.Embedding(vocabulary_size, DEFAULT_WORD_WIDTH)
        self.encoder = nn.GRU(DEFAULT_WORD_WIDTH, SPEC.width // 2, bidirectional=True)
        self.decoders = nn.ModuleList(nn.GRUCell(DEFAULT_WORD_WIDTH + SPEC.width, SPEC.decoder_width) for _ in range(2))
        self.output = nn.Linear(SPEC.decoder_width, vocabulary_size)

    def forward(self, previous: torch.Tensor, center: torch.Tensor, following: torch.Tensor) -> torch.Tensor:
        thought = self.encoder(self.embeddings(center.clamp(min=0)))[0].amax(0)
        loss = torch.zeros(())
        for decoder, sentences in zip(self.decoders, (previous, following), strict=True):
            vectors, state = self.embeddings(sentences.clamp(min=0)), None
            for inputs, words in zip([torch.zeros_like(vectors[0]), *vectors[:-1]], sentences, strict=True):
                state = decoder(torch.cat([inputs, thought], 1), state)
                loss = loss + nn.functional.cross_entropy(self.output(state), words, ignore_index=PADDING)
        return loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--steps", type=int, default=12)
    options = parser.parse_args()
    corpus, rng = Corpus({name: str(options.corpus / name) for name in CORPUS_FILES}), np.random.default_rng(0)
    network = SkipThoughts(len(corpus.words))
    optimizer = torch.optim.Adam(network.parameters())

    def build_padded_batch(indices: np.ndarray) -> torch.Tensor:
        words, lengths = corpus.get_sentences(indices, SPEC.max_length)
        return pad_sequence(list(torch.from_numpy(words).split(lengths.tolist())), padding_value=PADDING)

    for step in range(-2, options.steps):
        if step == 0:  # The first steps only warm up.
            started = time.perf_counter()
        centers = rng.choice(corpus.train, SPEC.batch_size)
        network(*(build_padded_batch(centers + offset) for offset in (-1, 0, 1))).backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
    print(options.steps * SPEC.batch_size / (time.perf_counter() - started))


if __name__ == "__main__":
    main()
