"""Tune the garbage collector and the allocator. Both settings are process-wide."""

import atexit
import gc

# A command's imports create about this many long-lived objects, which a collection would only traverse.
_FIRST_GC_THRESHOLD = 250_000
_GC_THRESHOLD = 50_000
# glibc adapts to freed blocks of up to 32 MiB.
_MMAP_THRESHOLD_BYTES = 16 << 20


def raise_gc_threshold() -> None:
    gc.set_threshold(_FIRST_GC_THRESHOLD)
    gc.callbacks.append(lambda *_: gc.set_threshold(_GC_THRESHOLD))
    atexit.register(gc.freeze)


def raise_mmap_threshold() -> None:
    """Make glibc reuse freed buffers, which it would otherwise unmap and page-fault on again.

    Freeing a mapped block raises the mmap threshold to its size, and the trim threshold to twice that: see mallopt(3).
    """
    bytes(_MMAP_THRESHOLD_BYTES)
