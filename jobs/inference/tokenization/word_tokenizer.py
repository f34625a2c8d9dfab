"""Convert texts to row indices in a skip-thought encoder's lexicon."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sentmill.jobs.inference.tokenization.lexicon import UNKNOWN, Lexicon, join_terms, split_words
from sentmill.jobs.inference.tokenization.ragged import TokenSequences, compute_offsets, gather_ranges
from sentmill.jobs.inference.tokenization.subwords import CONTENT_CHARACTER
from sentmill.jobs.inference.tokenization.tokenizer import Segment, Tokenizer
from sentmill.jobs.models.config import ModuleConfig

# A GRU has no maximum length. This limit bounds the time for one row.
_MAX_WORDS = 512


class WordTokenizer(Tokenizer):
    def __init__(self, network: ModuleConfig) -> None:
        self.max_length, self.uses_types, self._truncates_left = _MAX_WORDS, False, False
        self._lexicon = Lexicon(network.directory)
        self._terms = frozenset(network.config.get("terms", ()))
        self._max_term_length = max((term.count(" ") + 1 for term in self._terms), default=1)

    def split_words(self, text: str) -> list[str]:
        words = split_words(text)
        return join_terms(words, self._terms, self._max_term_length) if self._terms else words

    def _encode(self, texts: pa.Array) -> TokenSequences:
        """Split each distinct space-separated chunk once. A multi-word term spans chunks, so then a text is one."""
        chunks = (
            pa.ListArray.from_arrays(np.arange(len(texts) + 1), texts) if self._terms else pc.split_pattern(texts, " ")
        )
        distinct_chunks = pc.dictionary_encode(chunks.values)
        vocabulary: dict[str, int] = {}
        chunk_words = TokenSequences.from_lists(
            [
                [vocabulary.setdefault(word, len(vocabulary)) for word in self.split_words(chunk)]
                for chunk in distinct_chunks.dictionary.to_pylist()
            ]
        ).take(distinct_chunks.indices.to_numpy())
        words = TokenSequences(chunk_words.token_ids, chunk_words.offsets[chunks.offsets.to_numpy()])
        lexicon_rows = self._lexicon.look_up_rows(list(vocabulary)).astype(np.int32)
        is_content = np.array([bool(CONTENT_CHARACTER.search(word)) for word in vocabulary], bool)
        has_content, has_known_content = (
            np.diff(compute_offsets(mask[words.token_ids])[words.offsets]) > 0
            for mask in (is_content, is_content & (lexicon_rows != UNKNOWN))
        )
        # Texts whose words are all unknown would get about the same vector, and so score as closely related.
        lengths = np.where(has_content & ~has_known_content, 0, words.lengths)
        token_ids = gather_ranges(lexicon_rows[words.token_ids], words.offsets[:-1], lengths)
        return TokenSequences(token_ids, compute_offsets(lengths))

    def _count_tokens(self, text: str) -> int:
        return len(self.split_words(text))

    def _build_template(self, text_count: int) -> list[Segment]:
        return [Segment(text_index=index) for index in range(text_count)]
