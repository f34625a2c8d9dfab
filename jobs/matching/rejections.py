"""The limit on a corpus's rejected rows, which staging checks for read errors and the index step for all errors."""

from sentmill.jobs.matching.spec import MatchSpec
from sentmill.storage.errors import InputError


def check_corpus_rows(spec: MatchSpec, row_count: int, valid_count: int, first_error: str) -> str | None:
    """Return a note about the rejected rows, if any. Raise `InputError` if there are too many, or no others."""
    if not row_count:
        raise InputError(f"The corpus {spec.corpus} has no rows, so nothing can match. Give a corpus with texts.")
    if not (rejected_count := row_count - valid_count):
        return None
    rejection = f"{rejected_count:,} of the corpus's {row_count:,} rows were rejected"
    if not valid_count:
        raise InputError(f"{rejection}. The first: {first_error}. Name a column of texts with --corpus-text.")
    if rejected_count / row_count > spec.max_errors:
        raise InputError(
            f"{rejection}, more than --max-errors allows ({spec.max_errors:.4g}). The first: {first_error}. "
            "Check --corpus-text, or raise --max-errors to match against the other rows."
        )
    return f"{rejection}, and match no query. The first: {first_error}."
