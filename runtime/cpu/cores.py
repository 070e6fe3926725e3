"""How many threads this process can keep busy: its physical cores, within its CPU quota."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_ROOT = Path("/")


def usable_cores(root: Path = _ROOT) -> int:
    """Threads that share a core share its vector units, and those past a quota are throttled."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    cores = {_siblings(root, cpu) for cpu in os.sched_getaffinity(0)}
    return min([len(cores), *_quotas(root)])


@functools.cache
def _siblings(root: Path, cpu: int) -> str:
    """The same text for every CPU of one core."""
    try:
        return (root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text()
    except OSError:
        return str(cpu)


def _quotas(root: Path) -> Iterator[int]:
    """In whole CPUs, rounded up. No quota is `max` in version 2 of cgroups, and -1 in version 1."""
    for folder in _control_groups(root):
        for names in ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]:
            with contextlib.suppress(OSError, ValueError):
                quota, period = (int(n) for name in names for n in _words(folder / name))
                if quota > 0 and period > 0:
                    yield math.ceil(quota / period)


def _control_groups(root: Path) -> Iterator[Path]:
    """The folder of the group that limits this process's CPU time, and those of its ancestors."""
    own = {}
    for line in _lines(root / "proc/self/cgroup"):
        _, controllers, group = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = PurePosixPath(group)
    for line in _lines(root / "proc/self/mountinfo"):
        _, _, _, shown, mount_point, *_, kind, _, options = line.split(" ")
        if kind in own and (kind == "cgroup2" or "cpu" in options.split(",")):
            # A container is often shown only its own part of the tree.
            below = own[kind].relative_to(shown if own[kind].is_relative_to(shown) else own[kind])
            yield from (root / mount_point.lstrip("/") / each for each in (below, *below.parents))


def _lines(path: Path) -> list[str]:
    try:
        return [os.fsdecode(line) for line in path.read_bytes().split(b"\n") if line]
    except OSError:
        return []


def _words(path: Path) -> list[str]:
    return path.read_text().split()
