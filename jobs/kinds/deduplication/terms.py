"""Split a text into normalized terms: words, numbers and symbols."""

import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import regex

from sentmill.jobs.corpus.words import ADDRESS, UNSPACED_SCRIPTS, stem_word
from sentmill.jobs.kinds.deduplication.lexicon import ALIASES, NEGATIONS, NUMBER_WORDS, STOP_WORDS

# Each match is the punctuation and space before a term, and the term.
_NUMBER = r"(?:(?<![\w.,)%-])[-−])?(?:(?<![\w.,])\.)?\d+(?:[.,]\d+)*"
_TERM = regex.compile(
    rf"""(?V1x) ( [^\p{{L}}\p{{N}}\p{{S}}%&]*? )
    ( {_NUMBER} (?: (?:st|nd|rd|th)\b )?
    | [{UNSPACED_SCRIPTS}]
    | [[\p{{L}}\p{{M}}]--[{UNSPACED_SCRIPTS}]]+ (?: \#(?!\w) | (?<=\b[A-Z]{{1,2}}) -(?!\S) )?
    | [\p{{N}}\p{{S}}%&] | !(?==) | (?<=(?<![\d/])\d) /(?=\d\b(?!/)) | (?<=\s) [:;]-?[()] )"""
)
_NUMBER_PATTERN = re.compile(_NUMBER)
_DIGIT = re.compile(r"\d")
_CONTRACTION = regex.compile(
    r"(?i)\b(?:(?:ca|wo|ai)n['’]?t|cannot|(?:do|does|did|is|are|was|were|has|have|had|could|would|should|must)n['’]?t)\b"
)
# Possessives, contracted verbs, "No." before a number, and invisible characters.
_IGNORED = regex.compile(r"(?i)(?<=\p{L})['’](?:s|m|d|re|ve|ll)\b|\bno\.(?=\s*\d)|[\p{Cf}\p{Variation_Selector}`^|~]")
_GROUPED_NUMBER = regex.compile(r"-?\d{1,3}(?:,\d{3})+(?:\.\d+)?")
# A model or serial number, which may contain hyphens and slashes. A quantity such as 500GB is none.
_CODE = regex.compile(r"(?i)\b(?=[a-z\d/-]{5})(?:[a-z]{1,8}[-/]?\d|\d+[a-z]+\d)[a-z\d]*(?:[-/][a-z\d]+)*")
_ADDRESS = regex.compile(ADDRESS)
_HTML_TAG = regex.compile(r"(?i)</?(p|b|i|u|em|strong|div|span|li|ul|ol|h[1-6])>|<br ?/?>|&nbsp;")
NEGATION = "not"


class Term(NamedTuple):
    # The stem of a word, the value of a number, or `NEGATION`.
    key: str
    # As written, in lower case.
    word: str
    is_number: bool
    is_content: bool
    is_capitalized: bool
    # Written in capitals in a text that is not: an acronym or a code.
    is_acronym: bool = False


_LETTER_A = Term("a", "a", False, True, True)


@dataclass(frozen=True)
class ParsedText:
    terms: list[Term]
    keys: list[str]
    counts: Counter[str]
    # The keys of the words that are capitalized within a sentence, unless the text is in title or upper case.
    names: set[str]
    codes: set[str]
    # URLs and email addresses.
    addresses: set[str]


def normalize_text(text: str) -> str:
    """Return the form in which exact duplicates are equal: NFC, in lower case, with single spaces."""
    return " ".join(unicodedata.normalize("NFC", text).lower().split())


def parse_text(text: str) -> ParsedText:
    text = _CONTRACTION.sub(NEGATION, _IGNORED.sub("", _remove_markup(unicodedata.normalize("NFC", text))))
    matches = _TERM.findall(text)
    # After a word, a capital A is a grade or a type, not the article.
    terms = [_LETTER_A if token == "A" and separator == " " else _parse_term(token) for separator, token in matches]
    for index, (separator, token) in enumerate(matches):  # So is an a that ends the text or follows a hyphen.
        if token == "a" and (separator == "-" or index == len(matches) - 1):
            terms[index] = _LETTER_A._replace(is_capitalized=False)
    if not text.isupper():
        terms = [
            term._replace(is_content=True, is_acronym=True) if _is_acronym(token) else term
            for term, (_, token) in zip(terms, matches, strict=True)
        ]
    names, lower_case_count = set(), 0
    for (separator, token), term in zip(matches[1:], terms[1:], strict=True):
        if not term.is_capitalized:
            lower_case_count += token.islower()
        elif term.is_content and not separator.strip(' ,("“'):
            names.add(term.key)
    keys = [term.key for term in terms]
    codes = {code.lower().replace("-", "").replace("/", "") for code in _CODE.findall(text)}
    addresses = set(_ADDRESS.findall(text.lower())) if "@" in text or "://" in text or "www." in text else set()
    names = names if 2 * lower_case_count >= len(names) else set()
    return ParsedText(terms, keys, Counter(keys), names, codes, addresses)


def _remove_markup(text: str) -> str:
    """Return `text` without formatting tags. A tag that is never closed is content, as in "center a <div>"."""
    closed_names = {match[1] for match in _HTML_TAG.finditer(text) if match[0].startswith("</")}
    return _HTML_TAG.sub(lambda match: match[0] if match[1] and match[1] not in closed_names else " ", text)


def _is_acronym(token: str) -> bool:
    return len(token) > 1 and token.isupper() and token not in ("RE", "FW", "FWD")


def find_numbers(text: str) -> set[str]:
    """Return the values of the numbers that `text` writes in digits, at a fraction of the cost of `parse_text`."""
    return set(map(_normalize_number, _NUMBER_PATTERN.findall(text))) if _DIGIT.search(text) else set()


@lru_cache(maxsize=2**17)
def _parse_term(token: str) -> Term:
    word = unicodedata.normalize("NFKC", token).lower().replace("−", "-")
    if word.lstrip("-.")[:1].isdigit():
        return Term(_normalize_number(word), word, True, True, False)
    if word in NUMBER_WORDS:
        # "one" is also a pronoun, so it need not have a counterpart.
        return Term(str(NUMBER_WORDS[word]), word, True, word != "one", False)
    if word in NEGATIONS:
        return Term(NEGATION, word, False, True, False)
    word = ALIASES.get(word, word)
    return Term(stem_word(word), word, False, word not in STOP_WORDS, token[0].isupper())


def _normalize_number(word: str) -> str:
    """Return one spelling for 1,200.00 and 1200, and for 03 and 3rd. Longer ids keep their leading zeros."""
    number = word.rstrip("stndrh")
    if _GROUPED_NUMBER.fullmatch(number):
        number = number.replace(",", "")
    if number.count(".") == 1:
        number = number.removesuffix(".00").removesuffix(".0")
    return number.removeprefix("0") if len(number) == 2 else number or "0"
