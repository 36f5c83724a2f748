"""Hold back Ctrl-C while a thread changes what other callers share."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

_waiting: list[Callable[[], object]] = []
_is_allowed = False  # like signals themselves, this concerns only the main thread


@contextlib.contextmanager
def held_back() -> Iterator[None]:
    """The usual handler runs at the end, or as soon as interrupts are `allowed`."""
    global _is_allowed
    usual: Any = signal.getsignal(signal.SIGINT) if threading.current_thread() is threading.main_thread() else None
    if not callable(usual):
        yield
        return

    def handle(*arguments: Any) -> None:
        _waiting.append(lambda: usual(*arguments))
        if _is_allowed:
            _deliver()

    before, _is_allowed = _is_allowed, False
    signal.signal(signal.SIGINT, handle)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
        _is_allowed = before
        _deliver()


@contextlib.contextmanager
def allowed() -> Iterator[None]:
    """For work that takes long, and can be dropped at any point."""
    global _is_allowed
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    try:
        _is_allowed = True
        _deliver()
        yield
    finally:
        _is_allowed = False


def _deliver() -> None:
    if _waiting:
        handler = _waiting[-1]
        _waiting.clear()
        handler()
