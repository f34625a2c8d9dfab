"""Defer KeyboardInterrupt while SQLite is locked.

An interrupted query's cursor is referenced by the traceback and keeps its lock, even after the connection is closed.
The threads that requeue the steps, and every other command, would wait for it.
"""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def defer_interrupts() -> Iterator[None]:
    """Raise KeyboardInterrupt after the block for any signal that would raise it inside the block."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    signal_numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if is_main_thread else ()
    deferred = [
        signal_number
        for signal_number in signal_numbers
        if signal.getsignal(signal_number) is signal.default_int_handler
    ]
    received = []
    try:
        for signal_number in deferred:
            signal.signal(signal_number, lambda number, _: received.append(number))
        yield
    finally:
        for signal_number in deferred:
            signal.signal(signal_number, signal.default_int_handler)
        if received:
            raise KeyboardInterrupt
