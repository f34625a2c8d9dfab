"""A skip-thought encoder's words and vectors. The arrays are memory-mapped, so workers on a host share one copy."""

import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence
from hashlib import blake2b
from pathlib import Path

import numpy as np
import regex
from numpy.typing import NDArray

from sentmill.jobs.inference.weights import Floats

# The first two rows. `split_words` never returns either.
UNKNOWN, END = 0, 1
SPECIAL_WORDS = ["<unknown>", "<end>"]
WORDS_FILE, VECTORS_FILE, INDEX_FILE = "lexicon-words.txt", "lexicon-vectors.npy", "lexicon-index.npy"

# English clitics are separate words, so that "isn't" and "don't" share their negation.
_WORD = regex.compile(r"\w+?(?=n't\b)|(?<=\w)(?:n't|'(?:s|re|ve|ll|d|m))\b|\w+|[^\s\p{C}]", regex.IGNORECASE)


def split_words(text: str) -> list[str]:
    """Return the words and punctuation marks of `text`, preserving case."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).replace("’", "'")
    return _WORD.findall(text)


def join_terms(words: list[str], terms: Collection[str], longest: int) -> list[str]:
    """Merge each run of up to `longest` words whose lowercase form is in `terms`, preferring the longest match."""
    joined, start = [], 0
    while start < len(words):
        ends = range(min(len(words), start + longest), start + 1, -1)
        end = next((end for end in ends if " ".join(words[start:end]).lower() in terms), start + 1)
        joined.append(" ".join(words[start:end]))
        start = end
    return joined


class Lexicon:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self.vectors: Floats = np.load(directory / VECTORS_FILE, mmap_mode="r")
        self._hashes, self._rows = np.load(directory / INDEX_FILE, mmap_mode="r")

    def iterate_words(self) -> Iterator[str]:
        """Yield the words in row order."""
        with (self._directory / WORDS_FILE).open(encoding="utf-8", newline="\n") as file:
            yield from (line[:-1] for line in file)

    def look_up_rows(self, words: Sequence[str]) -> NDArray[np.int64]:
        """Return each word's row: an exact match, else a match in another case, else `UNKNOWN`."""
        rows = np.full(len(words), UNKNOWN)
        for convert_case in (str, str.lower, str.capitalize, str.upper):
            missing = np.flatnonzero(rows == UNKNOWN)
            hashes = _hash_words(convert_case(words[index]) for index in missing.tolist())
            positions = np.searchsorted(self._hashes, hashes).clip(max=len(self._hashes) - 1)
            rows[missing] = np.where(self._hashes[positions] == hashes, self._rows[positions], UNKNOWN)
        return rows


def write_lexicon(directory: Path, blocks: Iterable[tuple[Sequence[str], Floats]]) -> int:
    """Write `blocks`, special words first, and return the row count. A repeated word keeps its first row."""
    hashes: list[NDArray[np.int64]] = []
    shape = 0, 0
    with (directory / WORDS_FILE).open("wb") as words_file, (directory / VECTORS_FILE).open("wb") as vectors_file:

        def write_header() -> None:  # NumPy pads it, so that the number of rows can be filled in later.
            np.lib.format.write_array_header_1_0(vectors_file, {"descr": "<f4", "fortran_order": False, "shape": shape})

        for words, vectors in blocks:
            shape = shape[0] + len(words), vectors.shape[1]
            if not hashes:
                write_header()
            words_file.write("".join(f"{word}\n" for word in words).encode())
            vectors_file.write(vectors.astype("<f4").tobytes())
            hashes.append(_hash_words(words))
        vectors_file.seek(0)
        write_header()
    np.save(directory / INDEX_FILE, np.stack(np.unique(np.concatenate(hashes), return_index=True)))
    return shape[0]


def _hash_words(words: Iterable[str]) -> NDArray[np.int64]:
    """Return 64-bit hashes. Among three million words, the collision probability is one in four million."""
    return np.frombuffer(b"".join(blake2b(word.encode(), digest_size=8).digest() for word in words), "<i8")
