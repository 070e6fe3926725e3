"""Writes files and folders so that nothing is lost, not even to a kill.

A path is resolved once, and what is checked is what is written. New content goes into a hidden
draft, which its writer keeps locked, so that a later one can tell an abandoned draft and remove it.

A folder that exists stays, for it may be a mount point or a working directory. Its draft is renamed
to `_COMMITTED` inside it, and the files then move up one by one. `open_current` looks there first.
"""

import contextlib
import errno
import fcntl
import itertools
import os
import re
import secrets
import shutil
import stat
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

from stepwell.runtime.errors import UsageError
from stepwell.runtime.files.permissions import Permissions, create_file

_DRAFT = re.compile(r"\.stepwell-[0-9a-f]{8}\.partial")
_COMMITTED = ".stepwell-committed"
FolderCheck = Callable[[Path, list[str]], None]
"""Given a folder's real path and the names in it, raises unless they may all be lost."""


def real_path(path: str | os.PathLike[str]) -> Path:
    try:
        return Path(os.path.realpath(path))
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot find {os.fspath(path)!r}: {error}. Check the path.") from None


def require_apart(outputs: Sequence[Path], inputs: Iterable[Path]) -> None:
    """No output may be, hold or lie in an input or another output, by any path or link."""
    written = [_Place(path) for path in outputs if not _is_stream(path)]
    for first, second in itertools.combinations(written, 2):
        if first.overlaps(second):
            raise UsageError(
                f"{first.path} and {second.path} would overwrite each other. "
                "Give each its own place."
            )
    for source in map(_Place, filter(os.path.exists, inputs)) if written else ():
        if output := next(filter(source.overlaps, written), None):
            raise UsageError(
                f"writing {output.path} would overwrite an input, {source.path}. "
                "Choose another name."
            )


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file that takes the place and the permissions of `path` once it is complete."""
    with reporting_failure(path):
        if _is_stream(path):
            with path.open("wb") as file:
                yield file
            return
        final = real_path(path)
        if permissions := Permissions.of(final):  # a script's plug-ins are inputs too
            require_apart([final], _imported_files())
        with draft_file(final.parent, permissions) as (draft, file):
            yield file
            _sync(file)
            draft.replace(final)


@contextlib.contextmanager
def draft_file(
    folder: Path, permissions: Permissions | None = None, mode: int = 0o666
) -> Iterator[tuple[Path, BinaryIO]]:
    """A hidden file, which is removed unless the caller renames it."""
    with (
        _draft(folder, lambda path: create_file(path, permissions, mode)) as (path, descriptor),
        open(descriptor, "wb", closefd=False) as file,
    ):
        yield path, file


def write_new(path: Path, content: bytes, permissions: Permissions | None) -> None:
    """A file that must not exist yet, and so needs no draft."""
    with reporting_failure(path), open(create_file(path, permissions), "wb") as file:
        file.write(content)


def append_line(path: Path, line: bytes) -> None:
    """By one write, so a kill tears at most this line. A torn one before it is ended first."""
    with reporting_failure(path), path.open("ab+") as file:
        size = file.tell()
        is_torn = size and os.pread(file.fileno(), 1, size - 1) != b"\n"
        file.write(b"\n" + line if is_torn and line else line)


def check_folder(folder: Path, check: FolderCheck) -> None:
    """What `write_folder` will check, for before a long wait."""
    with reporting_failure(folder):
        if os.path.lexists(final := real_path(folder)):
            with _settled(final, check):
                pass


def write_folder(
    folder: Path, files: Mapping[str, Iterable[bytes | memoryview]], check: FolderCheck
) -> None:
    """Make `files` all that the folder holds. A failure or a kill leaves the old set or the new."""
    with reporting_failure(folder):
        final, permissions = real_path(folder), {}
        if exists := os.path.lexists(final):
            with _settled(final, check) as old:
                strictest = Permissions.strictest_of(final / name for name in old)
                permissions = {name: Permissions.of(final / name) or strictest for name in files}
            _remove_abandoned(final.parent)
        final.parent.mkdir(parents=True, exist_ok=True)
        with _draft(final if exists else final.parent, _create_folder) as (draft, descriptor):
            if exists and (own := Permissions.of(final)):
                own.give_to(descriptor)
            for name, parts in files.items():
                with open(create_file(draft / name, permissions.get(name)), "wb") as file:
                    file.writelines(parts)
                    _sync(file)
            if exists or not _moved_into_place(draft, final):
                _commit(draft, final, check)


def open_current(folder: Path, name: str) -> BinaryIO:
    """A file of the set that `write_folder` last committed."""
    with contextlib.suppress(OSError):
        return (folder / _COMMITTED / name).open("rb")
    return (folder / name).open("rb")


@contextlib.contextmanager
def reporting_failure(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = error.strerror or error
        raise UsageError(f"cannot write {path}: {reason}. Choose another place.") from None


class _Place:
    """Where a path leads, and the inodes of that file, or of that folder and what it holds."""

    def __init__(self, path: Path) -> None:
        self.path, self._real, self._inodes = path, real_path(path), set()
        members = [self._real]
        with contextlib.suppress(OSError):
            members += self._real.iterdir()
        for member in members:
            with contextlib.suppress(OSError):
                self._inodes.add(((facts := member.stat()).st_dev, facts.st_ino))

    def overlaps(self, other: "_Place") -> bool:
        is_nested = self._real.is_relative_to(other._real) or other._real.is_relative_to(self._real)
        return is_nested or bool(self._inodes & other._inodes)


def _is_stream(path: Path) -> bool:
    """A device or a pipe, which is written into and never replaced."""
    return os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))


def _imported_files() -> Iterator[Path]:
    names = (getattr(each, "__dict__", {}).get("__file__") for each in sys.modules.copy().values())
    return (Path(name) for name in names if isinstance(name, str) and os.path.isfile(name))


def _sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())  # some file systems report a full disk no sooner


def _draft_name() -> str:
    return f".stepwell-{secrets.token_hex(4)}.partial"


def _create_folder(path: Path) -> int:
    while True:
        path.mkdir()
        with contextlib.suppress(FileNotFoundError):  # it was taken for an abandoned one
            return os.open(path, os.O_RDONLY)


@contextlib.contextmanager
def _draft(folder: Path, create: Callable[[Path], int]) -> Iterator[tuple[Path, int]]:
    _remove_abandoned(folder)
    while True:
        path = folder / _draft_name()
        try:
            with _locked(descriptor := create(path)):
                if path.exists():  # until it was locked, it looked abandoned
                    yield path, descriptor
                    return
        finally:
            _remove(path)


@contextlib.contextmanager
def _locked(descriptor: int) -> Iterator[None]:
    """Closes it afterwards. A file system without locks keeps its abandoned drafts."""
    try:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # a forked child may share the descriptor
        os.close(descriptor)


def _remove_abandoned(folder: Path) -> None:
    with contextlib.suppress(OSError):
        for name in filter(_DRAFT.fullmatch, os.listdir(folder)):
            with contextlib.suppress(OSError):
                descriptor = os.open(folder / name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
                try:
                    fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    # Renamed, so that a writer whose lock is on another host cannot commit half.
                    _remove((folder / name).rename(folder / _draft_name()))
                finally:
                    os.close(descriptor)


def _remove(draft: Path) -> None:
    with contextlib.suppress(OSError):
        shutil.rmtree(draft) if stat.S_ISDIR(draft.lstat().st_mode) else draft.unlink()


def _moved_into_place(draft: Path, final: Path) -> bool:
    """False if another writer was quicker."""
    try:
        draft.rename(final)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        return False
    return True


@contextlib.contextmanager
def _settled(folder: Path, check: FolderCheck) -> Iterator[list[str]]:
    """The names in a folder that has passed `check`, while no other writer can commit to it."""
    if not folder.is_dir():
        check(folder, [folder.name])  # which words the refusal
    with _locked(os.open(folder, os.O_RDONLY | os.O_DIRECTORY)):
        _move_up(folder)
        names = sorted(itertools.filterfalse(_DRAFT.fullmatch, os.listdir(folder)))
        check(folder, names)
        yield names


def _commit(draft: Path, folder: Path, check: FolderCheck) -> None:
    with _settled(folder, check) as old:
        for name in set(old) - set(os.listdir(draft)):
            (draft / name).mkdir()  # which stands for a file to delete
        draft.rename(folder / _COMMITTED)
        _move_up(folder)


def _move_up(folder: Path) -> None:
    """Finish a commit, be it that of a writer who was killed."""
    if (committed := folder / _COMMITTED).is_symlink() or not committed.is_dir():
        return
    for path in list(committed.iterdir()):
        if path.is_dir():
            (folder / path.name).unlink(missing_ok=True)
            path.rmdir()
        else:
            path.replace(folder / path.name)
    committed.rmdir()
