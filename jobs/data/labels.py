"""Label cell parsing. A model stores its scheme, so that `evaluate` parses a test file the same way."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from sentmill.jobs.data.examples import NOT_RELEVANT, RELEVANT
from sentmill.jobs.data.label_names import read_label_names
from sentmill.storage.errors import InputError
from sentmill.storage.tables.columns import normalize_name

NO_SEPARATOR = "none"
_BOOLEANS = dict.fromkeys(("1", "true", "yes"), True) | dict.fromkeys(("0", "false", "no"), False)
# Spreadsheets and data frames turn 3 into 3.0.
_INTEGRAL_FLOAT = re.compile(r"(-?\d+)[.,]0+")
_QUOTED = re.compile(r"'[^']*'|\"[^\"]*\"")
# How spreadsheets, data frames and databases write a missing value.
_NULL_MARKERS = {"N/A", "n/a", "#N/A", "<NA>", "NaN", "NULL", "null", "\\N"}
# These may be real labels: a region, a language code, a polarity.
_AMBIGUOUS_MARKERS = {"na", "nan", "-", "-1", "?"}

Labels = tuple[str, ...]


@dataclass
class LabelScheme:
    pairs: bool = False
    positive: str | None = None
    separator: str | None = None
    multi_label: bool = False
    # The name of each numeric label.
    names: dict[str, str] = field(default_factory=dict)

    def parse(self, cells: Sequence[str], known: Iterable[str] = ()) -> list[Labels | None]:
        """Return each cell's labels, or None if missing. Case variants take a `known` or the most frequent spelling."""
        known = list(known)
        null_markers = _NULL_MARKERS - {*known, self.positive}
        cells = ["" if cell in null_markers else cell for cell in cells]
        if self.pairs:
            return self._parse_relevance(cells)
        rows = [[self.names.get(_normalize_label(label), label) for label in self.split_cell(cell)] for cell in cells]
        label_counts = Counter(label for labels in rows for label in labels).most_common()
        spellings = {
            _normalize_label(label): label for label in (*(label for label, _ in reversed(label_counts)), *known)
        }
        labels = [tuple(sorted({spellings[_normalize_label(label)] for label in labels})) for labels in rows]
        return [row if row or self.multi_label else None for row in labels]

    def split_cell(self, cell: str) -> list[str]:
        labels = [cell]
        if self.multi_label and (items := _parse_list(cell)) is not None:
            labels = items
        elif self.multi_label and self.separator not in (None, NO_SEPARATOR):
            labels = cell.split(self.separator)
        return [label.strip() for label in labels if label.strip()]

    def explain(self, cells: Sequence[str]) -> list[str]:
        """Return notes on any non-obvious interpretation of `cells`."""
        counts = Counter("" if cell in _NULL_MARKERS else cell for cell in cells)
        notes = []
        if self.positive is not None:
            others = [f"{cell[:30]!r} {count:,}" for cell, count in counts.most_common() if cell]
            notes.append(f"Only {self.positive!r} counts as relevant, of {', '.join(others[:8])}.")
        if self.names:
            number, name = next(iter(self.names.items()))
            notes.append(f"Label {number} is named {name!r}; {len(self.names)} labels have names.")
        if self.multi_label and counts[""]:
            notes.append(f"{counts['']:,} rows with an empty label cell are taken to have no topic.")
        if markers := sorted(cell for cell in counts if _normalize_label(cell) in _AMBIGUOUS_MARKERS):
            notes.append(f"Warning: {', '.join(markers)} is read as a label. Empty such cells if it means 'unknown'.")
        return notes

    def _parse_relevance(self, cells: Sequence[str]) -> list[Labels | None]:
        values = [value for value, _ in Counter(filter(None, cells)).most_common()]
        examples = ", ".join(repr(value[:30]) for value in values[:6]) + (", ..." if len(values) > 6 else "")
        truth = {value: parse_boolean(value) for value in values}
        if self.positive is not None and _normalize_label(self.positive) in map(_normalize_label, values):
            truth = {value: _normalize_label(value) == _normalize_label(self.positive) for value in values}
        elif self.positive is not None:
            raise InputError(f"No row has the label {self.positive!r}. Give --positive one of {examples}.")
        if None in truth.values():
            raise InputError(
                f"The labels are not all 0/1, true/false or yes/no: {examples}. Name the relevant one with --positive."
            )
        return [(RELEVANT if truth[cell] else NOT_RELEVANT,) if cell else None for cell in cells]


def infer_topic_scheme(cells: Sequence[str], separator: str | None, names_file: Path | None) -> LabelScheme:
    non_empty_cells = [cell for cell in cells if cell and cell not in _NULL_MARKERS]
    has_lists = separator != NO_SEPARATOR and _contains_lists(non_empty_cells)
    scheme = LabelScheme(separator=separator, multi_label=has_lists or separator not in (None, NO_SEPARATOR))
    if not scheme.multi_label and separator is None:
        _reject_unsplit_lists(set(non_empty_cells))
    if names_file:
        scheme.names = read_label_names(
            names_file, {_normalize_label(label) for cell in non_empty_cells for label in scheme.split_cell(cell)}
        )
    return scheme


def match_spellings(labels: Iterable[str], known: Iterable[str]) -> list[str]:
    """Return `labels`, with each replaced by a `known` label that differs from it only in case or spacing."""
    labels, spellings = list(labels), {_normalize_label(label): label for label in known}
    return [label if (match := spellings.get(_normalize_label(label), label)) in labels else match for label in labels]


def parse_boolean(cell: str) -> bool | None:
    return _BOOLEANS.get(_normalize_label(cell))


def _normalize_label(label: str) -> str:
    number = _INTEGRAL_FLOAT.fullmatch(label.strip())
    return number[1] if number else " ".join(normalize_name(label).split())


def _parse_list(cell: str) -> list[str] | None:
    """Parse a list in JSON, Python, NumPy or PostgreSQL syntax. Return None if `cell` is not a list."""
    if cell[:1] + cell[-1:] not in ("[]", "{}", "()"):
        return None
    with suppress(ValueError):
        return [str(item) for item in json.loads(cell) if item is not None]
    content = cell[1:-1]
    if quoted := _QUOTED.findall(content):
        return [item[1:-1] for item in quoted] if not _QUOTED.sub("", content).strip(", \n") else content.split(",")
    return content.split() if all(item.isdecimal() for item in content.split()) else content.split(",")


def _contains_lists(cells: Sequence[str]) -> bool:
    """Return whether `cells` are lists. Occasional bracketed labels, such as "[deleted]", do not count."""
    lists = [items for cell in cells if (items := _parse_list(cell)) is not None]
    is_multi_hot = len({len(items) for items in lists}) == 1 and len(lists[0]) > 2
    if is_multi_hot and all(parse_boolean(item) is not None for items in lists for item in items):
        raise InputError(f"Labels such as {cells[0][:40]!r} are rows of flags. List each row's labels by name instead.")
    return any(len(items) > 1 for items in lists) or (bool(cells) and len(lists) == len(cells))


def _reject_unsplit_lists(values: set[str]) -> None:
    """Raise `InputError` if `values` look like delimited lists: each combination would become a class."""
    for separator in ",;| ":
        lists = {value: {label.strip() for label in value.split(separator)} for value in values if separator in value}
        all_labels = {label for items in lists.values() for label in items}
        if separator == " " and not all(label.isdecimal() for label in all_labels):
            continue
        if len(lists) > len(all_labels) or any(items & values for items in lists.values()):
            raise InputError(
                f"Labels such as {min(lists, key=len)!r} look like lists. Pass --label-separator '{separator}' if a "
                f"row can have several labels, or --label-separator {NO_SEPARATOR} if each cell is one label."
            )
