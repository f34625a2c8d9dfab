"""The word-level rules that matching, deduplication and discovery share."""

from functools import lru_cache

from Stemmer import Stemmer

# For a character class of the `regex` module: the scripts that are written without spaces between words.
UNSPACED_SCRIPTS = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\u30fc"
# The pattern of a URL or an email address.
ADDRESS = r"(?:https?://|www\.)\S*[\w/]|\b[\w.+-]{1,64}@[\w.-]*\w"


def stem_words(words: list[str]) -> list[str]:
    """Return the English stem of each lower-case word. A `Stemmer` is not thread-safe, so each call has its own."""
    return Stemmer("english", 0).stemWords(words)


@lru_cache(maxsize=2**17)
def stem_word(word: str) -> str:
    return stem_words([word])[0]
