"""Workarounds for how the tokenizers library matches added tokens, applied to the content of tokenizer.json.

The marks are Unicode noncharacters, which are reserved for internal use.
"""

import re
from collections import defaultdict
from collections.abc import Collection
from itertools import combinations
from typing import Any

DUPLICATE_MARK = "\ufdd0"
_BREAK_MARK = "\ufdd1"
_WORD = re.compile(r"\w+")


def drop_duplicate_marks(tokenizer_json: dict[str, Any]) -> None:
    """Prepend a normalizer that removes `DUPLICATE_MARK` before matching.

    An added token spelled like an existing subword would share its row and change other words, so its name ends in that
    mark.
    """
    remove_duplicate_mark = {"type": "Replace", "pattern": {"String": DUPLICATE_MARK}, "content": ""}
    tokenizer_json["normalizer"] = _build_sequence("normalizers", remove_duplicate_mark, tokenizer_json["normalizer"])


def fix_shadowed_terms(tokenizer_json: dict[str, Any], old_terms: Collection[str], new_terms: Collection[str]) -> None:
    """Prevent a partial match of a long term from hiding a shorter term inside it.

    In "ftp servers" the library matches "ftp server", rejects it as not a whole word, and never tries "ftp". The
    normalizer inserts `_BREAK_MARK` at the space to prevent that match, and the pre-tokenizer removes it.
    """
    terms, new_term_set = {*old_terms, *new_terms}, set(new_terms)
    # Grouped by the character after the space, so that few patterns are tried at each position.
    patterns = defaultdict(list)
    for term in sorted(terms):
        if (
            " " in term
            and (nested_terms := _list_phrases(term) & terms)
            and not new_term_set.isdisjoint({term, *nested_terms})
        ):
            prefix, _, last_word = term.rpartition(" ")
            patterns[last_word[0]].append(rf"(?={re.escape(last_word)}\w)(?<={re.escape(prefix)} )")
            first_word, _, suffix = term.partition(" ")
            patterns[suffix[0]].append(rf"(?={re.escape(suffix)})(?<=\w{re.escape(first_word)} )")
    if not patterns:
        return
    alternatives = "|".join(f"(?={re.escape(initial)})(?:{'|'.join(group)})" for initial, group in patterns.items())
    insert_mark = {"type": "Replace", "pattern": {"Regex": f" (?:{alternatives})"}, "content": f"{_BREAK_MARK} "}
    remove_mark = {"type": "Split", "pattern": {"String": _BREAK_MARK}, "behavior": "Removed", "invert": False}
    tokenizer_json["normalizer"] = _build_sequence("normalizers", tokenizer_json["normalizer"], insert_mark)
    tokenizer_json["pre_tokenizer"] = _build_sequence("pretokenizers", remove_mark, tokenizer_json["pre_tokenizer"])


def defer_space_replacement(tokenizer_json: dict[str, Any]) -> None:
    """Move the replacement of spaces with ▁ from the normalizer to the pre-tokenizer.

    Gemma's normalizer replaces spaces before added tokens are matched, so `lstrip` could not consume them.
    """
    if tokenizer_json["normalizer"] == {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
        metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "never", "split": False}
        tokenizer_json["normalizer"] = None
        tokenizer_json["pre_tokenizer"] = _build_sequence("pretokenizers", metaspace, tokenizer_json["pre_tokenizer"])


def _list_phrases(term: str) -> set[str]:
    boundaries = sorted({0, len(term), *(boundary for word in _WORD.finditer(term) for boundary in word.span())})
    return {term[start:end] for start, end in combinations(boundaries, 2)} - {term}


def _build_sequence(key: str, *components: dict[str, Any] | None) -> dict[str, Any]:
    return {"type": "Sequence", key: [component for component in components if component]}
