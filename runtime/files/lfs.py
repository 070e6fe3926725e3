"""Recognises the small text file that a clone without Git LFS has in place of a large one."""

from stepwell.runtime.errors import StepwellError

POINTER_START = b"version https://git-lfs"


def refuse_lfs_pointer(content: bytes, label: object, error: type[StepwellError]) -> None:
    if content.startswith(POINTER_START):
        raise error(f"{label} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
