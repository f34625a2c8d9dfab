"""Lexical evidence that two texts state different things, however similar their vectors are."""

from itertools import pairwise

from sentmill.jobs.kinds.deduplication.differences import MAX_TERM_PAIRS, Difference, are_opposites
from sentmill.jobs.kinds.deduplication.lexicon import AUXILIARIES, CONJUNCTIONS, PRONOUNS, VARIANT_SUFFIXES
from sentmill.jobs.kinds.deduplication.terms import NEGATION, ParsedText, Term

_MAX_SHORT_TEXT_TERMS = 15
_DIRECTIONS = ("from", "to")
_ARTICLES = ("a", "an", "the")
_PASSIVE_AUXILIARIES = ("is", "are", "was", "were", "be", "been", "got")
# The words whose two arguments can change places.
_SYMMETRIC_KEYS = CONJUNCTIONS | {"is", "are", "was", "were", "said", "with"}


def find_conflict(left: Difference, right: Difference, shares_code: bool) -> str | None:
    """Return why the texts are not duplicates at any threshold, or None.

    Texts that share a model number may list their words in any order.
    """
    if _is_negation_different(left, right):
        return "negation"
    for reason, select in (("different numbers", _select_numbers), ("different codes", _select_code_terms)):
        if select(left) and select(right):
            return reason
    if _has_variant_suffix(left) or _has_variant_suffix(right):
        return "different codes"
    if left.text.addresses - right.text.addresses and right.text.addresses - left.text.addresses:
        return "different codes"
    if _are_names_different(left, right) or _differ_by_name_ending(left.text, right.text, shares_code):
        return "different names"
    if _is_inversion(left.text, right.text) or _is_inversion(right.text, left.text):
        return "question"
    if len(left.unmatched) * len(right.unmatched) <= MAX_TERM_PAIRS and any(
        are_opposites(term, other) for term in left.unmatched for other in right.unmatched
    ):
        return "opposite words"
    if left.text.keys != right.text.keys and not shares_code and _are_roles_swapped(left.text, right.text):
        return "swapped roles"
    return None


def _are_names_different(left: Difference, right: Difference) -> bool:
    """Return whether each text has a name that the other lacks, in a short text or next to the same term."""
    names, other_names = ({term.key for term in side.unmatched} & side.text.names for side in (left, right))
    if not names or not other_names:
        return False
    if min(len(left.text.terms), len(right.text.terms)) <= _MAX_SHORT_TEXT_TERMS:
        return True
    return not _find_contexts(left.text, names).isdisjoint(_find_contexts(right.text, other_names))


def _differ_by_name_ending(first: ParsedText, second: ParsedText, shares_code: bool) -> bool:
    """Return whether the texts have two names with one stem, such as Ann and Anne, or Adam and Adams."""
    words, other_words = ({term.word for term in text.terms if term.is_capitalized} for text in (first, second))
    unshared = words ^ other_words
    # A sentence's first word, or a word in a product's title, may be a plural.
    singulars = set() if shares_code else unshared - {first.terms[0].word, second.terms[0].word}
    return any(
        len(word) > 2 and (f"{word}e" in unshared or (word in singulars and f"{word}s" in unshared))
        for word in unshared
    )


def _is_inversion(question: ParsedText, statement: ParsedText) -> bool:
    """Return whether `question` is `statement` with its auxiliary verb moved to the front."""
    starts_with_verb = question.terms[0].word in AUXILIARIES and statement.terms[0].word not in AUXILIARIES
    return starts_with_verb and question.counts == statement.counts


def _find_contexts(text: ParsedText, keys: set[str]) -> set[tuple[str, str]]:
    """Return the pairs of consecutive keys in which one of `keys` occurs, with that one blanked."""
    pairs = list(pairwise("" if key in keys else key for key in text.keys if key not in _ARTICLES))
    return {pair for pair in pairs if pair.count("") == 1}


def _has_variant_suffix(side: Difference) -> bool:
    """Return whether an unmatched term follows a number and marks a product's variant, as in `14 Pro`."""
    suffixes = VARIANT_SUFFIXES.intersection(term.word for term in side.unmatched)
    return bool(suffixes) and any(
        (term.is_number or term.word in VARIANT_SUFFIXES) and following.word in suffixes
        for term, following in pairwise(side.text.terms)
    )


def _select_numbers(side: Difference) -> list[Term]:
    return [term for term in side.unmatched if term.is_number]


def _select_code_terms(side: Difference) -> list[Term]:
    return [term for term in side.unmatched if any(term.word in code for code in side.text.codes) and term.is_content]


def _is_negation_different(left: Difference, right: Difference) -> bool:
    """Return whether one text has more negations, or each negates a term that the other states."""
    first, second = left.text, right.text
    if first.counts[NEGATION] != second.counts[NEGATION]:
        return True
    if not first.counts[NEGATION]:
        return False
    negated, other_negated = _find_negated_keys(first), _find_negated_keys(second)
    return bool((negated - other_negated) & second.counts.keys() and (other_negated - negated) & first.counts.keys())


def _find_negated_keys(text: ParsedText) -> set[str]:
    """Return the key after each negation. In a question such as "isn't my card valid" that is not the negated one."""
    return {term.key for previous, term in pairwise(text.terms) if previous.key == NEGATION and term.is_content}


def _are_roles_swapped(first: ParsedText, second: ParsedText) -> bool:
    """Return whether two terms that both texts have exchange their roles."""
    terms, other_terms = _trim_common_ends(first, second)
    sources, targets = (_find_objects(first, direction) for direction in _DIRECTIONS)
    other_sources, other_targets = (_find_objects(second, direction) for direction in _DIRECTIONS)
    if (sources - targets) & (other_targets - other_sources) or (targets - sources) & (other_sources - other_targets):
        return True
    numbers, other_numbers = (
        {(term.key, following.key) for term, following in pairwise(side) if term.is_number and following.is_number}
        for side in (terms, other_terms)
    )
    if any((following, key) in other_numbers for key, following in numbers - other_numbers):
        return True
    if _has_agent(first) != _has_agent(second):  # The passive voice reverses the order of the same roles.
        return _is_object_made_agent(first, second) or _is_object_made_agent(second, first)
    return _has_pivot(terms, other_terms)


def _trim_common_ends(first: ParsedText, second: ParsedText) -> tuple[list[Term], list[Term]]:
    """Return the terms from the first difference to the last."""
    pairs = zip(first.keys, second.keys, strict=False)
    start = next((index for index, (key, other) in enumerate(pairs) if key != other), 0)
    pairs = zip(reversed(first.keys[start:]), reversed(second.keys[start:]), strict=False)
    end = next((index for index, (key, other) in enumerate(pairs) if key != other), 0)
    return first.terms[start : len(first.terms) - end], second.terms[start : len(second.terms) - end]


def _find_objects(text: ParsedText, preposition: str) -> set[str]:
    """Return the keys of the first content term after each `preposition`."""
    if preposition not in text.counts:
        return set()
    keys = [term.key for term in text.terms if term.is_content or term.key in PRONOUNS or term.key == preposition]
    return {key for previous, key in pairwise(keys) if previous == preposition}


def _has_pivot(terms: list[Term], other_terms: list[Term]) -> bool:
    """Return whether some `X pivot Y` of `terms` is `Y pivot X` in `other_terms`. Moving a phrase makes no pivot."""
    positions, other_positions = _index_unique_keys(terms), _index_unique_keys(other_terms)
    ranks = {key: rank for rank, key in enumerate(key for key in other_positions if key in positions)}
    # The maximal runs of shared terms that are consecutive in both texts.
    runs: list[list[Term]] = []
    for key, position in positions.items():
        if key in ranks:
            if not runs or ranks[runs[-1][-1].key] + 1 != ranks[key]:
                runs.append([])
            runs[-1].append(terms[position])
    for before, pivot, after in zip(runs, runs[1:], runs[2:], strict=False):
        is_reversed = all(
            ranks[run[0].key] == ranks[later[-1].key] + 1 for run, later in pairwise((before, pivot, after))
        )
        are_arguments = all(any(term.is_content or term.key in PRONOUNS for term in run) for run in (before, after))
        if is_reversed and are_arguments and any(term.key not in _SYMMETRIC_KEYS for term in pivot):
            return True
    return False


def _index_unique_keys(terms: list[Term]) -> dict[str, int]:
    """Return the first position of each key, in order, without articles."""
    positions: dict[str, int] = {}
    for position, term in enumerate(terms):
        if term.key not in _ARTICLES:
            positions.setdefault(term.key, position)
    return positions


def _has_agent(text: ParsedText) -> bool:
    return "by" in text.counts and not text.counts.keys().isdisjoint(_PASSIVE_AUXILIARIES)


def _is_object_made_agent(active: ParsedText, passive: ParsedText) -> bool:
    """Return whether `active` has some `VERB X` and `passive` has `VERB by X`."""
    keys = [term.key for term in passive.terms if term.is_content or term.key in PRONOUNS or term.key == "by"]
    agents = {(verb, agent) for verb, key, agent in zip(keys, keys[1:], keys[2:], strict=False) if key == "by"}
    return not agents.isdisjoint(pairwise(key for key in active.keys if key not in _ARTICLES))
