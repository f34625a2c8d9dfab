"""Read a table of terms and their meanings as edits."""

from pathlib import Path

from sentmill.jobs.kinds.surgery.edits import Edit, build_equal_blend, normalize_term
from sentmill.storage.errors import InputError
from sentmill.storage.tables.batch import Batch
from sentmill.storage.tables.cells import convert_to_text
from sentmill.storage.tables.columns import normalize_name
from sentmill.storage.tables.headers import AmbiguousLayoutError
from sentmill.storage.tables.options import ReadOptions
from sentmill.storage.tables.reading import read_table

# Common column names, in order of precedence. One unambiguous name is enough to identify a header. The other names need
# a match in both columns, because "desc,description" can be an entry.
_UNAMBIGUOUS_TERM_NAMES = ("term", "word", "abbreviation", "acronym", "jargon", "short form", "shorthand")
_UNAMBIGUOUS_MEANING_NAMES = ("meaning", "stands for", "full form", "long form")
_TERM_NAMES = (*_UNAMBIGUOUS_TERM_NAMES, "abbr", "short", "code")
_MEANING_NAMES = (*_UNAMBIGUOUS_MEANING_NAMES, "like", "expansion", "long", "definition", "explanation", "description")


def read_glossary(path: Path, options: ReadOptions) -> list[Edit]:
    batches, columns = _read_with_header(path, options) or _read_without_header(path, options)
    pairs: list[tuple[str, ...]] = []
    for batch in batches:
        if row_error := next(filter(None, batch.errors), None):
            raise InputError(
                f"{path}: {row_error}. Correct that row; a meaning with commas needs quote marks around it."
            )
        pairs += filter(any, zip(*(_get_texts(batch, column) for column in columns), strict=True))
    edits = [
        Edit(f"entry {number}", term, build_equal_blend(meaning), meaning, in_glossary=True)
        for number, (term, meaning) in enumerate(pairs, start=1)
    ]
    for edit in edits:
        if not edit.word:
            raise edit.create_error(f"it has no term for the meaning {edit.meaning!r}. Give it one, or delete the row.")
        if not edit.meaning:
            raise edit.create_error("it has no meaning, so its blend is empty. Give it one, or delete the row.")
    return edits


def _read_with_header(path: Path, options: ReadOptions) -> tuple[list[Batch], list[str]] | None:
    """Return the batches and the term and meaning columns, or None if the first row is not a header.

    An entry looks like a header, so the first row is one only with --header or with known column names.
    """
    if options.header is False:
        return None
    batches = list(read_table(path, options.model_copy(update={"header": True}), ["term", "meaning"]))
    names = {normalize_name(name).removesuffix("s"): name for name in batches[0].cells.column_names}
    matches = [[names[name] for name in known_names if name in names] for known_names in (_TERM_NAMES, _MEANING_NAMES)]
    if all(matches):
        return batches, [columns[0] for columns in matches]
    unambiguous_matches = (
        name in known_names
        for name, known_names in zip(names, (_UNAMBIGUOUS_TERM_NAMES, _UNAMBIGUOUS_MEANING_NAMES), strict=False)
    )
    if options.header or any(unambiguous_matches):
        return batches, _choose_two_columns(path, batches)
    return None


def _read_without_header(path: Path, options: ReadOptions) -> tuple[list[Batch], list[str]]:
    options = options.model_copy(update={"header": False})
    try:
        batches = list(read_table(path, options))
    except AmbiguousLayoutError:  # In a glossary, "fx, currency exchange" is two columns.
        batches = list(read_table(path, options.model_copy(update={"delimiter": ","})))
    return batches, _choose_two_columns(path, batches)


def _choose_two_columns(path: Path, batches: list[Batch]) -> list[str]:
    first_batch = batches[0]
    non_empty_columns = [name for name in first_batch.cells.column_names if any(_get_texts(first_batch, name))]
    if non_empty_columns and len(non_empty_columns) != 2:
        raise InputError(
            f"{path} needs two columns, the term and its meaning, or a header that names them term and meaning. "
            "A meaning with commas needs quote marks around it."
        )
    return non_empty_columns


def _get_texts(batch: Batch, column: str) -> list[str]:
    if column not in batch.cells.column_names:  # JSON records may omit the key.
        return [""] * len(batch.errors)
    return [normalize_term(text or "") for text in convert_to_text(batch.cells[column]).to_pylist()]
