"""Ordered background work in bounded memory."""

import io
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import IO, Any, TypeVar

import pyarrow as pa

Item = TypeVar("Item")
Result = TypeVar("Result")

_MAX_THREADS = 12
_MAX_PENDING_WRITES = 16


def map_in_threads(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Yield `function(item)` in order, with one pending result per thread. The calling thread iterates `items`."""
    thread_count = min(pa.cpu_count(), _MAX_THREADS)
    pending: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(thread_count) as executor:
        for item in items:
            pending.append(executor.submit(function, item))
            if len(pending) > thread_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


class BackgroundWriter(io.RawIOBase):
    """Passes writes to `file` in a second thread. A later `write` or `close` raises their errors."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._executor = ThreadPoolExecutor(1)
        self._pending: deque[Future[int]] = deque()

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        if len(self._pending) >= _MAX_PENDING_WRITES:
            self._pending.popleft().result()
        data = bytes(data)  # The caller may reuse a mutable buffer.
        self._pending.append(self._executor.submit(self._file.write, data))
        return len(data)

    def close(self) -> None:
        """Wait for the pending writes, and leave `file` open."""
        self._executor.shutdown()
        super().close()
        pending, self._pending = self._pending, deque()
        for write in pending:
            write.result()
