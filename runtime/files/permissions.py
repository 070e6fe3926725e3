"""Who may use a file, so that what replaces it is open to nobody else."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

_ACL = "system.posix_acl_access"


@dataclass(frozen=True)
class Permissions:
    mode: int
    owner: int
    group: int
    acl: bytes | None

    @staticmethod
    def of(path: Path) -> Permissions | None:
        """None if there is no such file."""
        try:
            facts, acl = path.stat(), None
        except FileNotFoundError:
            return None
        with contextlib.suppress(OSError):
            acl = os.getxattr(path, _ACL)
        return Permissions(stat.S_IMODE(facts.st_mode), facts.st_uid, facts.st_gid, acl)

    @staticmethod
    def strictest_of(paths: Iterable[Path]) -> Permissions | None:
        """For a file that takes their place under a new name."""
        found = filter(None, map(Permissions.of, paths))
        return min(found, key=lambda each: (each.mode & 0o007, each.mode & 0o070), default=None)

    def give_to(self, descriptor: int) -> None:
        with contextlib.suppress(OSError):
            os.fchown(descriptor, -1, self.group)
            os.fchown(descriptor, self.owner, -1)  # which only root may
        with contextlib.suppress(OSError):
            os.removexattr(descriptor, _ACL)  # the folder's default
        mode = self.mode
        if os.fstat(descriptor).st_gid != self.group:
            mode &= ~0o070 | (mode & 0o007) << 3  # another group gets what everyone had
        elif self.acl:
            os.setxattr(descriptor, _ACL, self.acl)
        with contextlib.suppress(PermissionError):  # FAT and its like have no modes
            os.fchmod(descriptor, mode)


def is_public(path: Path) -> bool:
    """Whether every user may read the file, and may reach it. An ACL could exclude some."""
    try:
        real = Path(os.path.realpath(path))
        needed = [(real, 0o044), *((folder, 0o011) for folder in real.parents)]
        found = [(Permissions.of(place), bits) for place, bits in needed]
    except (OSError, ValueError):
        return False
    return all(each and each.mode & bits == bits and not each.acl for each, bits in found)


def create_file(path: Path, permissions: Permissions | None, mode: int = 0o666) -> int:
    """The descriptor of a new file. Without `permissions`, it has `mode` less the umask."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    descriptor = os.open(path, flags, permissions.mode & 0o600 if permissions else mode)
    try:
        if permissions:
            permissions.give_to(descriptor)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor
