"""Score pairs of texts from 0 to 1, from their vectors and their terms."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import product

import numpy as np
import regex
from rapidfuzz.distance import LCSseq

from sentmill.jobs.inference.weights import Floats
from sentmill.jobs.kinds.deduplication.conflicts import find_conflict
from sentmill.jobs.kinds.deduplication.differences import MAX_TERM_PAIRS, Difference, are_synonyms, find_differences
from sentmill.jobs.kinds.deduplication.encoding import CalibratedEncoder
from sentmill.jobs.kinds.deduplication.lexicon import load_contrasts
from sentmill.jobs.kinds.deduplication.terms import ParsedText, Term, parse_text

# Only exact duplicates score 1.
MAX_INEXACT_SCORE = 0.999
# The factor for a replaced word or an added detail, which keeps a pair under the default threshold.
EDIT_FACTOR = 0.7

_MAX_SENTENCE_TERMS = 50
_SHORT_LEXICAL_WEIGHT = 0.15
_LONG_LEXICAL_WEIGHT = 0.4
_IMBALANCE_WEIGHT = 0.2
# A shared model number closes this fraction of the distance to 1.
_CODE_WEIGHT = 0.4
_MAX_TITLE_STOP_WORDS = 0.2
_MIN_REORDERED_COSINE = 0.4
# The cosine distance for each unit of replaced text. Unrelated words give about 0.7.
_MAX_SYNONYM_SHIFT = 0.4
_MIN_SYNONYM_COSINE = 0.6
_MIN_CAPITALIZED_SYNONYM_COSINE = 0.8
# Above this the tokenizer has made two words one, for example by removing their accents.
_MAX_DISTINCT_COSINE = 0.9999
_MIN_CONFUSABLE_SIMILARITY = 0.6
_MAX_ADDED_TERMS = 2
_MAX_CACHED_TEXT_LENGTH = 1000
_OTHER_SCRIPT = regex.compile(r"(?V1)[\p{L}--\p{Latin}]")
_parse_cached = lru_cache(maxsize=2**14)(parse_text)


@dataclass
class Verdict:
    # Before any `reason` is applied.
    similarity: float
    # What the texts' terms tell against a merge.
    reason: str | None = None
    factor: float = 1
    # For an edited copy: the content terms that only the first has, and those that only the second has.
    replaced: tuple[list[Term], list[Term]] | None = field(default=None, repr=False)

    @property
    def score(self) -> float:
        return round(min(self.similarity * self.factor, MAX_INEXACT_SCORE), 4)


def judge_pairs(encoder: CalibratedEncoder, pairs: Sequence[tuple[str, str]], cosines: Floats) -> list[Verdict]:
    """Return a verdict for each of `pairs`, whose vectors have `cosines`."""
    semantic_scores = encoder.calibrate(cosines).tolist()
    verdicts = [_judge_pair(encoder, *pair, semantic) for pair, semantic in zip(pairs, semantic_scores, strict=True)]
    words = {term.word for verdict in verdicts for terms in verdict.replaced or () for term in terms}
    vectors = encoder.encode_words(words)
    for verdict in verdicts:
        if verdict.replaced and _are_replaced_by_synonyms(encoder, vectors, *verdict.replaced):
            verdict.reason, verdict.factor = None, 1
    return verdicts


def _judge_pair(encoder: CalibratedEncoder, text: str, other_text: str, semantic: float) -> Verdict:
    first, second = _parse(text), _parse(other_text)
    if not first.terms or not second.terms:
        return Verdict(0)
    left, right = find_differences(first, second, encoder.is_word)
    is_copy = _is_edited_copy(left, right)
    # Two sentences that name one order or ticket can still say different things about it.
    shares_code = not first.codes.isdisjoint(second.codes) and _is_title(first) and _is_title(second)
    similarity = _compute_similarity(left, right, semantic, is_copy, shares_code)
    if conflict := find_conflict(left, right, shares_code):
        return Verdict(similarity, conflict, 0)
    if not encoder.is_multilingual and _OTHER_SCRIPT.search(
        "".join(term.word for term in left.content + right.content)
    ):
        return Verdict(similarity, "unreadable words", EDIT_FACTOR)
    if not is_copy:
        return Verdict(similarity)
    if left.content and right.content:
        if len(left.content) * len(right.content) > MAX_TERM_PAIRS or any(
            _are_confusable(encoder, term, other) and not are_synonyms(term, other)
            for term, other in product(left.content, right.content)
        ):
            return Verdict(similarity, "replaced words", EDIT_FACTOR)
        if _is_meaning_preserved(left, right, semantic):
            return Verdict(similarity)
        return Verdict(similarity, "replaced words", EDIT_FACTOR, (left.content, right.content))
    if _has_detail(left, shares_code) or _has_detail(right, shares_code):
        return Verdict(similarity, "added detail", EDIT_FACTOR)
    return Verdict(similarity)


def _parse(text: str) -> ParsedText:
    return parse_text(text) if len(text) > _MAX_CACHED_TEXT_LENGTH else _parse_cached(text)


def _is_title(text: ParsedText) -> bool:
    stop_word_count = sum(not term.is_content for term in text.terms)
    return len(text.terms) <= _MAX_SENTENCE_TERMS and stop_word_count <= _MAX_TITLE_STOP_WORDS * len(text.terms)


def _compute_similarity(
    left: Difference, right: Difference, semantic: float, is_copy: bool, shares_code: bool
) -> float:
    lexical = 1 - (left.unmatched_fraction + right.unmatched_fraction) / 2
    # The vector of a long text shows little more than its topic.
    term_count = max(len(left.text.terms), len(right.text.terms))
    length_fraction = min(max(term_count / _MAX_SENTENCE_TERMS - 1, 0), 1)
    weight = _SHORT_LEXICAL_WEIGHT + (_LONG_LEXICAL_WEIGHT - _SHORT_LEXICAL_WEIGHT) * length_fraction
    similarity = (1 - weight) * semantic + weight * lexical
    # A typo can move a vector far, and a text that the encoder cannot read has none.
    if not left.content and not right.content and (is_copy or semantic >= _MIN_REORDERED_COSINE):
        similarity = max(similarity, lexical**2)
    if shares_code:
        return similarity + _CODE_WEIGHT * (1 - similarity)
    # A rewording leaves as much unmatched on each side. An excess on one side is information that the other lacks.
    return max(similarity - _IMBALANCE_WEIGHT * abs(left.unmatched_fraction - right.unmatched_fraction), 0)


def _is_edited_copy(left: Difference, right: Difference) -> bool:
    """Return whether the texts are one sequence of terms apart from their unmatched content, as in a template."""
    excluded = {term.key for term in left.content + right.content}
    keys, other_keys = ([key for key in side.text.keys if key not in excluded] for side in (left, right))
    aligned_count = LCSseq.similarity(keys, other_keys)
    edit_count = len(keys) + len(other_keys) - 2 * aligned_count - left.respelled_count - right.respelled_count
    has_few_edits = max(len(left.content), len(right.content)) <= _MAX_ADDED_TERMS
    return aligned_count > _MAX_SENTENCE_TERMS or edit_count <= (aligned_count // 5 if has_few_edits else 0)


def _is_meaning_preserved(left: Difference, right: Difference, semantic: float) -> bool:
    """Return whether the replaced words of a sentence move its vector far less than unrelated words would."""
    letters = "".join(term.word for term in left.content + right.content)
    if len(left.text.terms) > _MAX_SENTENCE_TERMS or not (letters.isascii() and letters.isalpha()):
        return False
    if all(any(term.is_capitalized for term in side.content) for side in (left, right)):
        return False
    return 1 - semantic <= _MAX_SYNONYM_SHIFT * (left.unmatched_fraction + right.unmatched_fraction) / 2


def _has_detail(side: Difference, shares_code: bool) -> bool:
    """Return whether the terms that `side` adds to a copy say something. A product's title may add attributes."""
    if shares_code and len(side.text.terms) <= _MAX_SENTENCE_TERMS // 3:
        return False
    terms = side.text.terms
    # A sentence's first word is part of a name only if the next word is capitalized too.
    initial = terms[0] if len(terms) > 1 and not terms[1].is_capitalized else None
    return len(side.content) > _MAX_ADDED_TERMS or any(
        not term.word.isalpha()
        or term.is_number
        or len(term.word) == 1
        or term.key in load_contrasts()
        or (term.is_capitalized and term is not initial)
        for term in side.content
    )


def _are_confusable(encoder: CalibratedEncoder, term: Term, other: Term) -> bool:
    """Return whether the vectors of two words are close because of their spelling, as for ids and rare names."""
    if len(term.word) == len(other.word) == 1 or (term.is_acronym and other.is_acronym):
        return True
    is_spelled_alike = LCSseq.normalized_similarity(term.word, other.word) >= _MIN_CONFUSABLE_SIMILARITY
    return is_spelled_alike and not (encoder.is_word(term.word) and encoder.is_word(other.word))


def _are_replaced_by_synonyms(
    encoder: CalibratedEncoder, vectors: dict[str, Floats], terms: list[Term], other_terms: list[Term]
) -> bool:
    """Return whether each term of the shorter list has a synonym in the other, which has few more terms."""
    terms, other_terms = sorted((terms, other_terms), key=len)
    if len(other_terms) - len(terms) > _MAX_ADDED_TERMS:
        return False
    matrix, other_matrix = (np.array([vectors[term.word] for term in side]) for side in (terms, other_terms))
    return all(
        any(_is_synonym(term, other, cosine) for other, cosine in zip(other_terms, cosines, strict=True))
        for term, cosines in zip(terms, encoder.calibrate(matrix @ other_matrix.T).tolist(), strict=True)
    )


def _is_synonym(term: Term, other: Term, cosine: float) -> bool:
    if are_synonyms(term, other):
        return True
    # Two names, like two symbols, can have close vectors.
    is_capitalized = term.is_capitalized and other.is_capitalized
    min_cosine = _MIN_CAPITALIZED_SYNONYM_COSINE if is_capitalized else _MIN_SYNONYM_COSINE
    return min_cosine <= cosine < _MAX_DISTINCT_COSINE and term.word.isalpha() and other.word.isalpha()
