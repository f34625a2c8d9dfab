"""Convert a call's Python arguments to a spec's values and input paths. In-memory data become temporary files."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from pathlib import Path
from typing import Any, get_args, get_origin

import pyarrow as pa

from sentmill.jobs.core.spec import JobSpec
from sentmill.paths import convert_location, convert_path
from sentmill.storage.errors import InputError, redact_passwords
from sentmill.storage.remote.locations import is_remote
from sentmill.storage.tables.cells import convert_to_text
from sentmill.storage.tables.formats import get_format
from sentmill.table_files import TableFiles
from sentmill.tables import TableAdapter, adapt_table

_PATH_SAMPLE_SIZE = 100
_MAX_PATH_LENGTH = 4096


class CallArguments:
    """`returns_table` is true for a scoring call without `output`, whose `data` must be in memory."""

    def __init__(
        self, spec_type: type[JobSpec], data: Any, options: Mapping[str, Any], files: TableFiles, returns_table: bool
    ) -> None:
        self._spec_type = spec_type
        self._files = files
        # The temporary file of each parameter that was given in memory.
        self._file_names: dict[str, str] = {}
        self.values = {name: value for name, value in options.items() if value is not None}
        self.inputs: Sequence[str | Path] = []
        self.table: TableAdapter | None = None
        # The columns in the temporary file of `data`.
        self.written_columns: list[str] = []
        if spec_type.inputs_metavar:
            self._convert_data(data, returns_table)
        # After the tables, which resolve the column references.
        for name in sorted(self.values, key=lambda name: name in ("text", "label")):
            self.values[name] = self._convert_option(name, self.values[name])

    def write_files(self, key: str | None) -> None:
        if not self._file_names:
            return
        directory = self._files.write_files(key)
        paths = {name: directory / file_name for name, file_name in self._file_names.items()}
        if "data" in paths:
            self.inputs = [paths.pop("data")]
        self.values |= {name: str(path) for name, path in paths.items()}

    def _convert_data(self, data: Any, returns_table: bool) -> None:
        if isinstance(data, Iterator | Set) and not hasattr(data, "read"):
            data = list(data)  # It may yield paths, as `Path.glob` does.
        if paths := find_paths(data, returns_table):
            if returns_table:
                raise InputError(
                    f"{redact_passwords(str(paths[0]))!r:.80} is read as a path, which needs `output`. Pass `output`, "
                    'or pass texts as a list or as {"text": [...]}.'
                )
            self.inputs = paths
        elif "text" not in self._spec_type.model_fields:
            self._add_documents("data", data)
        else:
            self.table = adapt_table(data)
            self._add_rows("data", self.table, returns_table and "label" not in self._spec_type.model_fields)

    def _add_rows(self, name: str, table: TableAdapter, text_only: bool = False) -> None:
        """With `text_only`, columns that are known not to hold the texts are left out of the file."""
        text_count = getattr(self._spec_type, "text_count", None)
        if table.row_count and not table.labels:
            raise InputError(f"`{name}` has {table.row_count:,} rows but no columns. Pass rows that hold a text.")
        if text_count and not table.row_count and not table.labels:
            # An empty list has no columns, but its result needs the added ones.
            self.values["text"] = [f"column_{position + 1}" for position in range(text_count)]
            arrow_table = pa.table({column: pa.array([], pa.string()) for column in self.values["text"]})
        else:
            if name not in ("valid", "unlabelled"):
                self._resolve_columns(table, text_count)
            text_columns = self.values.get("text", [])
            is_known = text_only and text_columns and set(text_columns) <= set(table.names)
            arrow_table = table.convert_to_arrow(text_columns if is_known else None)
        if name == "data":
            self.written_columns = arrow_table.column_names
        self._file_names[name] = self._files.add_table(name, arrow_table)

    def _resolve_columns(self, table: TableAdapter, text_count: int | None) -> None:
        if table.is_positional and not self.values.keys() & {"text", "label"}:
            if "label" in self._spec_type.model_fields and len(table.names) in (2, 3):
                self.values |= {"text": table.names[:-1], "label": table.names[-1]}
            elif len(table.names) == text_count:
                self.values["text"] = table.names
        for name in self.values.keys() & {"text", "label"}:
            value = self.values[name]
            # A tuple is one reference if it is a label of a pandas MultiIndex.
            references = [value] if isinstance(value, tuple) and value in table.labels else _wrap_in_list(value)
            self.values[name] = [table.resolve_column(reference) for reference in references]

    def _add_documents(self, name: str, texts: Any) -> None:
        """Write one paragraph for each text, or one line with `lines="sentences"`."""
        separator = "\n" if self.values.get("lines") == "sentences" else "\n\n"
        self._file_names[name] = self._files.add_text(name, filter(None, _read_texts(name, texts)), separator)
        if "encoding" in self._spec_type.model_fields:
            self.values["encoding"] = "utf-8"

    def _convert_option(self, name: str, value: Any) -> Any:
        if name not in self._spec_type.model_fields or is_remote(value):
            return value
        annotation = self._spec_type.model_fields[name].annotation
        types = {annotation, *get_args(annotation)}
        if isinstance(value, os.PathLike) or (Path in types and isinstance(value, str)):
            # Absolute, so that a directory is never taken for a registered model of the same name.
            return str(convert_path(value).absolute())
        if (Path in types or name == "topics") and not isinstance(value, str):
            return self._add_option_file(name, value)
        if get_origin(annotation) is list:
            return [str(item) for item in _wrap_in_list(value)]
        if name == "scale" and not isinstance(value, str):
            return ":".join(map(str, _wrap_in_list(value)))  # The spec validates the order of the text form's bounds.
        if name == "label" and isinstance(value, list) and len(value) == 1:
            return value[0]
        # Positions and numeric labels.
        return str(value) if str in types and isinstance(value, int) else value

    def _add_option_file(self, name: str, value: Any) -> None:
        if name == "topics":
            self._file_names[name] = self._files.add_table(name, _convert_topics(value))
        elif name == "edits":
            if isinstance(value, Mapping) and all(isinstance(meaning, str) for meaning in value.values()):
                value = list(value.items())
            self._file_names[name] = self._files.add_table(name, _convert_with_names(value, ["term", "meaning"]))
        elif name == "label_names":
            self._file_names[name] = self._files.add_text(name, _read_texts(name, value), "\n")
        elif name == "vectors":
            raise InputError(f"`vectors` must be the path of a word-vector file, not a {type(value).__name__}.")
        elif find_paths(value, prefer_texts=True):
            raise InputError(f"`{name}` takes one file or directory, not a list of paths.")
        elif name == "corpus":
            self._file_names[name] = self._files.add_table(name, adapt_table(value).convert_to_arrow())
        elif "text" in self._spec_type.model_fields:
            self._add_rows(name, adapt_table(value))
        else:
            self._add_documents(name, value)


def find_paths(data: Any, prefer_texts: bool) -> list[str | Path]:
    """Return the paths and URLs that `data` names, or an empty list if it holds rows.

    A list of strings names paths if at least half of them exist or have a table's file extension. With `prefer_texts`,
    all of them must be existing table files.
    """
    if isinstance(data, str | os.PathLike):
        return [convert_location(data)]
    if not isinstance(data, list | tuple) or not data or not all(isinstance(item, str | os.PathLike) for item in data):
        return []
    if not any(isinstance(item, os.PathLike) for item in data):
        sample = data[:_PATH_SAMPLE_SIZE]
        path_checks = [_check_path(item) for item in sample]
        if not (all(map(all, path_checks)) if prefer_texts else 2 * sum(map(any, path_checks)) >= len(sample)):
            return []
    return [convert_location(item) for item in data]


def _check_path(text: str) -> tuple[bool, bool]:
    """Return whether `text` exists as a path, and whether it has a table's file extension."""
    if not text.strip(" ./~") or len(text) > _MAX_PATH_LENGTH:
        return False, False
    if is_remote(text) and text.startswith(("s3:", "sqlite", "postgres")):
        return False, True
    path = convert_path(text)
    return os.path.exists(path), get_format(path) is not None  # noqa: PTH110  (Path.exists raises for a long name)


def _wrap_in_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def _read_texts(name: str, data: Any) -> list[str]:
    table = adapt_table(data)
    if len(table.names) > 1:
        raise InputError(f"`{name}` has {len(table.names)} columns. Pass one column, or a list of texts.")
    return convert_to_text(table.convert_to_arrow().column(0)).fill_null("").to_pylist() if table.names else []


def _convert_topics(topics: Any) -> pa.Table:
    if isinstance(topics, Mapping) and topics.keys() != {"topic", "text"}:
        topics = [(topic, text) for topic, texts in topics.items() for text in _wrap_in_list(texts) or [None]]
    return _convert_with_names(topics, ["topic", "text"])


def _convert_with_names(data: Any, positional_names: Sequence[str]) -> pa.Table:
    table = adapt_table(data)
    arrow_table = table.convert_to_arrow()
    if table.is_positional and len(table.names) <= len(positional_names):
        return arrow_table.rename_columns(positional_names[: len(table.names)])
    return arrow_table
