"""Convert texts to windows of token ids: truncated or split into chunks, with the model's special tokens."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Literal, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tokenizers
from numpy.typing import NDArray

from sentmill.jobs.inference.tokenization.ragged import Indices, TokenSequences, compute_offsets, gather_ranges
from sentmill.jobs.inference.tokenization.subwords import SubwordEncoder
from sentmill.jobs.inference.tokenization.texts import Input, TextColumns
from sentmill.jobs.inference.tokenization.windows import Windows
from sentmill.storage.errors import InputError

LongTextMode = Literal["cut", "chunks"]
# An orthographic word, independent of subword tokens.
WORD = re.compile(r"\w+(?:['’-]\w+)*")
# A length that no text reaches.
NO_LIMIT = 1_000_000


@dataclass(frozen=True)
class Segment:
    """One element of a window's template: a text of the input, or one special token."""

    token_type: int = 0
    text_index: int | None = None
    special_id: int = 0


class _Ranges(NamedTuple):
    """One range of a flat token array for each window."""

    starts: Indices
    lengths: Indices


class Tokenizer:
    """Implements truncation: the library's overflow handling builds every combination of a long pair's windows."""

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        max_length: int,
        uses_types: bool,
        cuts_left: bool,
        adds_special_tokens: bool,
        embedding_count: int | None = None,
    ) -> None:
        """A text with a token id of `embedding_count` or more gets no window, because the model has no such vector."""
        backend.no_padding()
        backend.no_truncation()
        self.backend = backend
        self.max_length = max_length
        self.uses_types = uses_types
        self._truncates_left = cuts_left
        self._adds_special_tokens = adds_special_tokens
        self._encoder = SubwordEncoder(backend)
        self._embedding_count = embedding_count

    @classmethod
    def from_static(cls, backend: tokenizers.Tokenizer, embedding_count: int | None = None) -> Self:
        limit = (backend.truncation or {}).get("max_length", NO_LIMIT)
        return cls(
            backend,
            limit,
            uses_types=False,
            cuts_left=False,
            adds_special_tokens=False,
            embedding_count=embedding_count,
        )

    def build_vocabulary_windows(self) -> Windows:
        """Return one window for each token of the vocabulary."""
        return self._wrap_tokens(self.backend.get_vocab_size())

    def build_placeholder(self) -> Windows:
        """Return one window that any model can read."""
        return self._wrap_tokens(1)

    def _wrap_tokens(self, token_count: int) -> Windows:
        tokens = TokenSequences(np.arange(token_count, dtype=np.int32), np.arange(token_count + 1))
        return self._build_windows(tokens, self._build_template(1), "cut", 0)

    def count_prompt_tokens(self, prompt: str) -> int:
        """Return the number of tokens in front of the text itself."""
        if not prompt:
            return 0
        return [segment.text_index for segment in self._build_template(1)].index(0) + self._count_tokens(prompt)

    def build_windows(self, inputs: Sequence[Input], long: LongTextMode, prompt: str = "") -> Windows:
        columns = TextColumns.from_rows(inputs).columns
        tokens = self._encode(pa.concat_arrays(columns))
        if prompt:
            prefix, separator = (pa.scalar(text, pa.large_string()) for text in (prompt, ""))
            prompted = pc.binary_join_element_wise(prefix, columns[0], separator)
            # Readability is decided without the prompt, whose tokens are always known.
            readable = np.flatnonzero(tokens.lengths[: len(prompted)])
            tokens = tokens.replace_sequences(readable, self._encode(prompted.take(readable)))
        prompt_length = self._count_tokens(prompt.rstrip()) if prompt else 0
        return self._build_windows(tokens, self._build_template(len(columns)), long, prompt_length)

    def _build_windows(
        self, tokens: TokenSequences, template: list[Segment], long: LongTextMode, prompt_length: int
    ) -> Windows:
        """Return the windows of `tokens`, which holds every first text, then every second text."""
        text_count = sum(segment.text_index is not None for segment in template)
        starts, lengths = (values.reshape(text_count, -1) for values in (tokens.offsets[:-1], tokens.lengths))
        truncated = np.zeros(lengths.shape[1], bool)
        readable = input_indices = np.flatnonzero(lengths.all(0))
        starts, lengths = starts[:, readable], lengths[:, readable]
        text_ranges = [[_Ranges(*ranges)] for ranges in zip(starts, lengths, strict=True)]
        token_budget = self.max_length - (len(template) - text_count)
        if (lengths.sum(0) > token_budget).any():
            prefix_length = min(prompt_length, token_budget // 4)
            text_ranges, rows, truncated[readable] = self._fit_texts(starts, lengths, token_budget, long, prefix_length)
            input_indices = readable[rows]

        # Special tokens are appended to the flat array, so that a window is a concatenation of ranges.
        ranges, types = [], []
        for index, segment in enumerate(template):
            special = _Ranges(np.full_like(input_indices, len(tokens.token_ids) + index), np.ones_like(input_indices))
            segment_ranges = [special] if segment.text_index is None else text_ranges[segment.text_index]
            ranges += segment_ranges
            types += [segment.token_type] * len(segment_ranges)
        starts, lengths = (np.stack(values, 1) for values in zip(*ranges, strict=True))
        source = np.concatenate([tokens.token_ids, [segment.special_id for segment in template]], dtype=np.int32)
        token_ids = gather_ranges(source, starts.ravel(), lengths.ravel())
        token_types = np.zeros(len(token_ids), np.int32)
        if any(types):
            token_types = np.repeat(np.tile(np.array(types, np.int32), len(lengths)), lengths.ravel())
        return Windows(token_ids, compute_offsets(lengths.sum(1)), token_types, input_indices, truncated)

    def _fit_texts(
        self, starts: Indices, lengths: Indices, token_budget: int, long: LongTextMode, prefix_length: int
    ) -> tuple[list[list[_Ranges]], Indices, NDArray[np.bool_]]:
        """Return each text's ranges and the row of each window, and whether each row loses tokens.

        The shorter text of a pair keeps up to half of `token_budget`. The longer one is truncated to the rest, or split
        into equal chunks that each repeat its first `prefix_length` tokens, the prompt.
        """
        if len(lengths) == 1:
            starts, lengths = (np.concatenate([values, np.zeros_like(values)]) for values in (starts, lengths))
        is_first_longer = lengths[0] > lengths[1]
        longer_start, shorter_start = np.where(is_first_longer, starts, starts[::-1])
        longer_length, shorter_length = lengths.max(0), lengths.min(0)
        shorter = self._truncate(_Ranges(shorter_start, shorter_length), token_budget // 2)
        remaining = token_budget - shorter.lengths
        overflows, rows = longer_length > remaining, np.arange(len(remaining))
        prefix = np.where(overflows & is_first_longer & (long == "chunks"), prefix_length, 0)
        if long == "cut":
            longer, truncated = self._truncate(_Ranges(longer_start, longer_length), remaining), overflows
        else:
            chunk_counts = -(-(longer_length - prefix) // (remaining - prefix))
            rows = np.repeat(rows, chunk_counts)
            chunk_indices = np.arange(len(rows)) - compute_offsets(chunk_counts)[rows]
            begin, end = (
                (longer_length - prefix)[rows] * (chunk_indices + step) // chunk_counts[rows] for step in (0, 1)
            )
            longer, truncated = (
                _Ranges((longer_start + prefix)[rows] + begin, end - begin),
                shorter.lengths < shorter_length,
            )
        pair_ranges = np.array([longer, [values[rows] for values in shorter]])
        first, second = np.where(is_first_longer[rows], pair_ranges, pair_ranges[::-1])
        return [[_Ranges(starts[0, rows], prefix[rows]), _Ranges(*first)], [_Ranges(*second)]], rows, truncated

    def _truncate(self, ranges: _Ranges, max_lengths: Indices | int) -> _Ranges:
        lengths = np.minimum(ranges.lengths, max_lengths)
        return _Ranges(ranges.starts + (ranges.lengths - lengths if self._truncates_left else 0), lengths)

    def _encode(self, texts: pa.Array) -> TokenSequences:
        tokens = self._encoder.encode(texts)
        if self._embedding_count is None or tokens.token_ids.max(initial=0) < self._embedding_count:
            return tokens
        rows = tokens.find_sequences(tokens.token_ids >= self._embedding_count)
        return tokens.replace_sequences(rows, TokenSequences.from_lists([[]] * len(rows)))

    def _count_tokens(self, text: str) -> int:
        return len(self.backend.encode(text, add_special_tokens=False))

    def _build_template(self, text_count: int) -> list[Segment]:
        probe = self.backend.encode("a", "a" if text_count > 1 else None, add_special_tokens=self._adds_special_tokens)
        if not set(range(text_count)) <= set(probe.sequence_ids):
            raise InputError("The model's tokenizer has no vocabulary. Save the tokenizer into the model's directory.")
        types = probe.type_ids if self.uses_types else [0] * len(probe)
        template = []
        for text_index, group in groupby(
            zip(probe.sequence_ids, probe.ids, types, strict=True), lambda token: token[0]
        ):
            segments = [Segment(token_type, text_index, token_id) for _, token_id, token_type in group]
            template += segments if text_index is None else segments[:1]
        return template
