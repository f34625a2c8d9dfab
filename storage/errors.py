"""User-facing errors. Each message names the cause and the fix."""

import re

_URL_PASSWORD = re.compile(r"(://[^\s/:@]*:)\S*(?=@)|([?&]\w*password=)[^\s&]*")


class SentmillError(Exception):
    """A failure that is not retryable."""

    exit_status = 1


class InputError(SentmillError):
    """Invalid usage or input."""

    exit_status = 2


class DamagedFileError(SentmillError):
    """A file in the store is missing, or no longer matches its recorded checksum."""


def redact_passwords(text: str) -> str:
    """Return `text` with the password of every URL replaced by `***`."""
    return _URL_PASSWORD.sub(lambda match: f"{match[1] or match[2]}***", text)


def summarize_error(error: BaseException) -> str:
    """Return the first line of `error`, with passwords redacted."""
    lines = str(error).strip().splitlines()
    return redact_passwords(lines[0]) if lines else type(error).__name__
