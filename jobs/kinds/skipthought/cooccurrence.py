"""Initial word vectors from co-occurrence counts, which take seconds to compute instead of hours of training."""

from typing import Any

import numpy as np
from Stemmer import Stemmer

from sentmill.jobs.inference.pooling import normalize_vectors
from sentmill.jobs.inference.weights import Floats
from sentmill.jobs.kinds.skipthought.corpus import Corpus, compute_noise_distribution

_WINDOW_SIZE = 4
# The size of the sample, drawn as contiguous spans across the corpus. It bounds memory use.
_MAX_TOKENS = 3_500_000
# The weight of a stem's vector, relative to that of each of its words.
_STEM_WEIGHT = 2


def compute_cooccurrence_vectors(corpus: Corpus, dimension: int, seed: int) -> tuple[Floats, np.ndarray]:
    """Return a vector for each word, and a mask of the words that have one.

    The vectors are the truncated SVD of the positive pointwise mutual information (Levy and Goldberg, 2014).
    """
    from scipy.sparse import coo_array
    from sklearn.utils.extmath import randomized_svd

    tokens, word_count = corpus.sample(_MAX_TOKENS), len(corpus.words)
    if word_count <= dimension:  # The SVD needs more words than dimensions.
        return np.zeros((word_count, dimension), np.float32), np.zeros(word_count, bool)
    counts: Any = sum(
        coo_array(
            (np.full(len(tokens[offset:]), 1 / offset, np.float32), (tokens[:-offset], tokens[offset:])),
            (word_count, word_count),
        ).tocsr()
        for offset in range(1, _WINDOW_SIZE + 1)
    )
    pairs = coo_array(counts + counts.T)
    totals = pairs.sum(1)
    pairs.data = np.log(pairs.data / totals[pairs.row] / compute_noise_distribution(totals)[pairs.col]).clip(min=0)
    ppmi = pairs.tocsr().astype(np.float32)
    ppmi.eliminate_zeros()
    left_vectors, singular_values, _ = randomized_svd(ppmi, dimension, n_iter=2, random_state=seed)
    vectors = left_vectors * np.sqrt(singular_values)
    return normalize_vectors(vectors - vectors.mean(0)), ppmi.sum(1) > 0


def smooth_by_stem(vectors: Floats, corpus: Corpus, language: str) -> Floats:
    """Move each word's vector towards the mean of its stem's words, as a rare form has few co-occurrences."""
    try:
        stemmer = Stemmer(language, 0)
    except KeyError:  # Snowball has no stemmer for `language`.
        return vectors
    stem_ids = np.unique(stemmer.stemWords(corpus.words), return_inverse=True)[1]
    stem_vectors = np.zeros_like(vectors)
    np.add.at(stem_vectors, stem_ids, vectors * np.sqrt(corpus.counts, dtype=np.float32)[:, None])
    return normalize_vectors(vectors + _STEM_WEIGHT * normalize_vectors(stem_vectors)[stem_ids])
