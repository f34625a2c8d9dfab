"""Backslash escapes in delimited files. Escaped characters are masked while a record is split, and then restored."""

import re
from typing import Literal

# "backslash": Spark's \" and \\ in quoted cells. "sql": the escapes of MySQL's INTO OUTFILE and PostgreSQL's COPY.
EscapeStyle = Literal["backslash", "sql"]

# Masks are lone surrogates, which decoded text never contains. Each is this offset plus an ASCII code.
_MASK_OFFSET = 0xD800
_UNMASK_TABLE = {_MASK_OFFSET + code: code for code in range(128)}
_SQL_NULL = "\\N"
_SQL_CHARACTERS = {"n": "\n", "r": "\r", "t": "\t", "b": "\b", "f": "\f", "v": "\v", "0": "\0", "Z": "\x1a"}
_ESCAPES = {"backslash": re.compile(r'\\(["\\])'), "sql": re.compile(r"\\(\r\n|[\0-MO-\x7f])")}
_VALID_SQL_ESCAPE = re.compile(r"""\\(?:[\\nrtbfv0Z"',;|\t\r\n]|N(?<![^\t,;|\n]\\N)(?![^\t,;|\r\n]))""")
MASKED_LINE_FEED, MASKED_RETURN, _MASKED_BACKSLASH = (chr(_MASK_OFFSET + code) for code in b"\n\r\\")


def mask_escapes(line: str, style: EscapeStyle) -> str:
    def mask_character(match: re.Match[str]) -> str:
        return "".join(chr(_MASK_OFFSET + ord(character)) for character in _SQL_CHARACTERS.get(match[1], match[1]))

    return _ESCAPES[style].sub(mask_character, line)


def unmask_cells(cells: list[str], source: str, style: EscapeStyle | None) -> list[str]:
    """Return the `cells` that were split from the masked `source`, with their characters restored."""
    if style == "sql":
        cells = ["" if cell == _SQL_NULL else cell for cell in cells]
    elif style == "backslash":  # Spark escapes a backslash only in a quoted cell.
        cells = [cell if f'"{cell}"' in source else cell.replace(_MASKED_BACKSLASH, "\\\\") for cell in cells]
    return [cell if cell.isascii() else cell.translate(_UNMASK_TABLE) for cell in cells]


def has_only_sql_escapes(text: str) -> bool:
    return "\\" not in _VALID_SQL_ESCAPE.sub("", text)
