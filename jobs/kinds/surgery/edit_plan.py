"""Resolve edits to the embedding rows that they write and the rows that they read."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sentmill.jobs.inference.weights import Floats
from sentmill.jobs.kinds.surgery.edits import Edit
from sentmill.jobs.kinds.surgery.vocabulary import Vocabulary
from sentmill.storage.errors import InputError

# Vocabularies are ordered by frequency. BERT has "it" at 2,009, "pin" at 9,231 and "atm" at 27,218.
_COMMON_TOKEN_COUNT = 20_000
# A glossary term spelled like one of these is an abbreviation, even if it is written in lowercase.
_FUNCTION_WORD = re.compile(
    "a|all|am|an|and|are|as|at|be|but|by|can|do|for|has|he|her|his|i|if|in|is|it|its|me|my|no|not|of|on|or|our|so"
    "|the|to|up|us|was|we|who|you"
)


@dataclass(frozen=True)
class Change:
    edit: Edit
    rows: list[int]
    # Whether the source model lacks the word.
    is_new: bool
    # The weight and the token IDs of each word in the blend, tokenized after the preceding edits.
    sources: list[tuple[float, list[int]]]
    meaning: list[int]


class EditPlan:
    """Validated edits. Building a plan needs only the tokenizer, so invalid edits fail before weights are read."""

    def __init__(self, vocabulary: Vocabulary, edits: Sequence[Edit], reuse_slots: bool) -> None:
        for edit in edits:
            _check_tokens(vocabulary, edit)
        spellings = [vocabulary.normalize_spelling(edit.word) for edit in edits]
        existing_rows = [vocabulary.get_word_rows(edit.word) for edit in edits]
        _reject_common_words(vocabulary, edits, existing_rows)
        new_words = {
            key: edit.word for key, edit, rows in zip(spellings, edits, existing_rows, strict=True) if not rows
        }
        self.before = vocabulary
        self.after, self.new_rows = vocabulary.add_words(new_words, reuse_slots) if new_words else (vocabulary, {})
        self._pending_words = {row: new_words[spelling] for spelling, row in self.new_rows.items()}
        self.changes = []
        edits_by_row: dict[int, Edit] = {}
        for spelling, edit, word_rows in zip(spellings, edits, existing_rows, strict=True):
            rows = word_rows or [self.new_rows[spelling]]
            if edit.in_glossary and (first_edit := edits_by_row.setdefault(rows[0], edit)) is not edit:
                if vocabulary.normalize_spelling(first_edit.meaning) == vocabulary.normalize_spelling(edit.meaning):
                    continue
                raise edit.create_error(
                    f"{first_edit.position} gives {first_edit.word!r} another meaning. Keep one of them."
                )
            self.changes.append(self._build_change(edit, rows, is_new=not word_rows))
            self._pending_words.pop(rows[0], None)

    def apply(self, source_matrix: Floats, path: Path) -> Floats:
        """Return an edited copy of `source_matrix`, memory-mapped at `path` because it may not fit in memory.

        Padding rows beyond the vocabulary are preserved.
        """
        row_count = max([len(source_matrix), *(row + 1 for row in self.new_rows.values())])
        matrix = np.asarray(np.memmap(path, np.float32, "w+", shape=(row_count, source_matrix.shape[1])))
        matrix[: len(source_matrix)] = source_matrix
        for change in self.changes:
            matrix[change.rows] = _blend_vectors(matrix, change)
        return matrix

    def _build_change(self, edit: Edit, rows: list[int], is_new: bool) -> Change:
        if is_new and self.after.get_word_rows(edit.word) != rows:
            raise edit.create_error("this model's tokenizer cannot encode it as one token. Delete the edit.")
        sources = []
        for word, weight in edit.blend.items():
            if not self.after.can_encode(pieces := self._get_pieces(word)):
                raise edit.create_error(f"the model cannot read {word!r}, so that has no vector. Use another word.")
            sources.append((weight, pieces))
        return Change(edit, rows, is_new, sources, self._get_pieces(edit.meaning) if edit.meaning else [])

    def _get_pieces(self, text: str) -> list[int]:
        """Return the token IDs of `text` after the edits so far. A word that a later edit adds is still split."""
        pieces = []
        for row in self.after.get_pieces(text):
            if (word := self._pending_words.get(row)) is None:
                pieces.append(row)
            elif " " in word:
                pieces += [piece for component in word.split() for piece in self._get_pieces(component)]
            else:
                pieces += self.before.get_pieces(word)
        return pieces


def _blend_vectors(matrix: Floats, change: Change) -> Floats:
    weights = np.array([weight for weight, _ in change.sources])
    weights /= weights.max()
    vector = weights @ np.array([matrix[pieces].mean(0) for _, pieces in change.sources])
    norms = [np.linalg.norm(matrix[pieces], axis=1).mean() for _, pieces in change.sources]
    if not (blend_norm := np.linalg.norm(vector)) > 0:
        raise change.edit.create_error("its blend is the zero vector. Use other words.")
    return vector / blend_norm * (1 if change.edit.norm == "unit" else np.average(norms, weights=weights))


def _check_tokens(vocabulary: Vocabulary, edit: Edit) -> None:
    for text in (edit.word, edit.meaning, *edit.blend):
        if special_token := vocabulary.find_special_token(text):
            raise edit.create_error(
                f"{special_token} is a special token, which no edit may change or use. Name a word."
            )
    if not vocabulary.normalize_spelling(edit.word):
        raise edit.create_error("the tokenizer removes all of its characters. Delete the edit.")


def _reject_common_words(vocabulary: Vocabulary, edits: Sequence[Edit], existing_rows: Sequence[list[int]]) -> None:
    ambiguous_terms = [
        f"{edit.word} ({edit.position})"
        for edit, rows in zip(edits, existing_rows, strict=True)
        if edit.in_glossary and rows and rows[0] < _COMMON_TOKEN_COUNT
        if edit.word != edit.word.lower() or _FUNCTION_WORD.fullmatch(edit.word)
        if vocabulary.get_word_rows(edit.word.lower()) == rows == vocabulary.get_word_rows(edit.word.upper())
    ]
    if ambiguous_terms:
        raise InputError(
            f"The model ignores case, and would confuse these terms with common words: {', '.join(ambiguous_terms)}. "
            "Remove them, or use a cased model. To change the common word itself, write the term in lowercase; "
            "one as common as 'it' needs an edit in a TOML file."
        )
