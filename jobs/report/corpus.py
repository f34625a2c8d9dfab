"""The parts that the reports of corpus jobs share."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import ArrayLike

from sentmill.jobs.corpus.rows import Corpus
from sentmill.jobs.corpus.stored import DamagedResultsError, StoredResults, open_stored_results
from sentmill.jobs.report.blocks import Section
from sentmill.jobs.report.scoring import build_scoring_sections
from sentmill.jobs.scoring.spec import ScoringSpec
from sentmill.storage.ledger.schema import Job
from sentmill.storage.workspace import Workspace

MAX_EXCERPT_CHARACTERS = 300


def build_corpus_sections(
    workspace: Workspace,
    job: Job,
    spec_class: type[ScoringSpec],
    describe_results: Callable[[Job, StoredResults], Iterator[Section]],
) -> Iterator[Section]:
    """Yield the sections of `describe_results` if the job has all its results, then those of a scoring job."""
    try:
        with open_stored_results(workspace, job) as stored:
            if stored:
                yield from describe_results(job, stored)
    except DamagedResultsError:
        yield Section("Results", None, "The stored results are missing or damaged.")
    yield from build_scoring_sections(workspace, job, spec_class)


def read_texts(corpus: Corpus, rows: ArrayLike) -> list[str]:
    """Return the texts of the valid input `rows`, which count from 0."""
    return [corpus.texts[index].as_py() for index in np.ravel(np.searchsorted(corpus.row_indices, rows)).tolist()]


def read_excerpts(corpus: Corpus, rows: ArrayLike) -> list[str]:
    """Return the start of each text of `read_texts`."""
    limit = MAX_EXCERPT_CHARACTERS
    return [text[:limit] + "…" * (len(text) > limit) for text in read_texts(corpus, rows)]
