"""Keeps the cache within its size limit, by deleting the entries that were used longest ago.

Measuring the cache takes a `stat` of every entry, so it is done only once a tenth of the limit has
been written. Processes share no lock: at worst an entry is deleted that could have stayed.
"""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from stepwell.runtime.errors import UsageError
from stepwell.runtime.memory import round_up

_DEFAULT_LIMIT = "4G"
_BLOCK = 4096  # what the smallest file takes on most disks
# Nothing else is ever deleted, whichever folder the user has named.
_ENTRY = re.compile(r"[0-9a-f]{64}")


def size_limit() -> int:
    """In bytes. 0 turns the cache off."""
    text = os.environ.get("STEPWELL_CACHE_SIZE") or _DEFAULT_LIMIT
    if not (
        match := re.fullmatch(r"(\d{1,20}(?:\.\d+)?) *(?:([KMGT])I?)?B?", text.strip().upper())
    ):
        raise UsageError(
            f"STEPWELL_CACHE_SIZE is {text!r}, which is not a size. "
            "Write it as 500M or 2G, or as 0 for no cache."
        )
    return int(float(match[1]) * 1024 ** " KMGT".index(match[2] or " "))


def note_written(entries: Path, size: int, limit: int) -> None:
    """The tally of all processes is the length of one file, a byte for each block."""
    allowance = limit // 10
    with entries.with_suffix(".written").open("ab", buffering=0) as tally:
        tally.write(bytes(round_up(size, _BLOCK) // _BLOCK))
        if tally.tell() * _BLOCK <= allowance:
            return
        tally.truncate(0)
    _trim(entries, limit - allowance)


def _trim(entries: Path, room: int) -> None:
    for path, facts in sorted(_files(entries), key=lambda file: -file[1].st_mtime_ns):
        if (size := round_up(facts.st_size, _BLOCK)) <= room:
            room -= size
        else:  # a large model takes no older kernels with it
            _remove(path)


def _files(folder: Path) -> Iterator[tuple[str, os.stat_result]]:
    with os.scandir(folder) as listing:
        for file in (each for each in listing if _ENTRY.fullmatch(each.name)):
            with contextlib.suppress(OSError):  # another process was quicker
                yield file.path, file.stat(follow_symlinks=False)


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)
