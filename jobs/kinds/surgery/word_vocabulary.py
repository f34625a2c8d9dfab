"""The editable word-level vocabulary of a skip-thought encoder, which may have millions of entries."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Self

from sentmill.jobs.inference.tokenization.lexicon import SPECIAL_WORDS, UNKNOWN, Lexicon, join_terms, split_words
from sentmill.jobs.kinds.surgery.vocabulary import Vocabulary, create_slot_count_error
from sentmill.jobs.models.config import ModuleConfig


class WordVocabulary(Vocabulary):
    """`terms` are the multi-word entries. `appended` are new entries that are not yet saved in `directory`."""

    def __init__(self, directory: Path, terms: Sequence[str], appended: Sequence[str] = ()) -> None:
        self._directory = directory
        self._lexicon = Lexicon(directory)
        self._appended = {word: row for row, word in enumerate(appended, start=len(self._lexicon.vectors))}
        self.terms = {*terms, *(word for word in appended if " " in word)}
        self._max_term_length = max((term.count(" ") + 1 for term in self.terms), default=1)
        self.size = len(self._lexicon.vectors) + len(appended)
        self.special = {word: row for row, word in enumerate(SPECIAL_WORDS)}

    @classmethod
    def from_network(cls, network: ModuleConfig) -> Self:
        return cls(network.directory, network.config.get("terms", []))

    @cached_property
    def words(self) -> list[str]:
        return [*self._lexicon.iterate_words(), *self._appended]

    def normalize_spelling(self, word: str) -> str:
        return " ".join(split_words(word)).lower()

    def encode_text(self, text: str) -> list[int]:
        words = join_terms(split_words(text), self.terms, self._max_term_length)
        rows = zip(words, self._lexicon.look_up_rows(words).tolist(), strict=True)
        return [self._appended.get(word.lower(), row) if row == UNKNOWN else row for word, row in rows]

    def format_token(self, row: int) -> str:
        return self.words[row]

    def is_whole_word(self, row: int) -> bool:
        return True

    def add_words(self, words: Mapping[str, str], reuse_slots: bool) -> tuple[Vocabulary, dict[str, int]]:
        if reuse_slots:
            raise create_slot_count_error(len(words), 0)
        vocabulary = WordVocabulary(self._directory, list(self.terms), list(words))
        return vocabulary, vocabulary._appended
