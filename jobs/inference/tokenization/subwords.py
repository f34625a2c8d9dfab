"""Encode texts as subword ids, without special tokens. A text that is mostly unknown to the vocabulary gets no ids.

`tokenizers` is the reference. Large inputs go through tokie, which is over 20 times as fast, for as long as its ids
match the reference's.
"""

import json
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import regex
import tokie
from tokenizers import Tokenizer

from sentmill.jobs.inference.tokenization.ragged import TokenSequences

# A letter, a digit or an emoji, as opposed to punctuation.
CONTENT_CHARACTER = regex.compile(r"[\p{L}\p{N}\p{So}]")
# Below this input size, loading tokie takes longer than it saves.
_MIN_FAST_BYTES = 100_000
_VERIFIED_ROWS_PER_CALL = 32
_VERIFIED_ADDED_TOKENS = 200
_PROBE_TEXTS = [
    "  Two  spaces,\ta TAB\r\nand a line break ",
    "It's what they'll DON'T do: 1,234.56 x 10^7 (e-mail: a_b@example.org)...",
    "Crème brûlée, Cre\u0300me, İstanbul, STRASSE, straße, ΟΔΟΣ, ﬁne, Ｗｉｄｅ, №5",
    "Привет, 数字 42 です 한국어 สวัสดี مرحبا 🙂👍🏽",
    "soft\u00adhyphen zero\u200bwidth no\u00a0break \ufeffmark “quoted” – dash",
]


class SubwordEncoder:
    def __init__(self, reference: Tokenizer) -> None:
        self._reference = reference
        self._is_fast_verified = True

    def encode(self, texts: pa.Array) -> TokenSequences:
        strings = texts.to_pylist()
        sequences = self._encode_fast(strings) if texts.nbytes >= _MIN_FAST_BYTES else None
        if sequences is None:
            sequences = self._encode_with_reference(strings)
        if self._unknown_id is None or not len(
            rows := sequences.find_sequences(sequences.token_ids == self._unknown_id)
        ):
            return sequences
        # This also corrects tokie where it emits a spurious unknown token, as it does for U+001F with SentencePiece.
        selected = [strings[row] for row in rows.tolist()]
        encodings = self._reference.encode_batch(selected, add_special_tokens=False)
        readable_ids = [
            [] if self._is_mostly_unknown(text, encoding) else encoding.ids
            for text, encoding in zip(selected, encodings, strict=True)
        ]
        return sequences.replace_sequences(rows, TokenSequences.from_lists(readable_ids))

    def _is_mostly_unknown(self, text: str, encoding: Any) -> bool:
        """Return whether unknown tokens cover more than half of the text's content characters.

        Within an unknown token a repeated character counts once, as in a run of one emoji. So does a whole ASCII
        token, such as a hash that exceeds WordPiece's word length.
        """
        known_count, unknown_count = len(CONTENT_CHARACTER.findall(text)), 0
        for token_id, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if token_id == self._unknown_id:
                characters = CONTENT_CHARACTER.findall(text[start:end])
                known_count -= len(characters)
                unknown_count += 1 if text[start:end].isascii() else len(set(characters))
        return known_count <= 0 or unknown_count > known_count

    def _encode_with_reference(self, strings: list[str]) -> TokenSequences:
        encodings = self._reference.encode_batch_fast(strings, add_special_tokens=False)
        return TokenSequences.from_lists([encoding.ids for encoding in encodings])

    def _encode_fast(self, strings: list[str]) -> TokenSequences | None:
        """Return None if tokie cannot load this tokenizer, or has differed from the reference on a verified text."""
        if not self._is_fast_verified or self._fast_tokenizer is None:
            return None
        stride = -(-len(strings) // _VERIFIED_ROWS_PER_CALL)
        self._is_fast_verified = self._matches_reference(self._fast_tokenizer, strings[::stride])
        return self._run_tokie(self._fast_tokenizer, strings) if self._is_fast_verified else None

    def _run_tokie(self, tokenizer: tokie.Tokenizer, strings: list[str]) -> TokenSequences:
        token_ids, ends = tokenizer.batch(strings)
        sequences = TokenSequences(token_ids.view(np.int32), np.concatenate([[0], ends.view(np.int64)]))
        # tokie ignores an added token's whitespace rules, so a text that holds one is encoded again.
        if not len(rows := sequences.find_sequences(np.isin(sequences.token_ids, self._ids_with_rules))):
            return sequences
        return sequences.replace_sequences(rows, self._encode_with_reference([strings[row] for row in rows.tolist()]))

    def _matches_reference(self, tokenizer: tokie.Tokenizer, strings: list[str]) -> bool:
        return self._run_tokie(tokenizer, strings).to_lists() == self._encode_with_reference(strings).to_lists()

    @cached_property
    def _fast_tokenizer(self) -> tokie.Tokenizer | None:
        try:
            tokenizer = tokie.Tokenizer.json(self._reference.to_str())
        except tokie.TokieError:
            return None
        added = [token.content for token in self._reference.get_added_tokens_decoder().values()]
        probes = [f"{text} a {text.upper()}, {text.title()}s b{text}" for text in added[-_VERIFIED_ADDED_TOKENS:]]
        return tokenizer if self._matches_reference(tokenizer, _PROBE_TEXTS + probes) else None

    @cached_property
    def _ids_with_rules(self) -> list[int]:
        added = self._reference.get_added_tokens_decoder()
        return [token_id for token_id, token in added.items() if token.lstrip or token.rstrip or token.single_word]

    @cached_property
    def _unknown_id(self) -> int | None:
        model = self._reference.model
        if not hasattr(model, "unk_token"):  # Unigram exposes its unknown token only in its serialized form.
            return json.loads(model.__getstate__())["unk_id"]
        return self._reference.token_to_id(model.unk_token) if model.unk_token else None
