"""Resolve columns by name or position, or infer them where the choice is unambiguous."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa

from sentmill.storage.errors import InputError
from sentmill.storage.tables.cells import convert_to_text, is_structure, is_text_type

_NUMBER_OR_DATE = re.compile(r"[-+]?\d[\d.,:/ -]*")
_LETTER = re.compile(r"[^\W\d_]")
# Several words, or a script that is written without spaces.
_PHRASE = re.compile(r"[^\W\d_]\S*\s+\S*[^\W\d_]|[\u0e00-\u0eff\u3040-\u9fff]{5}")
SAMPLE_ROWS = 500


def normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", name.strip().casefold())


def looks_like_data(header_cell: str) -> bool:
    """Return whether `header_cell` is a sentence, a number or a date. A name such as "Order no." is none of these."""
    cell = header_cell.strip()
    word_count = len(cell.split())
    is_sentence = word_count > 3 or cell.endswith("!") or (word_count == 3 and cell.endswith((".", "?")))
    return is_sentence or bool(_NUMBER_OR_DATE.fullmatch(cell))


def select_column_names(references: Sequence[str]) -> list[str]:
    return [reference for reference in references if not any(map(str.isdecimal, reference.split("+")))]


def is_phrase(text: str) -> bool:
    return bool(_PHRASE.search(text))


def match_column(reference: str, names: Sequence[str]) -> str | None:
    """Return the only one of `names` that has the name or position `reference`, or None."""
    if reference in names:
        return reference
    matches = [name for name in names if normalize_name(name) == normalize_name(reference)]
    if len(matches) == 1:
        return matches[0]
    return names[int(reference) - 1] if reference.isdecimal() and 1 <= int(reference) <= len(names) else None


def find_column(reference: str, names: Sequence[str], path: Path) -> str:
    """Return the result of `match_column`. Raise `InputError` if it is None."""
    if (name := match_column(reference, names)) is not None:
        return name
    problem = "several columns like" if normalize_name(reference) in map(normalize_name, names) else "no column"
    hint = "If it has several columns, name its --delimiter." if len(names) == 1 else ""
    raise InputError(f"{path} has {problem} {reference!r}. Choose from {format_names(names)}. {hint}".strip())


def infer_text_columns(cells: pa.Table, count: int, path: Path) -> list[str]:
    """Return the `count` text columns in file order. Raise `InputError` if they are ambiguous."""
    names = cells.column_names
    if len(names) == count == 1:
        return names
    if count == 1 and len(matches := [name for name in names if normalize_name(name) == "text"]) == 1:
        return matches
    samples = {
        name: [text for text in convert_to_text(cells[name][:SAMPLE_ROWS]).to_pylist() if text and text.strip()]
        for name in names
        if is_text_type(cells[name].type) and not _is_mostly_structure(cells[name])
    }
    word_columns = [
        name for name, texts in samples.items() if not texts or 2 * sum(map(_contains_words, texts)) >= len(texts)
    ]
    phrase_columns = [name for name in word_columns if 5 * sum(map(is_phrase, samples[name])) > len(samples[name])]
    for candidates in (word_columns, phrase_columns):
        if len(candidates) == count:
            return candidates
    options = " ".join(["--text COLUMN"] * count)
    raise InputError(f"Cannot tell where the text is in {path}. Pass {options}, choosing from {format_names(names)}.")


def format_names(names: Sequence[str]) -> str:
    formatted = ", ".join(f"{position} {name[:40]!r}" for position, name in enumerate(names[:30], start=1))
    return formatted + (f" and {len(names) - 30} more" if len(names) > 30 else "")


def _is_mostly_structure(column: pa.ChunkedArray) -> bool:
    structures = is_structure(column[:SAMPLE_ROWS])
    return structures.true_count > structures.false_count


def _contains_words(text: str) -> bool:
    """Return whether `text` has words, as opposed to a number, a date or an id."""
    return bool(_PHRASE.search(text) or (_LETTER.search(text) and not any(map(str.isdigit, text))))
