"""Lets Ctrl-C end the wait for native code, which never returns to Python to look for signals."""

import threading
from collections.abc import Callable
from typing import TypeVar

from stepwell.runtime.process.stacks import call_aside

T = TypeVar("T")


def interruptibly(call: Callable[[], T]) -> T:
    """If a signal's handler raises, `call` goes on in the background, and its result is dropped."""
    if threading.get_ident() != threading.main_thread().ident:  # which alone runs handlers
        return call()
    return call_aside(call, may_abandon=True)
