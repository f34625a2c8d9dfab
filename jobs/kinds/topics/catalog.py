"""Read the `--topics` value: comma-separated names, or a file of topics and their texts."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path

import pyarrow as pa

from sentmill.storage.errors import InputError
from sentmill.storage.tables.cells import convert_to_json, convert_to_text
from sentmill.storage.tables.columns import format_names, looks_like_data, normalize_name
from sentmill.storage.tables.formats import Format, get_format
from sentmill.storage.tables.headers import AmbiguousLayoutError
from sentmill.storage.tables.options import ReadOptions
from sentmill.storage.tables.reading import read_table

# Recognized names of the two columns, in priority order.
_TOPIC_NAMES = ("topic", "topics", "label", "category", "intent", "name")
_TEXT_NAMES = ("text", "description", "keywords", "example", "examples")
_HEADER_HINT = "needs a header row that names the columns topic and text"


def get_topics_file(topics: str) -> Path | None:
    """Return the file that `--topics` names, or None if it lists names."""
    looks_like_path = "," not in topics and ("/" in topics or re.search(r"\w\.\w{2,7}$", topics))
    # Unlike Path.is_file, os.path.isfile does not raise for a string that is too long for a file name.
    return Path(topics) if looks_like_path or os.path.isfile(topics) else None  # noqa: PTH113


def read_topics(topics: str) -> pa.Table:
    """Return the distinct `topic, text` rows. A missing text defaults to the topic's name."""
    path = get_topics_file(topics)
    if path and not path.is_file():
        raise InputError(f"There is no topics file {topics}. Check its name, or list the topics as a,b,c.")
    rows = _read_file(path) if path else [(name, "") for name in topics.split(",")]
    spellings: dict[str, str] = {}  # "Billing" and "billing " are one topic, in its first spelling.
    normalized_rows = [
        (spellings.setdefault(normalize_name(topic), topic.strip()), text.strip())
        for topic, text in rows
        if topic.strip()
    ]
    distinct = list(dict.fromkeys((topic, text or topic.replace("_", " ")) for topic, text in normalized_rows))
    if not distinct:
        raise InputError("--topics names no topic. List them as a,b,c, or give a file of topic,text rows.")
    return pa.table({"topic": [topic for topic, _ in distinct], "text": [text for _, text in distinct]})


def _read_file(path: Path) -> list[tuple[str, str]]:
    try:
        header = _has_header(path)
        batches = list(read_table(path, ReadOptions(header=header), ["topic"] if header else []))
    except AmbiguousLayoutError as error:  # Its hint names options that apply only to the job's input.
        raise InputError(f"{path} {_HEADER_HINT}, on its first line.") from error
    rows = []
    for batch in batches:
        if row_error := next(filter(None, batch.errors), None):
            raise InputError(f"{path}: {row_error}. Correct that row; a text with commas needs quote marks around it.")
        if not batch.errors:
            continue
        topic, *text = _choose_columns(batch.cells, path) if header else batch.cells.column_names
        topics = convert_to_text(batch.cells[topic]).fill_null("").to_pylist()
        texts = _get_texts(batch.cells[text[0]]) if text else [[""]] * len(topics)
        rows += [(topic, text) for topic, topic_texts in zip(topics, texts, strict=True) for text in topic_texts]
    if not header and len(rows) == 1 and "," in rows[0][0]:
        raise InputError(f"{path} has all its topics on one line. Put each on a line of its own.")
    if unassigned_text := next((text for topic, text in rows if text.strip() and not topic.strip()), None):
        raise InputError(f"{path} has a text without a topic: {unassigned_text[:60]!r}. Give each row its topic.")
    return rows


def _has_header(path: Path) -> bool:
    if get_format(path) in (Format.JSON, Format.JSON_LINES, Format.PARQUET):
        return True
    with suppress(AmbiguousLayoutError):
        if "topic" in map(normalize_name, next(read_table(path, ReadOptions(), ["topic"])).cells.column_names):
            return True
    cells = next(read_table(path, ReadOptions(header=False))).cells
    first_row = [convert_to_text(column)[0].as_py() or "" for column in cells.columns if len(column)]
    header_names = {*_TOPIC_NAMES, *(_TEXT_NAMES if len(first_row) > 1 else ["text"])}
    if any(normalize_name(cell) in header_names for cell in first_row):
        return True
    # One column rarely has a header. In two columns, a sentence or a repeated topic in row 1 rules one out.
    if len(first_row) == 2:
        return not looks_like_data(first_row[1]) and first_row[0] not in convert_to_text(cells[0]).to_pylist()[1:]
    return len(first_row) > 2


def _choose_columns(cells: pa.Table, path: Path) -> list[str]:
    """Return the name of the topic column, then that of the text column if there is one."""
    names = cells.column_names
    by_normalized_name = {normalize_name(name): name for name in names}
    topic, text = (
        next((by_normalized_name[key] for key in keys if key in by_normalized_name), None)
        for keys in (_TOPIC_NAMES, _TEXT_NAMES)
    )
    if topic and text:
        return [topic, text]
    if len(names) == 1:
        return names
    if len(names) == 2 and by_normalized_name.keys() & {"topic", "text"}:
        return names[::-1] if normalize_name(names[0]) == "text" or normalize_name(names[1]) == "topic" else names
    raise InputError(f"{path} {_HEADER_HINT}. It has {format_names(names)}.")


def _get_texts(column: pa.ChunkedArray) -> list[list[str]]:
    """Return each cell's texts. A list cell holds several texts for one topic."""
    values = (json.loads(source or "null") for source in convert_to_json(column).to_pylist())
    return [
        [*map(str, value or [""])] if isinstance(value, list) else [text or ""]
        for value, text in zip(values, convert_to_text(column).to_pylist(), strict=True)
    ]
