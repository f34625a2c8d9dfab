"""Use the text columns that a model was trained on, for a scoring job without `--text`."""

import re
from contextlib import suppress
from pathlib import Path

from sentmill.jobs.models.config import ModelConfig
from sentmill.jobs.scoring.rows import RowReader
from sentmill.jobs.scoring.spec import ScoringSpec
from sentmill.storage.errors import InputError
from sentmill.storage.records import Json

# The name of a column without a header, which does not identify it in another file.
_GENERATED_NAME = re.compile(r"column_\d+")


def choose_text_option(spec: ScoringSpec, model_config: ModelConfig, path: Path) -> Json:
    """Return the `text` option for `path`, or no option if its columns are inferred. Raise `InputError` if unreadable.

    Inference never selects joined columns or a nested field, so such trained columns take precedence over it.
    Other trained columns apply only if inference fails.
    """
    columns = model_config.metadata.get("text_columns", [])
    candidates: list[Json] = [{}]
    if len(columns) == spec.text_count and not any(map(_GENERATED_NAME.search, columns)):
        candidates.insert(0 if model_config.compound_text_columns else 1, {"text": columns})
    for options in candidates if len(candidates) > 1 else ():
        with suppress(InputError):
            check_first_rows(spec.model_copy(update=options), path)
            return options
    check_first_rows(spec, path)
    return {}


def check_first_rows(spec: ScoringSpec, path: Path) -> None:
    next(RowReader(spec).read(path), None)
