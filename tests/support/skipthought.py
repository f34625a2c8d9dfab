"""Tiny skip-thought encoders and word-vector files."""

import numpy as np

from tests.support.models import WORDS, generate_sentences


def save_skip_thought(directory, words=WORDS, **options):
    """Save an encoder with random weights. Return its directory and its network."""
    import torch

    from sentmill.jobs.inference.tokenization.lexicon import SPECIAL_WORDS
    from sentmill.jobs.kinds.skipthought.network import SkipThoughts
    from sentmill.jobs.kinds.skipthought.spec import SkipThoughtSpec

    torch.manual_seed(0)
    spec = SkipThoughtSpec(**{"name": "m", "width": 12, "word_width": 8, "decoder_width": 6} | options)
    size = len(words) + 2
    network = SkipThoughts(
        spec, np.ones(size, int), np.zeros((size, spec.word_width), np.float32), np.zeros(size, bool)
    )
    network.save(directory, [*SPECIAL_WORDS, *words])
    return directory, network


def write_documents(directory, count=2, sentence_count=600):
    directory.mkdir()
    for number in range(count):
        (directory / f"{number}.txt").write_text(
            " ".join(f"{text.capitalize()}!" for text in generate_sentences(sentence_count, number))
        )


def write_vectors(path, words, width=6):
    """Write random vectors in GloVe's text format, and return them."""
    vectors = np.random.default_rng(0).normal(size=(len(words), width)).round(4)
    path.write_text("".join(f"{word} {' '.join(map(str, row))}\n" for word, row in zip(words, vectors, strict=True)))
    return vectors


def generate_rated_rows(count, seed=0, low=1, high=5):
    """Return pairs whose rating rises with the number of shared words."""
    rng = np.random.default_rng(seed)
    rows = [("id", "first", "second", "score")]
    for row in range(count):
        words, shared_count = rng.permutation(WORDS).tolist(), int(rng.integers(5))
        rows.append(
            (
                row,
                " ".join(words[:4]),
                " ".join(words[:shared_count] + words[4 + shared_count : 8]),
                low + (high - low) * shared_count / 4,
            )
        )
    return rows
