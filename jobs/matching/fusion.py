"""Join the similarities of a query and a corpus text into one score from 0 to 1.

The score is a weighted mean that depends on no other candidate, so it is comparable between queries.
"""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sentmill.jobs.corpus.index import sample_indices
from sentmill.jobs.inference.weights import Floats
from sentmill.jobs.matching.spec import Method
from sentmill.jobs.matching.terms import TermKind, split_words

DENSE = "dense"
TERM_KINDS: tuple[TermKind, ...] = ("words", "trigrams")
SIMILARITIES = (DENSE, *TERM_KINDS)

# The weights of `SIMILARITIES` for three kinds of text. An encoder hardly distinguishes two model numbers or names,
# is at its best on sentences, and averages away the details of a passage.
_RECORD_WEIGHTS = np.array([0.2, 0.05, 0.75])
_SENTENCE_WEIGHTS = np.array([0.7, 0.18, 0.12])
_PASSAGE_WEIGHTS = np.array([0.43, 0.43, 0.14])
# From records to prose, and from sentences to passages, the weights change linearly over these ranges.
_FUNCTION_WORD_FRACTIONS, _WORDS_PER_TEXT = (0.02, 0.07), (30, 100)
# Frequent in prose and rare in names, addresses and product titles.
_FUNCTION_WORDS = """
    the an is are was were be been has have had does did this that these those which what who how why when where
    my me you your he his she her it its we our they their not there can could would should
    der die das ist ein eine einen nicht ich wie  le les est une je qui pas  los las es una que por como  che non sono
    het een niet  uma nao  и в на не что это как  的 了 是 在 吗  は を に  في من  है के
"""
# Added to a sample's size, so that one word does not make a few short queries count as prose.
_PRIOR_WORD_COUNT = 30
_SAMPLE_ROWS, _MAX_SAMPLED_CHARACTERS = 1000, 2000
# Cosines under the floor keep their order within twice this score.
_TAIL_SLOPE = 0.005


def choose_weights(method: Method, query_texts: pa.ChunkedArray, corpus_texts: pa.ChunkedArray) -> dict[str, float]:
    """Return the weights of the similarities that `method` uses. They sum to 1."""
    if method == "dense":
        return {DENSE: 1.0}
    (query_fraction, _), (corpus_fraction, word_count) = map(_measure_words, (query_texts, corpus_texts))
    prose = np.interp(max(query_fraction, corpus_fraction), _FUNCTION_WORD_FRACTIONS, (0, 1))
    passage = np.interp(word_count, _WORDS_PER_TEXT, (0, 1))
    # Trigrams cover only the start of a text, so very long texts are passages in any language.
    prose = max(prose, np.interp(word_count, (_WORDS_PER_TEXT[1], 2 * _WORDS_PER_TEXT[1]), (0, 1)))
    prose_weights = (1 - passage) * _SENTENCE_WEIGHTS + passage * _PASSAGE_WEIGHTS
    weights = dict(zip(SIMILARITIES, ((1 - prose) * _RECORD_WEIGHTS + prose * prose_weights).tolist(), strict=True))
    if method == "lexical":
        del weights[DENSE]
    return {name: weight / sum(weights.values()) for name, weight in weights.items()}


def fuse_similarities(weights: Mapping[str, float], similarities: Mapping[str, Floats], floor: float) -> Floats:
    """Return the weighted mean of `similarities`, which are overwritten. `floor` is the cosine of unrelated texts."""
    total: Floats | None = None
    for name, weight in weights.items():
        values = similarities[name]
        if name == DENSE:
            np.maximum((values - floor) * (1 / (1 - floor)), (values + 1) * _TAIL_SLOPE, out=values)
        np.minimum(values, 1, out=values)
        values *= weight
        total = values if total is None else np.add(total, values, out=total)
    assert total is not None
    return total


def _measure_words(texts: pa.ChunkedArray) -> tuple[float, float]:
    """Return the fraction of function words, and the words per text, in a sample of `texts`."""
    sample = texts.take(sample_indices(len(texts), _SAMPLE_ROWS))
    words = split_words(pc.utf8_slice_codeunits(sample, 0, _MAX_SAMPLED_CHARACTERS)).flatten()
    words = words.filter(pc.not_equal(words, ""))
    function_word_count = pc.is_in(words, pa.array(_FUNCTION_WORDS.split(), words.type)).true_count
    return function_word_count / (len(words) + _PRIOR_WORD_COUNT), len(words) / max(len(sample), 1)
