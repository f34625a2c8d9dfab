"""The editable vocabulary of a WordPiece, byte-level BPE or SentencePiece tokenizer."""

import json
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer, models

from sentmill.jobs.kinds.surgery.tokenizer_repairs import (
    DUPLICATE_MARK,
    defer_space_replacement,
    drop_duplicate_marks,
    fix_shadowed_terms,
)
from sentmill.jobs.kinds.surgery.vocabulary import Vocabulary, create_slot_count_error
from sentmill.storage.errors import InputError

_UNUSED_TOKEN = re.compile(r"[\[<]unused\d+[\]>]|madeupword\d+")
# The prefixes of word-initial tokens in byte-level BPE and SentencePiece.
_SPACE_PREFIXES = ("Ġ", "▁")


class TokenVocabulary(Vocabulary):
    def __init__(self, tokenizer: Tokenizer) -> None:
        tokenizer.no_padding()
        tokenizer.no_truncation()
        self.tokenizer = tokenizer
        self._rows: dict[str, int] = tokenizer.get_vocab()
        self.size = max(self._rows.values()) + 1
        self._added_tokens = tokenizer.get_added_tokens_decoder()
        special_tokens = [token.content for token in self._added_tokens.values() if token.special]
        special_tokens.append(getattr(tokenizer.model, "unk_token", ""))
        self.special = {name: self._rows[name] for name in special_tokens if name in self._rows}
        self._unused_rows = {name: row for name, row in self._rows.items() if _UNUSED_TOKEN.fullmatch(name)}
        self._is_wordpiece = isinstance(tokenizer.model, models.WordPiece)

    def normalize_spelling(self, word: str) -> str:
        normalizer = self.tokenizer.normalizer
        return (normalizer.normalize_str(word) if normalizer else word).replace("▁", " ").strip()

    def encode_text(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def format_token(self, row: int) -> str:
        """Return the token's text. A continuation token gets the prefix ##, as in WordPiece."""
        name = self.tokenizer.id_to_token(row) or ""
        if row in self._added_tokens or not self._marks_spaces:
            return name.removesuffix(DUPLICATE_MARK)
        text = self.tokenizer.decode([row]).strip()
        return (text if name.startswith(_SPACE_PREFIXES) else f"##{text}") if text else name

    def is_whole_word(self, row: int) -> bool:
        return row in self._added_tokens and self._added_tokens[row].single_word

    def get_regular_token_mask(self) -> NDArray[np.bool_]:
        mask = super().get_regular_token_mask() & np.isin(np.arange(self.size), list(self._rows.values()))
        mask[list(self._unused_rows.values())] = False
        return mask

    def find_special_token(self, text: str) -> str | None:
        return text if text in self._unused_rows else super().find_special_token(text)

    def add_words(self, words: Mapping[str, str], reuse_slots: bool) -> tuple[Vocabulary, dict[str, int]]:
        tokenizer_json = json.loads(self.tokenizer.to_str())
        defer_space_replacement(tokenizer_json)
        rows = (self._rename_slots if reuse_slots else self._append_tokens)(words, tokenizer_json)
        existing_terms = [
            self.normalize_spelling(token.content) for token in self._added_tokens.values() if token.single_word
        ]
        fix_shadowed_terms(tokenizer_json, old_terms=existing_terms, new_terms=list(words))
        return TokenVocabulary(Tokenizer.from_str(json.dumps(tokenizer_json))), rows

    def _append_tokens(self, words: Mapping[str, str], tokenizer_json: dict[str, Any]) -> dict[str, int]:
        rows = {spelling: row for row, spelling in enumerate(words, start=self.size)}
        is_uncased = self.normalize_spelling("A") == self.normalize_spelling("a")
        names = {spelling: word.lower() if is_uncased else word for spelling, word in words.items()}
        if duplicates := {spelling: name + DUPLICATE_MARK for spelling, name in names.items() if name in self._rows}:
            drop_duplicate_marks(tokenizer_json)
        tokenizer_json["added_tokens"] += [
            _build_added_token(name, rows[spelling]) for spelling, name in (names | duplicates).items()
        ]
        return rows

    def _rename_slots(self, words: Mapping[str, str], tokenizer_json: dict[str, Any]) -> dict[str, int]:
        free_slots = (
            [name for name, row in self._unused_rows.items() if row not in self._added_tokens]
            if self._is_wordpiece
            else []
        )
        if len(free_slots) < len(words):
            raise create_slot_count_error(len(words), len(free_slots))
        token_ids, rows = tokenizer_json["model"]["vocab"], {}
        for (spelling, word), slot in zip(words.items(), sorted(free_slots, key=token_ids.get), strict=False):
            if spelling in token_ids:
                raise InputError(f"{word!r} is already a subword token, so it cannot use a slot. Omit --reuse-slots.")
            rows[spelling] = token_ids[spelling] = token_ids.pop(slot)
            # WordPiece splits at spaces and punctuation before its lookup, so such a term needs an added token.
            if len(self.tokenizer.pre_tokenizer.pre_tokenize_str(spelling)) > 1:
                tokenizer_json["added_tokens"].append(_build_added_token(spelling, rows[spelling]))
        return rows

    @cached_property
    def _marks_spaces(self) -> bool:
        return not self._is_wordpiece and any(name.startswith(_SPACE_PREFIXES) for name in self._rows)


def _build_added_token(name: str, row: int) -> dict[str, Any]:
    # `lstrip` consumes the preceding space, which BPE and SentencePiece would otherwise emit as a separate token.
    match_options = {"single_word": True, "lstrip": True, "rstrip": False, "normalized": True, "special": False}
    return {"id": row, "content": name, **match_options}
