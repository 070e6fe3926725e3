"""Starts the native thread pools that models share."""

import ctypes
import os
import threading
from ctypes import c_int64, c_void_p

from stepwell.runtime.cpu.linker import LinkedCode
from stepwell.runtime.errors import UsageError
from stepwell.runtime.program import POOL_START_SYMBOL

MAX_THREADS = 1024

_lock = threading.Lock()
_pools: dict[tuple[int, str], int] = {}
_worker_code: list[LinkedCode] = []  # workers run it until the process ends


def available_threads() -> int:
    """How many CPUs this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def require_thread_count(threads: int) -> int:
    if not isinstance(threads, int) or not 1 <= threads <= MAX_THREADS:
        raise UsageError(
            f"threads must be a whole number from 1 to {MAX_THREADS}, not {threads!r}."
        )
    return int(threads)


def shared_pool(threads: int, pool_object: bytes, prefix: str = "", layout: str = "") -> int | None:
    """The address of this process's pool of `threads` threads; None means the caller alone.

    `prefix` and `layout` are those of the `Program` that `pool_object` came with.
    """
    if threads == 1:
        return None
    with _lock:
        if (threads, layout) not in _pools:
            _pools[threads, layout] = _start(threads, pool_object, prefix)
        return _pools[threads, layout]


def _start(threads: int, pool_object: bytes, prefix: str) -> int:
    code = LinkedCode([pool_object])
    _worker_code.append(code)
    start = code.address(prefix + POOL_START_SYMBOL)
    pool = ctypes.CFUNCTYPE(c_void_p, c_int64)(start)(threads)
    if not pool:
        raise UsageError(f"could not start {threads} threads. Ask for fewer.")
    return int(pool)


def _forget_pools() -> None:
    """A forked child has none of its parent's workers."""
    global _lock
    _lock = threading.Lock()
    _pools.clear()


os.register_at_fork(after_in_child=_forget_pools)
