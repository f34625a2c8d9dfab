"""Keywords and names: phrases that are frequent in a cluster, rare in the others, and near its centroid."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

import numpy as np
import regex

from sentmill.jobs.corpus.vectors import Indices
from sentmill.jobs.corpus.words import ADDRESS, UNSPACED_SCRIPTS, stem_word
from sentmill.jobs.inference.weights import Floats
from sentmill.storage.tables.columns import normalize_name

# Each of these characters is a token.
_UNSPACED = f"[{UNSPACED_SCRIPTS}]"
_UNSPACED_CHARACTER = regex.compile(_UNSPACED)
_WORD = rf"(?>[[\p{{L}}\p{{M}}]--{_UNSPACED}]{{1,30}}(?:['-]\p{{L}}{{1,30}}){{0,2}})(?![\w--{_UNSPACED}])"
# The alternatives outside the group end a phrase: URLs, addresses, markup, tokens with digits, and punctuation.
_TOKEN = regex.compile(
    rf"(?V1){ADDRESS}|</?\w[^<>]{{0,200}}>|(?:&#?|#)\w{{2,6}};"
    rf"|({_UNSPACED}\p{{M}}*|{_WORD})|[\w--{_UNSPACED}]+|\S"
)
# A phrase neither starts nor ends with one of these. Other languages' function words are frequent in every cluster,
# and so score low.
_FUNCTION_WORDS = frozenset(
    """a about after again all also am an and another any anything are aren't as at be because been before being
    but by can can't cannot come could couldn't did didn't do does doesn't doing don't even ever for from get
    gets getting go going got had has hasn't have haven't having he help her here him his how i i'd i'll i'm
    i've if in into is isn't it it's its just know like made make many may me might more most much must my need
    never no not now of on one only or our per please said same says see she should so some someone something
    still such take tell than that that's the their them then there there's these they think this those to too
    tried try trying us use used using very want was wasn't way we were what what's when where which while who
    whom why will with won't would yet you you're your
    """.split()  # noqa: SIM905
)
# These end a phrasal verb, but start no phrase.
_PARTICLES = frozenset(("up", "out", "off", "down", "over"))
_MAX_PHRASE_TOKENS = 3
_KEYWORD_COUNT = 8
# The phrases that are embedded: this many in all, within the limits for each cluster.
_CANDIDATE_COUNT, _CANDIDATE_LIMITS = 1500, (20, 150)
# In a cluster of more texts, a phrase must occur in two.
_SMALL_CLUSTER_SIZE = 20
# A phrase must be this many times as frequent in its cluster as outside it, which excludes boilerplate.
_MIN_LIFT = 1.5
# In a cluster that is not small, its count must also exceed the expected one by this many standard deviations.
_MIN_Z_SCORE = 3
# A name takes keywords until it has this many words.
_NAME_WORDS = 3
# A phrase's score is its lexical score times its cosine with the centroid, to this power.
_COSINE_EXPONENT = 3


def find_keywords(
    texts: Sequence[str], labels: Indices, centroids: Floats, embed_phrases: Callable[[list[str]], Floats]
) -> list[list[str]]:
    """Return each cluster's keywords, best first. No keyword's words are all in earlier ones."""
    counts: list[Counter[str]] = [Counter() for _ in centroids]
    for text, label in zip(texts, labels.tolist(), strict=True):
        counts[label].update(set(extract_phrases(text)))
    totals: Counter[str] = Counter()
    for cluster_counts in counts:
        totals.update(cluster_counts)
    candidate_count = int(np.clip(_CANDIDATE_COUNT // len(counts), *_CANDIDATE_LIMITS))
    candidates = [
        dict(islice(_score_phrases(cluster_counts, size, totals, len(texts)).items(), candidate_count))
        for cluster_counts, size in zip(counts, np.bincount(labels).tolist(), strict=True)
    ]
    rows = {phrase: row for row, phrase in enumerate(sorted(set().union(*candidates)))}
    if not rows:
        return [[] for _ in centroids]
    vectors, keywords = np.nan_to_num(embed_phrases(list(rows))), []
    for scores, centroid in zip(candidates, centroids, strict=True):
        # Relative to the phrases of all clusters, since some encoders give every pair a high cosine.
        cosines = vectors @ centroid
        cosines = np.maximum(cosines - cosines.min(), 1e-3)
        ranked = sorted(scores, key=lambda phrase: -scores[phrase] * cosines[rows[phrase]] ** _COSINE_EXPONENT)
        keywords.append(_drop_repetitions(ranked)[:_KEYWORD_COUNT])
    return keywords


def build_names(keywords: Sequence[Sequence[str]]) -> list[str]:
    """Return a distinct name for each list of keywords, from as few as it takes. Earlier lists get shorter names."""
    names, used_keys = [], set()
    for number, phrases in enumerate(keywords, 1):
        selected: list[str] = []
        for phrase in phrases:
            stems = _get_stems(" ".join(selected))
            if len(stems) >= _NAME_WORDS and frozenset(stems) not in used_keys:
                break
            if not stems & (phrase_stems := _get_stems(phrase)):
                selected.append(phrase)
            elif len(selected) == 1 and stems < phrase_stems:
                selected = [phrase]
        key = frozenset(_get_stems(" ".join(selected)))
        # No keyword has a digit, so a numbered name is distinct.
        is_distinct = key and key not in used_keys
        names.append(", ".join(selected) if is_distinct else f"{', '.join(selected) or 'topic'} {number}")
        used_keys.add(key)
    return names


def extract_phrases(text: str) -> Iterator[str]:
    """Yield the lower-case phrases of up to `_MAX_PHRASE_TOKENS` tokens in `text`."""
    tokens = _TOKEN.findall(text.lower().replace("’", "'"))
    for start, first in enumerate(tokens):
        if not first or first in _FUNCTION_WORDS or first in _PARTICLES:
            continue
        is_unspaced, phrase = _is_unspaced(first), ""
        for token in tokens[start : start + _MAX_PHRASE_TOKENS + is_unspaced]:
            if not token or _is_unspaced(token) != is_unspaced:
                break
            phrase += token if is_unspaced or not phrase else f" {token}"
            if token not in _FUNCTION_WORDS and len(phrase if is_unspaced else token) > 1:
                yield phrase


def _is_unspaced(token: str) -> bool:
    return not token.isascii() and bool(_UNSPACED_CHARACTER.match(token))


def _score_phrases(counts: Counter[str], size: int, totals: Counter[str], text_count: int) -> dict[str, float]:
    """Return each phrase's frequency in a cluster of `size` texts, weighted by its lift, best first."""
    phrases = sorted(phrase for phrase, count in counts.items() if count > 1 or size <= _SMALL_CLUSTER_SIZE)
    inside = np.array([counts[phrase] for phrase in phrases])
    outside = (np.array([totals[phrase] for phrase in phrases]) - inside + 0.5) / (text_count - size + 1)
    lifts = inside / size / outside
    z_scores = (inside - size * outside) / np.sqrt(size * outside * (1 - outside))
    is_significant = (z_scores >= _MIN_Z_SCORE) | (size <= _SMALL_CLUSTER_SIZE)
    is_specific = (lifts >= _MIN_LIFT) & is_significant | (size == text_count)
    scores = inside / size * np.log1p(lifts) ** 2
    return {phrases[index]: float(scores[index]) for index in np.argsort(-scores, kind="stable") if is_specific[index]}


def _drop_repetitions(phrases: Sequence[str]) -> list[str]:
    selected, seen_stems = [], set[str]()
    for phrase in phrases:
        if not (stems := _get_stems(phrase)) <= seen_stems:
            selected.append(phrase)
            seen_stems |= stems
    return selected


def _get_stems(phrase: str) -> set[str]:
    """Return the stems of the content words of `phrase`, or its characters in an unspaced script."""
    words = [word for word in phrase.split() if word not in _FUNCTION_WORDS]
    parts = (part for word in words for part in (word if _is_unspaced(word) else word.split("-")))
    return {stem_word(normalize_name(part)) for part in parts}
