"""Read fastText's supervised format: a text on each line, with its labels as words that start with `__label__`."""

import re
from collections.abc import Iterator
from itertools import islice

import msgspec
import pyarrow as pa

from sentmill.storage.tables.batch import Batch, split_into_batches
from sentmill.storage.tables.headers import SAMPLE_ROWS
from sentmill.storage.tables.text_files import UNDECODABLE, TextFile

# fastText's own scripts put a comma after the label.
_LABEL = re.compile(r"(?<!\S)__label__(\S+)(?: ,(?= ))?\s*")


def is_fasttext(file: TextFile) -> bool:
    has_label = [
        "__label__" in line and bool(_LABEL.search(line)) for line in islice(file, SAMPLE_ROWS) if line.strip()
    ]
    return 2 * sum(has_label) > len(has_label)


def read_fasttext(file: TextFile) -> Iterator[Batch]:
    """Yield the columns `text` and `label`. Several labels of one row are a JSON array."""
    numbered_lines = (item for item in enumerate(file, start=file.first_line_number) if item[1].strip())
    for batch in split_into_batches(numbered_lines, lambda item: len(item[1])):
        lines = [line.replace(UNDECODABLE, "\ufffd") for _, line in batch]
        texts = [_LABEL.sub("", line).strip() for line in lines]
        labels = [
            msgspec.json.encode(names).decode() if len(names) > 1 else "".join(names)
            for names in map(_LABEL.findall, lines)
        ]
        yield Batch(
            pa.table({"text": pa.array(texts, pa.string()), "label": pa.array(labels, pa.string())}),
            [file.format_decode_error(number) if UNDECODABLE in line else None for number, line in batch],
        )
