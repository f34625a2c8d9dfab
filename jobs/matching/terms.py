"""Split texts into terms: stemmed words, and character trigrams. Each term is a 64-bit key."""

import unicodedata
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import regex
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from sentmill.jobs.corpus.words import UNSPACED_SCRIPTS, stem_words

TermKind = Literal["words", "trigrams"]

# Trigrams cover the start of a text, where a record has its name and a passage its title.
_TRIGRAM_CHARACTERS = 256
# A trigram that spans two words decides between near ties, but must not penalize another word order much.
_SPANNING_TRIGRAM_WEIGHT = 0.35

_SEPARATOR = "\0"
_CODE_POINT_BITS = 21
# Lucene's list.
_STOP_WORDS = """
    a an and are as at be but by for if in into is it no not of on or such that the their then there these they this to
    was will with
"""
_UNSPACED_RUN = regex.compile(rf"[{UNSPACED_SCRIPTS}\u3099\u309a]+")
# The Latin letters that Unicode does not decompose.
_ASCII_SPELLINGS = {"ł": "l", "ø": "o", "đ": "d", "ð": "d", "ħ": "h", "ı": "i", "æ": "ae", "œ": "oe", "þ": "th"}


class Terms(NamedTuple):
    """One entry for each occurrence of a term, ordered by text."""

    rows: NDArray[np.int64]
    keys: NDArray[np.uint64]


class _CharacterMap(dict[int, str]):
    """A table for `str.translate` that removes accents, sets symbols apart, and maps punctuation to `punctuation`."""

    def __init__(self, punctuation: str) -> None:
        super().__init__(str.maketrans(_ASCII_SPELLINGS | {_SEPARATOR: _SEPARATOR}))
        self._punctuation = punctuation

    def __missing__(self, code_point: int) -> str:
        character = chr(code_point)
        category = unicodedata.category(character)
        if "\u0300" <= character <= "\u036f" or category == "Cf" or character == "\ufe0f":
            replacement = ""
        elif category[0] in "LNM":
            replacement = str(unicodedata.decimal(character, character))
        elif category == "So":
            replacement = f" {character} "
        else:
            replacement = " " if character.isspace() else self._punctuation
        return self.setdefault(code_point, replacement)


_PUNCTUATION_AS_SPACE, _WITHOUT_PUNCTUATION = _CharacterMap(" "), _CharacterMap("")


def split_words(texts: pa.ChunkedArray) -> pa.ListArray:
    """Return each text's normalized words, some of them empty. An unspaced script gives characters and bigrams."""
    joined = _normalize_texts(texts, _PUNCTUATION_AS_SPACE)
    if not joined.isascii():
        joined = _UNSPACED_RUN.sub(_split_run, joined)
    return pc.ascii_split_whitespace(pa.array(joined.split(_SEPARATOR), pa.large_string()))


def list_words(texts: pa.ChunkedArray) -> Terms:
    """Return the stems of the words that are not stop words."""
    word_lists = split_words(texts)
    words = pc.dictionary_encode(word_lists.flatten())
    stems = stem_words(words.dictionary.to_pylist())
    keys = np.fromiter((xxh3_64_intdigest(stem.encode()) for stem in stems), np.uint64, len(stems))
    is_excluded = pc.is_in(words.dictionary, pa.array(["", *_STOP_WORDS.split()], pa.large_string()))
    mask = ~is_excluded.to_numpy(zero_copy_only=False)[indices := words.indices.to_numpy()]
    return Terms(pc.list_parent_indices(word_lists).to_numpy()[mask], keys[indices[mask]])


def list_trigrams(texts: pa.ChunkedArray) -> Terms:
    """Return the trigrams of each space-padded word. Punctuation is removed, so PS-LX350 equals PSLX350.

    A trigram spans two words only next to a digit, so that "1 Elm St Apt 3" differs from "3 Elm St Apt 1".
    """
    joined = _normalize_texts(pc.utf8_slice_codeunits(texts, 0, _TRIGRAM_CHARACTERS), _WITHOUT_PUNCTUATION)
    padded = f" {joined.replace(_SEPARATOR, f' {_SEPARATOR} ')} "
    codes = np.frombuffer(padded.encode("utf-32-le"), np.uint32)
    is_space = codes == ord(" ")
    codes = codes[np.append(True, ~(is_space[1:] & is_space[:-1]))].astype(np.uint64)
    is_separator, is_digit = codes == ord(_SEPARATOR), (codes >= ord("0")) & (codes <= ord("9"))
    is_number_boundary = (is_digit[:-2] | is_digit[2:]) & ~is_separator[:-2] & ~is_separator[2:]
    mask = ((codes[1:-1] != ord(" ")) | is_number_boundary) & ~is_separator[1:-1]
    keys = codes[:-2] << 2 * _CODE_POINT_BITS | codes[1:-1] << _CODE_POINT_BITS | codes[2:]
    return Terms(is_separator.cumsum()[:-2][mask], keys[mask])


def weigh_trigrams(keys: NDArray[np.uint64]) -> NDArray[np.float32]:
    spans_words = (keys >> _CODE_POINT_BITS) % (1 << _CODE_POINT_BITS) == ord(" ")
    return np.where(spans_words, _SPANNING_TRIGRAM_WEIGHT, 1).astype(np.float32)


def _normalize_texts(texts: pa.ChunkedArray, character_map: _CharacterMap) -> str:
    """Return the normalized `texts`, joined by `_SEPARATOR`."""
    # Text by text, because both functions have a fast path for ASCII.
    return _SEPARATOR.join(
        unicodedata.normalize("NFKD", text.replace(_SEPARATOR, " ")).casefold().translate(character_map)
        for text in texts.to_pylist()
    )


def _split_run(match: "regex.Match[str]") -> str:
    run = match[0]
    return f" {' '.join([*run, *map(str.__add__, run, run[1:])])} "
