"""What replacing an input with its own scored rows would lose."""

from collections.abc import Sequence
from pathlib import Path

from sentmill.storage.tables.columns import select_column_names
from sentmill.storage.tables.dialects import detect_layout
from sentmill.storage.tables.fasttext import is_fasttext
from sentmill.storage.tables.formats import Format, get_input_format
from sentmill.storage.tables.json_rows import find_document_rows
from sentmill.storage.tables.options import ReadOptions
from sentmill.storage.tables.text_files import UNDECODABLE, TextFile


def describe_rewrite_loss(path: Path, options: ReadOptions, text: Sequence[str]) -> str | None:
    """Return what is in `path` but not in the batches of `read_table`, or None. This reads the whole file."""
    file_format, expected_columns = get_input_format(path), select_column_names(text)
    if options.skip_footer:
        return "its footer"
    if file_format in (Format.PARQUET, Format.XLSX, Format.NUMPY):
        return None
    file = TextFile(path, options.encoding, options.skip_rows)
    if file_format in (Format.JSON, Format.JSON_LINES):
        if find_document_rows(file, options, expected_columns) is not None:
            return "the JSON object around its rows"
    elif is_fasttext(file):
        return "its fastText format"
    elif (layout := detect_layout(file, options, expected_columns)).first_data_line > 2:
        return "its additional header rows" if layout.has_extra_header_rows else "the rows before its header"
    with file.open() as stream:
        while block := stream.read(1 << 20):
            if UNDECODABLE in block:
                return f"its bytes that are not valid {file.encoding}"
    return None
