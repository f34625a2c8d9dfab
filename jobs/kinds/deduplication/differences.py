"""The terms that each of two texts has and the other lacks, after spelling variants are matched."""

import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

from rapidfuzz.distance import OSA

from sentmill.jobs.kinds.deduplication.lexicon import NEGATING_PREFIXES, OPPOSITE_PREFIXES, load_contrasts
from sentmill.jobs.kinds.deduplication.terms import ParsedText, Term

# Matching unmatched terms pairwise is quadratic, so it is skipped beyond this many pairs.
MAX_TERM_PAIRS = 2500
# 1.5 and 15 differ, but a longer number may be an id, written with or without hyphens.
_MAX_SPLIT_AMOUNT_LENGTH = 6
_STOP_WORD_WEIGHT = 0.25
_VOWELS = frozenset("aeiou")
_MIN_TYPO_LENGTH = 4
_MIN_NAME_TYPO_LENGTH = 9


@dataclass
class Difference:
    """One text's side of a comparison."""

    text: ParsedText
    # Its terms that the other text lacks, or has fewer times.
    unmatched: list[Term]
    # The number of its terms that match the other text only in another spelling.
    respelled_count: int = 0

    @cached_property
    def content(self) -> list[Term]:
        return [term for term in self.unmatched if term.is_content]

    @cached_property
    def unmatched_fraction(self) -> float:
        return _weigh_terms(self.unmatched) / _weigh_terms(self.text.terms)


def find_differences(
    first: ParsedText, second: ParsedText, is_word: Callable[[str], bool]
) -> tuple[Difference, Difference]:
    """Return both sides. `is_word` tells a common word from a possible typo."""
    left, right = Difference(first, _list_surplus(first, second)), Difference(second, _list_surplus(second, first))
    if first.codes & second.codes:  # A product's title may repeat its model number.
        left.unmatched = [term for term in left.unmatched if term.key not in second.counts]
        right.unmatched = [term for term in right.unmatched if term.key not in first.counts]
    if left.unmatched and right.unmatched:
        _match_compounds(left, right)
        _match_compounds(right, left)
    if 0 < len(left.unmatched) * len(right.unmatched) <= MAX_TERM_PAIRS:
        _match_typos(left, right, is_word)
    return left, right


def _weigh_terms(terms: list[Term]) -> float:
    return sum([1 if term.is_content else _STOP_WORD_WEIGHT for term in terms])


def _list_surplus(text: ParsedText, other: ParsedText) -> list[Term]:
    remaining, surplus = dict(other.counts), []
    for term in text.terms:
        if remaining.get(term.key):
            remaining[term.key] -= 1
        else:
            surplus.append(term)
    return surplus


def _match_compounds(joined: Difference, split: Difference) -> None:
    """Match a word of `joined`, such as login, with two or three consecutive words of `split`."""
    words = {
        term.word: term for term in joined.unmatched if not term.is_number or len(term.word) > _MAX_SPLIT_AMOUNT_LENGTH
    }
    terms = split.text.terms
    starts = {word[:length] for word in words for length in range(1, min(len(word), 16))}
    for index, term in enumerate(terms):
        if term.word not in starts:
            continue
        for pieces in (terms[index : index + 2], terms[index : index + 3]):
            if len(pieces) > 1 and (compound := words.pop("".join(piece.word for piece in pieces), None)):
                joined.unmatched.remove(compound)
                joined.respelled_count += 1
                split.respelled_count += len(pieces)
                for piece in pieces:
                    if piece in split.unmatched:
                        split.unmatched.remove(piece)


def _match_typos(left: Difference, right: Difference, is_word: Callable[[str], bool]) -> None:
    for term in list(left.unmatched):
        for other in right.unmatched:
            if _is_typo(term, other, left, right, is_word):
                left.unmatched.remove(term)
                right.unmatched.remove(other)
                left.respelled_count += 1
                right.respelled_count += 1
                break


def _is_typo(term: Term, other: Term, left: Difference, right: Difference, is_word: Callable[[str], bool]) -> bool:
    """Return whether two terms, or their stems, are one edit apart and are one word."""
    words = spellings = term.word, other.word
    if term.word.isascii() != other.word.isascii() and _remove_accents(term.word) == _remove_accents(other.word):
        return True
    if OSA.distance(*words, score_cutoff=1) > 1 and OSA.distance(*(spellings := (term.key, other.key))) > 1:
        return False
    if term.is_number or other.is_number or (term.is_acronym and other.is_acronym) or are_opposites(term, other):
        return False
    if term.word[:-1] == other.word[:-1] and {term.word[-1], other.word[-1]} <= _VOWELS:  # Kristina and Kristine.
        return False
    if any(word in code for word in words for code in left.text.codes | right.text.codes):
        return False
    is_transposed = sorted(spellings[0]) == sorted(spellings[1])
    is_doubled = len({tuple(letter for letter, _ in groupby(spelling)) for spelling in spellings}) == 1
    length = max(map(len, spellings))
    if length < _MIN_TYPO_LENGTH and term.is_content and other.is_content:
        return False
    known_count = sum(map(is_word, words))
    if is_transposed or is_doubled:
        return known_count < 2 or length >= _MIN_NAME_TYPO_LENGTH
    if spellings != words:
        return False
    if term.key in left.text.names or other.key in right.text.names or (term.is_capitalized and other.is_capitalized):
        return known_count == 1 and length >= _MIN_NAME_TYPO_LENGTH - 2
    return known_count == 1 or (not known_count and length >= _MIN_NAME_TYPO_LENGTH)


def _remove_accents(word: str) -> str:
    return "".join(letter for letter in unicodedata.normalize("NFD", word) if not unicodedata.combining(letter))


def are_synonyms(term: Term, other: Term) -> bool:
    contrasts = load_contrasts()
    return not contrasts.get(term.key, {}).items().isdisjoint(contrasts.get(other.key, {}).items())


def are_opposites(term: Term, other: Term) -> bool:
    """Return whether the terms are different values of one contrast set, or differ by a negating affix."""
    contrasts = load_contrasts()
    if (values := contrasts.get(term.key)) and (other_values := contrasts.get(other.key)):
        return any(other_values.get(index, value) != value for index, value in values.items())
    return _is_negated_form(term, other) or _is_negated_form(other, term)


def _is_negated_form(term: Term, base: Term) -> bool:
    if term.key[-2:] != base.key[-2:]:
        return term.word.endswith("less") and base.word == term.word.removesuffix("less") + "ful"
    if len(base.word) > 3 and term.key.endswith(base.key) and term.key.removesuffix(base.key) in NEGATING_PREFIXES:
        return True
    return any(
        term.key.startswith(prefix) and base.key == opposite + term.key.removeprefix(prefix)
        for prefix, opposite in OPPOSITE_PREFIXES
    )
