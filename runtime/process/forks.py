"""Keeps a forked child from inheriting a lock that another thread of its parent holds.

The compiler meets locks that we cannot renew in the child: LLVM's, and the interpreter's on imports
and cached properties. So a fork waits until no other thread is compiling. Runs do not delay it.
"""

import contextlib
import logging  # noqa: F401  (imported first, it takes its lock only after our wait)
import os
import threading
from collections.abc import Iterator

brief_lock = threading.RLock()
"""For short work on shared tables. A fork takes it, so the child finds them whole."""

_changed = threading.Condition(threading.RLock())
_sections: dict[object, int] = {}  # the thread of each open section
_forking: set[int] = set()


@contextlib.contextmanager
def forks_deferred(is_awaited: bool = False) -> Iterator[None]:
    """A section during which other threads cannot fork.

    It lets a waiting fork go first, unless it `is_awaited` by a section of another thread.
    """
    section, thread = object(), threading.get_ident()
    try:
        with _changed:
            if not is_awaited and thread not in list(_sections.values()):
                _changed.wait_for(lambda: not _forking)
            _sections[section] = thread
        yield
    finally:
        _sections.pop(section, None)
        with _changed:
            _changed.notify_all()


def _before_fork() -> None:
    _changed.acquire()
    _forking.add(threading.get_ident())
    try:
        _changed.wait_for(lambda: _forking.issuperset(list(_sections.values())))
    finally:
        brief_lock.acquire()


def _after_fork() -> None:
    brief_lock.release()
    _forking.discard(threading.get_ident())
    _changed.notify_all()
    _changed.release()


def _in_child() -> None:
    """The other threads are gone."""
    _forking.clear()
    for section, thread in list(_sections.items()):
        if thread != threading.get_ident():
            del _sections[section]
    _after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
