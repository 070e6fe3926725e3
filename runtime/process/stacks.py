"""Keeps native code off small stacks, on which it would end the process.

MLIR, LLVM and the CUDA driver recurse deeply, and a program's frame grows with its kernels.
"""

import contextvars
import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from ctypes import byref, c_size_t, c_void_p
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_OWN_STACK = 8 << 20  # bytes, as Linux usually gives
_LEAST_STACK = 2 << 20  # what glibc gives where there is no limit
_libc = ctypes.PyDLL(None)
_libc.pthread_self.restype = c_void_p


def _stack_size() -> int:
    """Of the calling thread. 0 if the system will not say."""
    thread = c_void_p(_libc.pthread_self())
    if sys.platform == "darwin":
        return int(_libc.pthread_get_stacksize_np(thread))
    attributes, size = (c_size_t * 16)(), c_size_t()  # room for any pthread_attr_t
    if not _libc.pthread_getattr_np(thread, attributes):
        _libc.pthread_attr_getstacksize(attributes, byref(size))
        _libc.pthread_attr_destroy(attributes)
    return size.value


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.has_ample_stack = _stack_size() >= _LEAST_STACK


_this_thread = _ThisThread()
_starting = threading.RLock()  # held while the process's stack size is ours


def _renew_lock() -> None:
    global _starting
    _starting = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


def with_ample_stack(function: Callable[P, T]) -> Callable[P, T]:
    """Where the caller's stack is small, it waits while another thread runs the function."""

    @functools.wraps(function)
    def moved(*arguments: P.args, **options: P.kwargs) -> T:
        if _this_thread.has_ample_stack:
            return function(*arguments, **options)
        return call_aside(functools.partial(function, *arguments, **options), may_abandon=False)

    return moved


def call_aside(call: Callable[[], T], may_abandon: bool) -> T:
    """On a new thread if there can be one. `may_abandon` lets a signal's handler end the wait."""
    outcome: Future[T] = Future()
    in_context = functools.partial(contextvars.copy_context().run, call)
    thread = threading.Thread(None, settle, "stepwell-call", (outcome, in_context), daemon=True)
    if not try_to_start(thread):
        return call()
    try:
        thread.join()
    finally:
        if not may_abandon:
            outcome.exception()
    try:
        return outcome.result()
    finally:
        del outcome  # an error's traceback holds this frame


def try_to_start(thread: threading.Thread) -> bool:
    """With an ample stack, whatever `threading.stack_size` the program has set for its own."""
    if sys.is_finalizing():  # it would never run
        return False
    with _starting:
        theirs = threading.stack_size(_OWN_STACK)
        try:
            thread.start()
        except RuntimeError:  # the process may have no more threads
            return False
        finally:
            threading.stack_size(theirs)
    return True


def settle(future: Future[T], call: Callable[[], T]) -> None:
    """Give a future its result or its error, unless it has been cancelled."""
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)
