"""Format values for display."""

import re
from datetime import datetime

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def sanitize_text(value: object) -> str:
    """Replace control characters and lone surrogates, so that user text cannot act as a terminal command."""
    return _CONTROL_CHARACTERS.sub("\ufffd", str(value))


def format_timestamp(seconds: float | None) -> str | None:
    return None if seconds is None else datetime.fromtimestamp(seconds).astimezone().isoformat(timespec="seconds")
