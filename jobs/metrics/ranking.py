"""Ranking metrics over queries, with bootstrap intervals. Ties get no credit."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sentmill.jobs.data.examples import Indicators
from sentmill.jobs.data.splitting import normalize_text
from sentmill.storage.records import Json

RANKING_METRICS = ("map", "mrr", "ndcg_at_10", "precision_at_1")
RESAMPLE_COUNT = 2000

_DISCOUNTS = 1 / np.log2(np.arange(10) + 2)


def measure_queries(truth: Indicators, scores: NDArray[Any], queries: Sequence[str]) -> NDArray[np.float64]:
    """Return the `RANKING_METRICS` of each query with a relevant row. Return no row if most queries are unique."""
    rows_by_query = defaultdict(list)
    for row, query in enumerate(queries):
        rows_by_query[normalize_text(query)].append(row)
    is_ranking = 2 * sum(len(rows) for rows in rows_by_query.values() if len(rows) > 1) >= len(queries)
    answered = (rows for rows in rows_by_query.values() if is_ranking and truth[rows].any())
    return np.array([_measure_query(truth[rows], scores[rows]) for rows in answered]).reshape(-1, len(RANKING_METRICS))


def summarize_queries(values: NDArray[np.float64]) -> Json:
    """Return the means of `values`, a result of `measure_queries`, with their 95% intervals and the query count."""
    if not len(values):
        return {}
    rng, count = np.random.default_rng(0), len(values)
    means = [
        np.bincount(rng.integers(count, size=count), minlength=count) @ values / count for _ in range(RESAMPLE_COUNT)
    ]
    intervals = dict(zip(RANKING_METRICS, np.quantile(means, [0.025, 0.975], axis=0).T.tolist(), strict=True))
    return dict(zip(RANKING_METRICS, values.mean(0), strict=True)) | {"queries": count, "intervals": intervals}


def _measure_query(truth: Indicators, scores: NDArray[Any]) -> tuple[float, float, float, float]:
    # The zero-based ranks of the relevant rows, each behind the irrelevant rows with an equal score.
    ranks = np.flatnonzero(truth[np.lexsort((truth, -scores))])
    # `average_precision_score` without its input validation, which takes a millisecond per query.
    retrieved_counts = len(scores) - np.searchsorted(np.sort(scores), scores[truth])
    precisions = (len(ranks) - np.searchsorted(np.sort(scores[truth]), scores[truth])) / retrieved_counts
    ndcg = _DISCOUNTS[ranks[ranks < len(_DISCOUNTS)]].sum() / _DISCOUNTS[: len(ranks)].sum()
    return precisions.mean(), 1 / (1 + ranks[0]), ndcg, ranks[0] == 0
