"""Match bytes in the data buffer of an Arrow string array. One NumPy scan is much faster than a regex per value."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa


def match_any_byte(texts: pa.Array, predicate: Callable[[np.ndarray], np.ndarray]) -> pa.Array:
    """Return which `texts` hold a byte for which `predicate` is true. Nulls give false."""
    offsets, data = _get_buffers(texts)
    is_match, matches = predicate(data[offsets[0] : offsets[-1]]), np.zeros(len(texts), np.bool_)
    if is_match.any():
        is_filled = offsets[1:] > offsets[:-1]
        matches[is_filled] = np.logical_or.reduceat(is_match, offsets[:-1][is_filled] - offsets[0])
    return _exclude_nulls(texts, matches)


def match_first_byte(texts: pa.Array, codes: bytes) -> pa.Array:
    """Return which `texts` start with one of the bytes in `codes`. Nulls give false."""
    offsets, data = _get_buffers(texts)
    is_code = np.zeros(256, np.bool_)
    is_code[list(codes)] = True
    matches = offsets[1:] > offsets[:-1]
    if len(data):
        matches &= is_code.take(data.take(offsets[:-1], mode="clip"))
    return _exclude_nulls(texts, matches)


def concatenate_texts(texts: pa.Array) -> memoryview:
    """Return the bytes of `texts` without copying them. The slot of a null may hold bytes too."""
    offsets, data = _get_buffers(texts)
    return data[offsets[0] : offsets[-1]].data


def _get_buffers(texts: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    _, offset_buffer, data = texts.buffers()
    offsets = np.frombuffer(offset_buffer, np.int32, len(texts) + 1, 4 * texts.offset) if len(texts) else [0]
    return np.asarray(offsets), np.frombuffer(data or b"", np.uint8)


def _exclude_nulls(texts: pa.Array, matches: np.ndarray) -> pa.Array:
    """Return `matches` with false for nulls, whose slots may contain bytes."""
    return pa.array(matches & texts.is_valid().to_numpy(zero_copy_only=False) if texts.null_count else matches)
