"""Size limits, far above normal use, that keep a corrupt file from exhausting memory."""

from pathlib import Path

from sentmill.storage.errors import InputError

# In a line, a row of several lines, an item of a JSON array, a cell of a sheet or a text to score.
MAX_CHARACTERS = 16_000_000
# Excel's limit.
MAX_COLUMNS = 16_384
# The uncompressed size of an .xlsx file, or of a file that is one JSON object.
MAX_DOCUMENT_BYTES = 1 << 30


def create_too_long_error(subject: str, path: Path, hint: str = "Split it into several rows.") -> InputError:
    return InputError(f"{subject} of {path} is longer than {MAX_CHARACTERS:,} characters. {hint}")


def check_column_count(column_count: int, path: Path) -> None:
    if column_count > MAX_COLUMNS:
        raise InputError(
            f"{path} has more than {MAX_COLUMNS:,} columns. Check its line ends and --delimiter, or leave some out."
        )
