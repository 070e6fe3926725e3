"""The native thread pools that models share. Each lives for as long as some model uses it."""

import ctypes
import os
import signal
import weakref
from collections.abc import Callable
from ctypes import c_int64, c_void_p

from stepwell.runtime.cpu.linker import LinkedCode
from stepwell.runtime.cpu.program import POOL_START_SYMBOL, POOL_STOP_SYMBOL
from stepwell.runtime.errors import UsageError
from stepwell.runtime.process.forks import brief_lock
from stepwell.runtime.process.lifetimes import release_with

# A worker takes only the signals that it causes, so that the others reach the program's threads.
_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGTRAP}
_Start, _Stop = ctypes.CFUNCTYPE(c_void_p, c_int64), ctypes.CFUNCTYPE(None, c_void_p)


class Pool:
    """Its workers start at its first use in each process: a forked child has none of them."""

    def __init__(self, threads: int, pool_object: bytes, prefix: str) -> None:
        self._threads, self._object, self._prefix = threads, pool_object, prefix
        self._process = self._address = 0

    def address(self) -> int:
        if self._process != os.getpid():
            with brief_lock:
                if self._process != os.getpid():
                    self._address, self._process = self._start(), os.getpid()
        return self._address

    @property
    def _as_parameter_(self) -> c_void_p:
        """What ctypes passes in its place."""
        return c_void_p(self.address())

    def _start(self) -> int:
        code = LinkedCode([self._object])
        start = _Start(code.address(self._prefix + POOL_START_SYMBOL))
        stop = _Stop(code.address(self._prefix + POOL_STOP_SYMBOL))
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
        try:
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - _FAULTS)
            if not (address := start(self._threads)):
                raise UsageError(f"could not start {self._threads} threads. Ask for fewer.")
            release_with(self, _end, stop, address, os.getpid(), code)  # the workers run `code`
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return int(address)


_pools: weakref.WeakValueDictionary[tuple[int, str], Pool] = weakref.WeakValueDictionary()


def shared_pool(
    threads: int, pool_object: bytes, prefix: str = "", layout: str = ""
) -> Pool | None:
    """This process's pool of `threads` threads; None means the caller alone.

    `prefix` and `layout` are those of the `Program` that `pool_object` came with.
    """
    if threads == 1:
        return None
    with brief_lock:
        return _pools.setdefault((threads, layout), Pool(threads, pool_object, prefix))


def _end(stop: Callable[[int], None], address: int, process: int, code: LinkedCode) -> None:
    if process == os.getpid():
        stop(address)
