"""Lets Ctrl-C end the wait for native code, which never returns to Python to look for signals."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def interruptibly(call: Callable[[], T]) -> T:
    """If a signal's handler raises, `call` goes on in the background, and its result is dropped."""
    if threading.current_thread() is not threading.main_thread():  # which alone runs handlers
        return call()
    outcome: Future[T] = Future()
    thread = threading.Thread(None, settle, "stepwell-run", (outcome, call), daemon=True)
    try:
        thread.start()
    except RuntimeError:  # the process may have no more threads
        return call()
    thread.join()
    return outcome.result()


def settle(future: Future[T], call: Callable[[], T]) -> None:
    """Give a future its result or its error, unless it has been cancelled."""
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)
