"""How many threads this process can keep busy: its physical cores, within its CPU quota."""

import contextlib
import functools
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from stepwell.runtime.errors import UsageError

MAX_THREADS = 1024
_ROOT = Path("/")
_GROUP = re.compile(r"^\d+:([^:\n]*):(.*)$", re.MULTILINE)
_MOUNT = re.compile(r"^\d+ \d+ \S+ (\S+) (\S+) .* - (cgroup2?) \S* (\S+)$", re.MULTILINE)


def available_threads() -> int:
    """The default number of threads."""
    return min(usable_cores(), MAX_THREADS)


def require_thread_count(threads: int) -> int:
    if not isinstance(threads, int) or not 1 <= threads <= MAX_THREADS:
        raise UsageError(
            f"threads must be a whole number from 1 to {MAX_THREADS}, not {threads!r}."
        )
    return int(threads)


def usable_cores(root: Path = _ROOT) -> int:
    """Threads that share a core share its vector units, and those past a quota are throttled."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    cores = {_siblings(root, cpu) for cpu in os.sched_getaffinity(0)}
    return min([len(cores), *_quotas(root)])


@functools.cache
def _siblings(root: Path, cpu: int) -> str:
    """The same text for every CPU of one core."""
    topology = root / f"sys/devices/system/cpu/cpu{cpu}/topology"
    return _text(topology / "thread_siblings_list") or str(cpu)


def _quotas(root: Path) -> Iterator[int]:
    """In whole CPUs, rounded up. No quota is `max` in version 2 of cgroups, and -1 in version 1."""
    for folder in _control_groups(root):
        for names in ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]:
            with contextlib.suppress(ValueError):
                quota, period = (int(n) for name in names for n in _text(folder / name).split())
                if quota > 0 and period > 0:
                    yield math.ceil(quota / period)


def _control_groups(root: Path) -> Iterator[Path]:
    """The folder of the group that limits this process's CPU time, and those of its ancestors."""
    own = {}
    for controllers, group in _GROUP.findall(_text(root / "proc/self/cgroup")):
        if not controllers or "cpu" in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = PurePosixPath(group)
    for *paths, kind, options in _MOUNT.findall(_text(root / "proc/self/mountinfo")):
        if kind in own and (kind == "cgroup2" or "cpu" in options.split(",")):
            shown, mount_point = map(_unescaped, paths)
            # A container is often shown only its own part of the tree.
            below = own[kind].relative_to(shown if own[kind].is_relative_to(shown) else own[kind])
            yield from (root / mount_point.lstrip("/") / each for each in (below, *below.parents))


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), path)


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
