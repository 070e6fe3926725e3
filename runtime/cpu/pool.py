"""Starts the native thread pools that models share."""

import ctypes
import os
import threading
from ctypes import c_int64, c_void_p

from stepwell.runtime.cpu.linker import LinkedCode
from stepwell.runtime.errors import UsageError

MAX_THREADS = 1024

_lock = threading.Lock()
_pools: dict[int, int] = {}
_worker_code: list[LinkedCode] = []  # workers run it until the process ends


def available_threads() -> int:
    """How many CPUs this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def shared_pool(threads: int, pool_object: bytes) -> int | None:
    """The address of this process's pool of `threads` threads; None means the caller alone."""
    if threads == 1:
        return None
    with _lock:
        if threads not in _pools:
            _pools[threads] = _start(threads, pool_object)
        return _pools[threads]


def _start(threads: int, pool_object: bytes) -> int:
    code = LinkedCode([pool_object])
    _worker_code.append(code)
    pool = ctypes.CFUNCTYPE(c_void_p, c_int64)(code.address("stepwell_pool_start"))(threads)
    if not pool:
        raise UsageError(f"could not start {threads} threads. Ask for fewer.")
    return int(pool)


def _forget_pools() -> None:
    """A forked child has none of its parent's workers."""
    global _lock
    _lock = threading.Lock()
    _pools.clear()


os.register_at_fork(after_in_child=_forget_pools)
