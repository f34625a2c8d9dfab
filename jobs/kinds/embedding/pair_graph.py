"""Which texts are known to match, and the retrieval task that held-out pairs define."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.special import logsumexp

from sentmill.jobs.data.examples import RELEVANT, Examples
from sentmill.jobs.data.splitting import normalize_text
from sentmill.jobs.inference.weights import Floats

Indices = NDArray[np.int64]

# The inverse temperature of the softmax over cosines.
LOGIT_SCALE = 20
_CUTOFF = 10
_QUERY_BLOCK_SIZE = 256
# Training documents that validation queries also search, besides the validation rows' own.
_MAX_DISTRACTORS = 5000


class PairGraph:
    """The distinct queries and documents of `examples`. Texts that differ in case or punctuation are one node."""

    def __init__(self, examples: Examples) -> None:
        self.queries, self.query_ids = _index_distinct(texts[0] for texts in examples.inputs)
        self.documents, self.document_ids = _index_distinct(texts[1] for texts in examples.inputs)
        self.is_positive = np.array([labels == (RELEVANT,) for labels in examples.labels], bool)
        keys, nodes = _index_distinct(map(normalize_text, self.queries + self.documents))
        self._query_nodes, self._document_nodes = np.split(nodes, [len(self.queries)])
        ends = self._query_nodes[self.query_ids], self._document_nodes[self.document_ids]
        edges = np.array(ends)[:, self.is_positive]
        matches = sparse.csr_array((np.ones(edges.shape[1], bool), tuple(edges)), (len(keys), len(keys)))
        self._matches = matches + matches.T
        self._reachable = self._matches + sparse.eye_array(len(keys), dtype=bool)

    def find_matches(self, query_ids: Indices, document_ids: Indices) -> NDArray[np.bool_]:
        """Return a [queries, documents] matrix of whether a row pairs the two, in either order."""
        return self._matches[self._query_nodes[query_ids]][:, self._document_nodes[document_ids]].toarray()

    def find_related(self, query_ids: Indices, document_ids: Indices) -> NDArray[np.bool_]:
        """Return a [queries, documents] matrix of what is no negative: the query, its matches, and their matches."""
        documents = self._reachable[self._document_nodes[document_ids]]
        return (self._reachable[self._query_nodes[query_ids]] @ documents.T).toarray()


class RetrievalTask:
    """Each validation query searches the documents of the validation rows and a sample of the training rows' own."""

    def __init__(self, train: Examples, valid: Examples) -> None:
        self._graph = graph = PairGraph(valid + train)
        self._query_ids = np.unique(graph.query_ids[: len(valid)][graph.is_positive[: len(valid)]])
        valid_count = int(graph.document_ids[: len(valid)].max(initial=-1)) + 1
        distractors = np.random.default_rng(0).permutation(np.arange(valid_count, len(graph.documents)))
        self._document_ids = np.concatenate([np.arange(valid_count), distractors[:_MAX_DISTRACTORS]])
        self.queries = [graph.queries[index] for index in self._query_ids]
        self.documents = [graph.documents[index] for index in self._document_ids]

    def measure_queries(self, query_vectors: Floats, document_vectors: Floats) -> dict[str, Floats]:
        """Return each metric's value for each query. The vectors are of unit length."""
        blocks = []
        for start in range(0, len(query_vectors), _QUERY_BLOCK_SIZE):
            block = slice(start, start + _QUERY_BLOCK_SIZE)
            is_match = self._graph.find_matches(self._query_ids[block], self._document_ids)
            scores = query_vectors[block] @ document_vectors.T
            scores[self._graph.find_related(self._query_ids[block], self._document_ids) & ~is_match] = -np.inf
            # Ties rank a match last, so that an encoder with constant vectors scores 0.
            ranking = np.lexsort((is_match, -scores))[:, :_CUTOFF]
            losses = logsumexp(LOGIT_SCALE * scores, 1) - logsumexp(LOGIT_SCALE * scores, 1, is_match)
            blocks.append((np.take_along_axis(is_match, ranking, 1), is_match.sum(1), losses))
        hits, match_counts, losses = map(np.concatenate, zip(*blocks, strict=True))
        ranks = np.arange(1, hits.shape[1] + 1)
        discounts = 1 / np.log2(ranks + 1)
        return {
            "ndcg_at_10": hits @ discounts / discounts.cumsum()[np.minimum(match_counts, len(ranks)) - 1],
            "mrr_at_10": (hits / ranks).max(1),
            "recall_at_10": hits.sum(1) / match_counts,
            "precision_at_1": hits[:, 0].astype(np.float32),
            "loss": losses,
        }


def _index_distinct(texts: Iterable[str]) -> tuple[list[str], Indices]:
    """Return the distinct `texts` in order of first occurrence, and each text's index among them."""
    indices: dict[str, int] = {}
    inverse = np.array([indices.setdefault(text, len(indices)) for text in texts], np.int64)
    return list(indices), inverse
