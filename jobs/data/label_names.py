"""The file that gives numeric labels their names: a list in order, or a table of numbers and names."""

from collections.abc import Collection
from contextlib import suppress
from itertools import dropwhile
from pathlib import Path

from sentmill.storage.errors import InputError
from sentmill.storage.tables.cells import convert_to_text
from sentmill.storage.tables.columns import normalize_name
from sentmill.storage.tables.headers import AmbiguousLayoutError
from sentmill.storage.tables.options import NO_DELIMITER, ReadOptions
from sentmill.storage.tables.reading import find_tables, read_table

_HEADERS = {"name", "names", "label", "labels", "label name", "class", "classes", "category", "topic", "intent"}


def read_label_names(path: Path, numbers: Collection[str]) -> dict[str, str]:
    """Return the names in `path` by label number. Raise `InputError` unless it names all of `numbers`."""
    if non_numeric := next((number for number in sorted(numbers) if not number.isdecimal()), None):
        raise InputError(
            f"--label-names names numbers, but {non_numeric!r} is a label. Leave it out, or check --label."
        )
    path, used_numbers = find_tables([path])[0], {int(number) for number in numbers}
    names = _read_numbered_names(path) or _read_listed_names(path, used_numbers)
    if unnamed := used_numbers - names.keys():
        raise InputError(f"{path} has no name for label {min(unnamed)}. Add one.")
    return {str(number): name for number, name in names.items()}


def _read_numbered_names(path: Path) -> dict[int, str]:
    """Return the names by number; empty unless each row below any header is a number and a name."""
    with suppress(AmbiguousLayoutError):
        rows = [sorted(row, key=str.isdecimal, reverse=True) for row in _read_rows(path, None) if any(row)]
        rows = rows[1:] if rows and not rows[0][0].isdecimal() else rows
        if all(len(row) == 2 and row[0].isdecimal() and row[1] for row in rows):
            names = {int(number): name for number, name in rows}
            if len(names) < len(rows):
                raise InputError(f"{path} gives one number several names. Keep one row for each.")
            return names
    return {}


def _read_listed_names(path: Path, used_numbers: set[int]) -> dict[int, str]:
    rows = _read_rows(path, NO_DELIMITER)
    if any(any(row[1:]) for row in rows):
        raise InputError(f"{path} has several columns. Keep only the names, or a number and a name in each row.")
    names = "\n".join(" ".join(row[0].splitlines()) for row in rows).strip().splitlines()
    # A comment or header would offset every name's index.
    names = list(dropwhile(lambda name: name.startswith("# "), names))
    if names and normalize_name(names[0]).replace("_", " ") in _HEADERS:
        del names[0]
    valid_offsets = [offset for offset in (0, 1) if used_numbers <= set(range(offset, offset + len(names)))]
    if len(valid_offsets) != 1 or not all(names):
        raise InputError(
            f"{path} holds {len(names)} names, which does not show what labels {min(used_numbers, default=0)} to "
            f"{max(used_numbers, default=0)} are called. Give one name to a line, from label 0 or 1 to the highest."
        )
    return dict(enumerate(names, start=valid_offsets[0]))


def _read_rows(path: Path, delimiter: str | None) -> list[list[str]]:
    return [
        [(cell or "").strip() for cell in row]
        for batch in read_table(path, ReadOptions(header=False, delimiter=delimiter))
        for row in zip(*(convert_to_text(column).to_pylist() for column in batch.cells.columns), strict=True)
    ]
