"""The content blocks of a report. Each is rendered by the template macro of the same name."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

_MAX_BARS = 1000


@dataclass(frozen=True)
class Section:
    title: str
    block: object
    note: str = ""
    # Whether the note is a warning.
    is_alert: bool = False


@dataclass(frozen=True)
class Table:
    # Empty for a list of names and values.
    header: Sequence[str]
    rows: Sequence[Sequence[object]]


@dataclass(frozen=True)
class Bars:
    counts: Mapping[str, int]
    # The denominator of the percentages.
    total: int

    @property
    def largest(self) -> list[tuple[str, int]]:
        return sorted(self.counts.items(), key=lambda item: -item[1])[:_MAX_BARS]


def build_property_table(values: Mapping[str, Any]) -> Table:
    """Return a table with a row for each non-empty value, flattening nested mappings."""
    rows: list[Sequence[object]] = []
    for name, value in values.items():
        if isinstance(value, Mapping):
            rows += ((f"{format_name(name)}: {inner}", item) for inner, item in build_property_table(value).rows)
        elif value not in (None, "", []):
            rows.append((format_name(name), ", ".join(map(format_value, value)) if isinstance(value, list) else value))
    return Table((), rows)


def format_name(name: str) -> str:
    return name.replace("_", " ")


def format_value(value: object) -> str:
    match value:
        case None:
            return ""
        case bool():
            return "yes" if value else "no"
        case int():
            return f"{value:,}"
        case float():
            return f"{value:,.1f}" if abs(value) >= 100 else f"{value:.3g}" if 0 < abs(value) < 1e-3 else f"{value:.4f}"
    return str(value)
