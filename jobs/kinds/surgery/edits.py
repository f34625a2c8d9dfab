"""The `Edit` record, a word and the weighted words that define its vector, and the TOML reader for edits."""

import math
import tomllib
import unicodedata
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sentmill.storage.errors import InputError
from sentmill.storage.tables.text_files import UNDECODABLE, TextFile

_KEYS = ("word", "blend", "like", "norm")
_NORMS = ("sources", "unit")
_PUNCTUATION = ",;:.!?()\"'“”‘’"


@dataclass(frozen=True)
class Edit:
    # The location in the edits file, such as "edit 3".
    position: str
    word: str
    blend: dict[str, float]
    # The phrase that an equal-weight blend was built from, or "" for explicit weights.
    meaning: str = ""
    norm: str = "sources"
    in_glossary: bool = False

    def create_error(self, reason: str) -> InputError:
        return _create_edit_error(self.position, self.word, reason)


def build_equal_blend(meaning: str) -> dict[str, float]:
    words = [word for raw_word in meaning.split() if (word := raw_word.strip(_PUNCTUATION))] or meaning.split()
    return {word: count / len(words) for word, count in Counter(words).items()}


def normalize_term(text: str) -> str:
    """Return `text` in NFC with single spaces, the most common form and the only one many tokenizers match."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def read_toml(path: Path, encoding: str | None = None) -> list[Edit]:
    text = "".join(TextFile(path, encoding, skip_lines=0))
    if UNDECODABLE in text:
        raise InputError(f"{path} is not valid text in its encoding. Save it as UTF-8, or name its --encoding.")
    try:
        document = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"{path} is not valid TOML: {error}. Each edit begins with [[edit]], texts need straight quote marks, "
            "and a glossary's name ends in .csv."
        ) from error
    if unknown_keys := [key for key in document if key != "edit"]:
        raise InputError(
            f"{path} has the unknown key {unknown_keys[0]!r} outside any edit. Begin each edit with [[edit]]."
        )
    entries = document.get("edit", [])
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise InputError(f"{path} has no list of edits. Begin each edit with [[edit]], in double brackets.")
    return [_parse_edit(entry, f"edit {number}") for number, entry in enumerate(entries, start=1)]


def _parse_edit(entry: dict[str, Any], position: str) -> Edit:
    word = normalize_term(entry["word"]) if isinstance(entry.get("word"), str) else ""

    def create_error(reason: str) -> InputError:
        return _create_edit_error(position, word, reason)

    if unknown_keys := [key for key in entry if key not in _KEYS]:
        raise create_error(f"it has the unknown key {unknown_keys[0]!r}. The keys are {', '.join(_KEYS)}.")
    if not word:
        raise create_error('it names no word. Give it word = "...", with the quote marks.')
    if (norm := entry.get("norm", "sources")) not in _NORMS:
        raise create_error(f'norm cannot be {norm!r}. Use "unit", or omit it to match the norms of the source vectors.')
    if ("blend" in entry) == ("like" in entry):
        raise create_error('it needs either blend = { word = weight, ... } or like = "some words", and not both.')
    if "like" in entry:
        if not isinstance(like := entry["like"], str) or not like.strip():
            raise create_error('its blend is empty. Say what it means, as like = "some words", or delete the edit.')
        return Edit(position, word, build_equal_blend(normalize_term(like)), normalize_term(like), norm)
    if not isinstance(blend := entry["blend"], dict) or not blend:
        raise create_error("its blend is empty, or is not a table. Write it as blend = { word = weight, ... }.")
    for source, weight in blend.items():
        if isinstance(weight, dict):
            raise create_error(f"TOML reads the dot after {source!r} as a nested table. Put that word in quote marks.")
        if type(weight) not in (int, float) or not math.isfinite(weight):
            raise create_error(f"the weight of {source!r} is {weight!r}. Give a number, without quote marks.")
        if weight < 0:
            raise create_error(f"the weight of {source!r} is negative. Give it 0 or more.")
    if not any(blend.values()):
        raise create_error("all of its weights are zero. Give some word a weight above 0.")
    return Edit(position, word, {source: float(weight) for source, weight in blend.items()}, norm=norm)


def _create_edit_error(position: str, word: str, reason: str) -> InputError:
    return InputError(f"Cannot apply {position}{f' ({word!r})' if word else ''}: {reason}")
