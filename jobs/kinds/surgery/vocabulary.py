"""The tokenizer interface that surgery uses. A row is a token's ID, and its index in the embedding matrix."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from sentmill.storage.errors import InputError


class Vocabulary:
    # The highest row plus one.
    size: int
    # The row of each special token, including the unknown token.
    special: dict[str, int]

    def normalize_spelling(self, word: str) -> str:
        """Return the normalized form of `word`. New words with the same form share a token."""
        raise NotImplementedError

    def encode_text(self, text: str) -> list[int]:
        """Return the token IDs of `text`, without special tokens added."""
        raise NotImplementedError

    def format_token(self, row: int) -> str:
        """Return the display text of the token at `row`."""
        raise NotImplementedError

    def is_whole_word(self, row: int) -> bool:
        """Return whether the token at `row` can never be a subword of a longer word."""
        raise NotImplementedError

    def add_words(self, words: Mapping[str, str], reuse_slots: bool) -> tuple["Vocabulary", dict[str, int]]:
        """Return a vocabulary extended with `words`, and the row of each normalized spelling.

        `words` maps each normalized spelling to the word as written.
        """
        raise NotImplementedError

    def get_regular_token_mask(self) -> NDArray[np.bool_]:
        """Return a mask of the rows whose token is neither special nor unused."""
        mask = np.ones(self.size, bool)
        mask[list(self.special.values())] = False
        return mask

    def find_special_token(self, text: str) -> str | None:
        """Return a special token that occurs in `text`, or None."""
        return next((name for name in self.special if name in text), None)

    def format_tokens(self, rows: list[int]) -> list[str]:
        """Return the display text of a text's tokens. The first is never marked as a continuation."""
        return [
            self.format_token(row) if index else self.format_token(row).removeprefix("##")
            for index, row in enumerate(rows)
        ]

    def get_pieces(self, text: str) -> list[int]:
        """Return the token IDs of `text` as it is encoded mid-sentence, after a space."""
        return self.encode_text(f" {text}")

    def get_word_rows(self, word: str) -> list[int]:
        """Return the rows of `word`, or [] unless it is a single token in every position.

        BPE has a second row for the word at the start of a text.
        """
        encodings = self.get_pieces(word), self.encode_text(word)
        is_one_token = all(len(encoding) == 1 and self.can_encode(encoding) for encoding in encodings)
        return list(dict.fromkeys(encoding[0] for encoding in encodings)) if is_one_token else []

    def can_encode(self, pieces: list[int]) -> bool:
        return bool(pieces) and {*pieces}.isdisjoint(self.special.values())


def create_slot_count_error(word_count: int, slot_count: int) -> InputError:
    return InputError(
        f"The model has {slot_count:,} [unusedN] slots, and the edits need {word_count:,}. "
        "Omit --reuse-slots to append rows to the embedding matrix instead."
    )
