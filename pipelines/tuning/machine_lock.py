"""Lets a machine's workers compile together, but time only one at a time, with none compiling."""

import contextlib
import fcntl
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from stepwell.pipelines.cache.store import cache_folder


@contextlib.contextmanager
def machine(alone: bool) -> Iterator[None]:
    """Whoever waits to be alone holds the gate, so that newcomers cannot keep it waiting.

    The system releases both locks of a worker that dies.
    """
    with _opened("gate") as gate, _opened("machine") as lock:
        fcntl.flock(gate, fcntl.LOCK_EX)
        fcntl.flock(lock, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        fcntl.flock(gate, fcntl.LOCK_UN)
        yield


@contextlib.contextmanager
def _opened(name: str) -> Iterator[int]:
    """Machines may share a cache folder, so the name is this one's."""
    file = f"stepwell-{os.uname().nodename}-{os.getuid()}-{name}.lock"
    flags = os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW
    try:
        cache_folder().mkdir(parents=True, exist_ok=True)
        descriptor = os.open(cache_folder() / file, flags, 0o600)
    except OSError:
        descriptor = os.open(Path(tempfile.gettempdir(), file), flags, 0o600)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
