"""Read the file that `--unlabelled` names."""

from contextlib import suppress
from pathlib import Path

from sentmill.jobs.core.workflow import StagingContext
from sentmill.jobs.data.examples import Examples
from sentmill.jobs.data.splitting import compute_row_key
from sentmill.jobs.scoring.language import require_english
from sentmill.jobs.scoring.rows import RowReader
from sentmill.jobs.training.sampling import sample_rows
from sentmill.jobs.training.spec import SupervisedSpec
from sentmill.storage.errors import InputError
from sentmill.storage.tables.reading import find_tables

# Embedding takes time in proportion to the rows, and the neighbor graph to their square.
MAX_UNLABELED_ROWS = 20_000


def open_unlabeled_rows(path: Path, spec: SupervisedSpec, text_columns: list[str]) -> tuple[RowReader, list[Path]]:
    """Return a reader of the training rows' `text_columns`, or else of an inferred column, and the tables to read."""
    paths = find_tables([path])

    def open_reader(columns: list[str]) -> RowReader:
        reader = RowReader(spec.scoring.parse(spec.get_read_options() | {"text": columns}))
        next(reader.read(paths[0]), None)
        return reader

    with suppress(InputError):
        return open_reader(text_columns), paths
    try:
        return open_reader([]), paths
    except InputError as error:
        raise InputError(f"--unlabelled needs the text column {text_columns[0]!r}, or a single one. {error}") from None


def sample_unlabeled_rows(
    context: StagingContext[SupervisedSpec], path: Path, labeled: Examples
) -> tuple[Examples, str]:
    """Return a uniform sample of the distinct texts at `path` that are not among the `labeled` rows, and a note."""
    job, spec = context.job, context.spec
    reader, paths = open_unlabeled_rows(path, spec, job.sources.columns[0])
    sample = sample_rows(reader, paths, MAX_UNLABELED_ROWS, lambda _: context.report_progress(len(labeled)))
    if sample.rejected > spec.max_errors * sample.rows:
        raise InputError(
            f"{sample.rejected:,} of the {sample.rows:,} --unlabelled rows cannot be used, the first because: "
            f"{sample.first_error}. Correct the rows, or raise --max-errors to leave them out."
        )
    labeled_keys = set(map(compute_row_key, labeled.inputs))
    distinct = {compute_row_key(texts): texts for texts in sample.inputs}
    inputs = [texts for key, texts in distinct.items() if key not in labeled_keys]
    if not inputs:
        raise InputError(f"{path} has no text that is not a labeled row. Name another file as --unlabelled.")
    require_english(job, inputs)
    note = (
        f"Sampled {len(inputs):,} texts from the column {reader.text_columns[0]!r} of {sample.rows:,} unlabeled rows."
    )
    return Examples.from_inputs(inputs), note
