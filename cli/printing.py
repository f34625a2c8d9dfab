"""Print tables, records and JSON. User text is never interpreted as markup or terminal control sequences."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import click

from sentmill.formatting import sanitize_text
from sentmill.jobs.core.formatting import format_table


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    click.echo(sanitize_text(format_table(header, rows)))


def print_record(record: Mapping[str, Any], exclude: Sequence[str] = (), indent: str = "") -> None:
    for name, value in record.items():
        if name in exclude:
            continue
        if isinstance(value, Mapping) and value:
            click.echo(f"{indent}{sanitize_text(name)}:")
            print_record(value, exclude, f"{indent}  ")
        elif value not in (None, [], {}):
            formatted = ", ".join(map(str, value)) if isinstance(value, list) else value
            click.echo(f"{indent}{sanitize_text(name)}: {sanitize_text(formatted)}")
