"""Hashes of each text, by which equal and near-identical texts are found without comparing them."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from numpy.typing import NDArray

from sentmill.jobs.kinds.deduplication.spec import SIGNATURE_BYTES
from sentmill.jobs.kinds.deduplication.terms import find_numbers, normalize_text

# The low bits of a number hash count the text's distinct numbers.
NUMBER_COUNT_MASK = 0xF
_SHINGLE_BYTES = 4
# Fits the CPU's cache.
_BLOCK_BYTES = 1 << 16
_MULTIPLIERS = np.array([xxhash.xxh32_intdigest(b"", seed) | 1 for seed in range(SIGNATURE_BYTES)], np.uint32)


def hash_texts(texts: Sequence[str]) -> NDArray[np.bytes_]:
    """Return a 128-bit hexadecimal hash of each text, which is equal for exact duplicates."""
    return np.array([xxhash.xxh3_128_hexdigest(normalize_text(text).encode()) for text in texts], "S32")


def hash_numbers(texts: Sequence[str]) -> NDArray[np.uint32]:
    """Return a hash of the set of numbers in each text, which is 0 if it has none."""
    hashes = np.zeros(len(texts), np.uint32)
    for index, text in enumerate(texts):
        if numbers := find_numbers(text):
            digest = xxhash.xxh32_intdigest(" ".join(sorted(numbers)).encode())
            hashes[index] = digest & ~NUMBER_COUNT_MASK | min(len(numbers), NUMBER_COUNT_MASK)
    return hashes


def compute_signatures(texts: pa.Array) -> NDArray[np.uint8]:
    """Return one-byte MinHashes of the byte shingles of each text, without its case, spaces and punctuation."""
    stripped = pc.replace_substring_regex(pc.utf8_lower(texts), r"[\pP\pZ\pC]+", "").cast(pa.large_binary())
    padding = pa.scalar(bytes(_SHINGLE_BYTES), pa.large_binary())
    padded = pc.binary_join_element_wise(stripped, padding, pa.scalar(b"", pa.large_binary()))
    offsets, data = np.frombuffer(padded.buffers()[1], np.int64, len(texts) + 1), padded.buffers()[2]
    signatures = np.empty((len(texts), SIGNATURE_BYTES), np.uint8)
    starts = np.unique(offsets[:-1] // _BLOCK_BYTES, return_index=True)[1]
    for start, stop in zip(starts, [*starts[1:], len(texts)], strict=True):
        bounds = offsets[start : stop + 1] - offsets[start]
        shingles = np.ndarray(bounds[-1] - _SHINGLE_BYTES + 1, "<u4", data, offsets[start], (1,)).copy()
        for distance in range(1, _SHINGLE_BYTES):  # These would reach into the next text.
            shingles[bounds[1:-1] - distance] = 0
        shingles *= _MULTIPLIERS[0]
        shingles ^= shingles >> 15
        for column, multiplier in enumerate(_MULTIPLIERS):
            # Subtracting 1 makes the padding the largest value.
            signatures[start:stop, column] = np.minimum.reduceat(shingles * multiplier - 1, bounds[:-1]) >> 8
    return signatures
