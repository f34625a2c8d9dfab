"""Choose the rows to keep. Every other row is a duplicate of a kept row itself, never through a chain."""

from collections.abc import Callable, Iterable
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from sentmill.jobs.corpus.vectors import Indices

# A row, an earlier row, and their score.
Link = tuple[int, int, float]


def assign_duplicates(
    row_count: int, links: Iterable[Link], score_pair: Callable[[int, int], float], threshold: float
) -> tuple[Indices, NDArray[np.float64]]:
    """Return the kept row of each row, which may be itself, and their score.

    `links` are the pairs that reach `threshold`, sorted by their first row. If a row links only to duplicates,
    `score_pair` compares it with the rows that are kept in their place.
    """
    kept_rows, scores = list(range(row_count)), np.ones(row_count)
    for row, row_links in groupby(links, key=lambda link: link[0]):
        linked = {other: score for _, other, score in row_links}
        options = {other: score for other, score in linked.items() if kept_rows[other] == other}
        options = options or {kept: score_pair(row, kept) for kept in {kept_rows[other] for other in linked}}
        best = max(sorted(options), key=options.__getitem__)
        if options[best] >= threshold:
            kept_rows[row], scores[row] = best, options[best]
    return np.array(kept_rows, np.int64), scores
