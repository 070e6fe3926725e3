"""Gets daemon threads out of the compiler before Python exits.

Python ends such a thread wherever it next wants the GIL, which aborts the process if MLIR's frames
are on its stack. And LLVM's globals are destroyed under any thread that is still using them.
"""

import atexit
import contextlib
import os
import threading
import time
from collections.abc import Iterator

_POLL_SECONDS = 0.01
_MOST_POLLS = 1000  # for a thread that is blocked, in a user's pass say, and so harms nothing

_sections: dict[object, tuple[int, bool]] = {}  # the thread of each, and whether it may be stopped
_exiting: set[int] = set()  # the thread that is ending the process


@contextlib.contextmanager
def exit_deferred(may_stop: bool = True) -> Iterator[None]:
    """A section that Python's exit waits for: to its end, or else until `stop_if_exiting`."""
    section = object()
    try:
        _sections[section] = threading.get_ident(), may_stop
        if may_stop:
            stop_if_exiting()
        yield
    finally:
        _sections.pop(section, None)


def stop_if_exiting() -> None:
    """A thread ends on SystemExit without a word."""
    if _exiting and threading.get_ident() not in _exiting:
        raise SystemExit


def is_in_the_compiler() -> bool:
    """Whether this thread has a section open."""
    return any(thread == threading.get_ident() for thread, _ in _sections.copy().values())


def _wait_for_other_threads() -> None:
    _exiting.add(threading.get_ident())
    polls = 0
    while polls < _MOST_POLLS:
        others = [stops for thread, stops in _sections.copy().values() if thread not in _exiting]
        if not others:
            return
        time.sleep(_POLL_SECONDS)
        polls += all(others)  # native work does end, so only the wait for the rest is limited


class _LastHandler:
    """atexit drops it once every handler has run. Any of them may need a daemon's work."""

    _is_due = False

    def __call__(self) -> None:
        self._is_due = True

    def __del__(self) -> None:
        if self._is_due:
            _wait_for_other_threads()


def _in_child() -> None:
    """The other threads are gone."""
    _exiting.clear()
    for section, (thread, _) in list(_sections.items()):
        if thread != threading.get_ident():
            del _sections[section]


atexit.register(_LastHandler())
os.register_at_fork(after_in_child=_in_child)
