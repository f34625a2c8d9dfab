"""Compare the distinct texts of a corpus. A row is a position among those texts."""

from functools import cached_property

import numpy as np
import pyarrow as pa

from sentmill.jobs.corpus.arrays import Arrays
from sentmill.jobs.corpus.rows import Corpus
from sentmill.jobs.corpus.search import Progress
from sentmill.jobs.corpus.vectors import Indices
from sentmill.jobs.inference.device import Device
from sentmill.jobs.inference.weights import Floats
from sentmill.jobs.kinds.deduplication.candidates import NEIGHBOR_COUNT, find_vector_neighbors, have_different_numbers
from sentmill.jobs.kinds.deduplication.encoding import CalibratedEncoder
from sentmill.jobs.kinds.deduplication.pairs import Verdict, judge_pairs

# How far under the threshold a candidate's calibrated cosine may be. A shared model number makes up for more.
_COSINE_MARGIN = 0.07
_CODE_MARGIN = 0.2
_MIN_COSINE = 0.1
# The fraction of equal MinHashes from which a pair is compared whatever its cosine.
_MIN_SIGNATURE_AGREEMENT = 0.45
_SAME_NUMBERS_BONUS = 0.5
# Among this many first texts, pairs with different numbers are compared too, so that the report has examples.
_FULLY_COMPARED_ROWS = 2000
_BLOCK_PAIRS = 4096


class Comparison:
    def __init__(self, corpus: Corpus, index: Arrays, encoder: CalibratedEncoder, threshold: float) -> None:
        self._corpus, self._index, self._encoder, self._threshold = corpus, index, encoder, threshold
        self._vectors = corpus.vectors.select(index["distinct"])

    @cached_property
    def _texts(self) -> pa.Array:
        return self._corpus.texts.cast(pa.large_string()).combine_chunks()

    def find_candidates(self, rows: Indices, device: Device, progress: Progress) -> tuple[Indices, Indices]:
        """Return pairs of one of `rows` and one of its most promising earlier rows, as two arrays sorted by row."""
        index, floor = self._index, self._encoder.floor
        min_cosine = floor + (1 - floor) * max(self._threshold - _CODE_MARGIN, _MIN_COSINE)
        found = find_vector_neighbors(
            self._vectors, index["centers"], index["cells"], rows, min_cosine, device, progress
        )
        lexical = index["lexical_neighbors"][:, rows]
        later = np.concatenate([found[0], np.tile(rows, len(lexical))])
        earlier = np.concatenate([found[1], lexical.ravel()])
        hashes, other_hashes = index["number_hashes"][later], index["number_hashes"][earlier]
        is_possible = (earlier >= 0) & (~have_different_numbers(hashes, other_hashes) | (later < _FULLY_COMPARED_ROWS))
        later, earlier = np.divmod(np.unique((later << 32 | earlier)[is_possible]), 1 << 32)

        semantic = self._encoder.calibrate(self._compute_cosines(later, earlier))
        agreement = (index["signatures"][later] == index["signatures"][earlier]).mean(1)
        hashes, other_hashes = index["number_hashes"][later], index["number_hashes"][earlier]
        priorities = semantic + agreement / 2 + _SAME_NUMBERS_BONUS * (hashes == other_hashes)
        order = np.lexsort((-priorities, have_different_numbers(hashes, other_hashes), later))
        margins = np.where(hashes > 0, _CODE_MARGIN, _COSINE_MARGIN)
        is_promising = (semantic >= self._threshold - margins) | (agreement >= _MIN_SIGNATURE_AGREEMENT)
        order = order[is_promising[order]]
        later, earlier = later[order], earlier[order]
        is_selected = np.arange(len(later)) - np.searchsorted(later, later) < NEIGHBOR_COUNT
        # Typos lower a cosine, so texts on the same topic must not displace the closest spelling.
        is_selected |= (index["lexical_neighbors"][:, later] == earlier).any(0)
        return later[is_selected], earlier[is_selected]

    def judge(self, rows: Indices, other_rows: Indices) -> list[Verdict]:
        texts, other_texts = (
            self._texts.take(self._index["distinct"][side]).to_pylist() for side in (rows, other_rows)
        )
        pairs = list(zip(texts, other_texts, strict=True))
        return judge_pairs(self._encoder, pairs, self._compute_cosines(rows, other_rows))

    def _compute_cosines(self, rows: Indices, other_rows: Indices) -> Floats:
        cosines = np.empty(len(rows), np.float32)
        for start in range(0, len(rows), _BLOCK_PAIRS):
            block = slice(start, start + _BLOCK_PAIRS)
            cosines[block] = np.einsum(
                "ij,ij->i", self._vectors.take(rows[block]), self._vectors.take(other_rows[block])
            )
        return cosines
