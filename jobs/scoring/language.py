"""Refuse input that is mostly not English where the job would fall back on an English-only default model."""

import math
import random
from collections import Counter
from collections.abc import Sequence

import pycld2
import regex

from sentmill.jobs.models.naming import get_models_by_role
from sentmill.storage.errors import InputError
from sentmill.storage.ledger.schema import Job

MULTILINGUAL_ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
MULTILINGUAL_CROSS_ENCODER = "cross-encoder/mmarco-mMiniLMv2-L12-H384-v1"

_SAMPLE_ROWS = 300
# Only the start of a text is identified.
_MAX_CHARACTERS = 400
# The other rows may be names, ids and texts too short to identify.
_MIN_FOREIGN_FRACTION = 0.25
# Latin is the language of species names, legal terms and placeholder text.
_ACCEPTED_LANGUAGES = {"English", "Latin", "Scots", "Unknown"}
_UNIDENTIFIED_LANGUAGE = "a non-Latin script"
_DISPLAY_NAMES = {"ChineseT": "Chinese", "NORWEGIAN_N": "Norwegian"}
_MIN_LATIN_SCRIPT_WORDS = 3
# Without capitals to mark it, a personal name of three words is indistinguishable from a phrase.
_MIN_UNIFORM_CASE_WORDS = 4
_MIN_OTHER_SCRIPT_LETTERS = 4
# The longest lower-case particle in a personal name: de, van, dos.
_MAX_PARTICLE_LENGTH = 3

_OTHER_SCRIPT_RUN = r"[[\p{L}\p{M}]--[\p{Latin}\p{Common}\p{Inherited}]]+"
# A Latin-script word counts only between spaces and punctuation, which excludes identifiers, URLs and model numbers.
_LATIN_SCRIPT_WORD = r"""(?<=(?:^|\s)[¿¡"'“„«]?)\p{Latin}[\p{Latin}\p{M}'’]*+(?=[.,;:!?"”“»…]*+(?:\s|$))"""
_WORD = regex.compile(f"(?V1){_LATIN_SCRIPT_WORD}|{_OTHER_SCRIPT_RUN}")
_OTHER_SCRIPT = regex.compile(f"(?V1){_OTHER_SCRIPT_RUN}")


def require_english(job: Job, rows: Sequence[tuple[str, ...]], option: str = "model", hint: str | None = None) -> None:
    """Raise `InputError` if the submitter left `option` at its default and `rows` are mostly in other languages."""
    if option not in job.sources.default_options:
        return
    if not (languages := find_foreign_languages(rows)):
        return
    model_name = get_models_by_role(job.model)[option].name
    hint = hint or f"Pass --{option} {{encoder}}."
    hint = hint.format(encoder=MULTILINGUAL_ENCODER, cross_encoder=MULTILINGUAL_CROSS_ENCODER)
    raise InputError(
        f"The input is mostly not English ({', '.join(languages)}), and the default model reads only English. "
        f"{hint} To use the default model anyway, pass --{option} {model_name}."
    )


def find_foreign_languages(rows: Sequence[tuple[str, ...]]) -> list[str]:
    """Return up to three languages, most frequent first, if most rows have a text that is not English; else []."""
    sample = random.Random(0).sample(rows, min(len(rows), _SAMPLE_ROWS))
    foreign: Counter[str] = Counter()
    accepted_count = 0
    for row in sample:
        languages = [language for text in row if (language := _identify_language(text))]
        if foreign_language := next((name for name in languages if name not in _ACCEPTED_LANGUAGES), None):
            foreign[foreign_language] += 1
        elif languages:
            accepted_count += 1
    foreign_count = foreign.total()
    # A sign test at one standard deviation, so that a few rows must be more clearly foreign than many.
    is_majority = foreign_count - accepted_count >= math.sqrt(foreign_count + accepted_count)
    min_foreign_count = max(_MIN_FOREIGN_FRACTION * len(sample), min(2, len(sample)))
    if not is_majority or foreign_count < min_foreign_count:
        return []
    return [name for name, count in foreign.most_common(3) if 10 * count >= foreign.most_common(1)[0][1]]


def _identify_language(text: str) -> str | None:
    """Return the language's name, "Unknown" if CLD2 is unsure, or None for a name, an id or a very short text."""
    words = _WORD.findall(text[:_MAX_CHARACTERS])
    joined = " ".join(words).lower()
    other_letter_count = 0 if joined.isascii() else sum(map(len, _OTHER_SCRIPT.findall(joined)))
    is_other_script = other_letter_count >= max(_MIN_OTHER_SCRIPT_LETTERS, len(joined) / 4)
    min_word_count = _MIN_UNIFORM_CASE_WORDS if text.islower() or text.isupper() else _MIN_LATIN_SCRIPT_WORDS
    if (len(words) < min_word_count and not is_other_script) or _is_proper_name(words):
        return None
    name: str = pycld2.detect(joined, isPlainText=True, bestEffort=is_other_script)[2][0][0]
    if is_other_script and name == "Unknown":
        return _UNIDENTIFIED_LANGUAGE
    return _DISPLAY_NAMES.get(name, name.title())


def _is_proper_name(words: Sequence[str]) -> bool:
    return any(map(str.istitle, words)) and all(
        word[0].isupper() or (word.islower() and len(word) <= _MAX_PARTICLE_LENGTH) for word in words
    )
