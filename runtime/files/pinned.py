"""A file as it was when it was read, for readers that must all see the same bytes."""

import os
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class PinnedFile:
    """It stands wherever a path does."""

    path: Path
    content: bytes = field(repr=False)

    def __fspath__(self) -> str:
        return str(self.path)

    __str__ = __fspath__


def content_of(file: str | os.PathLike[str]) -> bytes:
    return file.content if isinstance(file, PinnedFile) else Path(file).read_bytes()
