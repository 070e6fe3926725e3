"""Reads and hashes what a model is made from. Each function gives None for what it cannot."""

import os
import stat
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import xxhash

from stepwell.runtime.files.pinned import PinnedFile

_CHUNK = 1 << 18  # bytes, which stay in the CPU's cache between the read and the hash


@dataclass(frozen=True)
class DataFile:
    """One of external data. Equal ones are the same file, unwritten between the two hashes."""

    path: str
    digest: str
    stamp: tuple[int, int] = field(repr=False)

    @staticmethod
    def at(path: str) -> "DataFile | None":
        digest, chunk = xxhash.xxh3_128(), memoryview(bytearray(_CHUNK))
        try:
            with open(path, "rb", buffering=0) as file:
                facts = os.fstat(file.fileno())
                while size := file.readinto(chunk):
                    digest.update(chunk[:size])
        except OSError:
            return None
        return DataFile(path, digest.hexdigest(), (facts.st_ino, facts.st_ctime_ns))


def digest_of(content: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(content)


def size_of(path: str | os.PathLike[str]) -> int | None:
    """Of a regular file. A pipe could be read only once."""
    try:
        facts = os.stat(path)
    except (OSError, ValueError):
        return None
    return facts.st_size if stat.S_ISREG(facts.st_mode) else None


def pinned(path: object, largest: int) -> PinnedFile | None:
    if not isinstance(path, str | os.PathLike) or (size := size_of(path)) is None or size > largest:
        return None
    try:
        return PinnedFile(Path(path), Path(path).read_bytes())
    except OSError:
        return None


def serialized(model: Any) -> bytes | None:
    """Of a model that is in memory."""
    if isinstance(model, bytes | bytearray | memoryview):
        return bytes(model)
    if type(model) is not getattr(sys.modules.get("onnx"), "ModelProto", None):
        return None
    from google.protobuf.message import EncodeError

    try:
        return bytes(model.SerializeToString(deterministic=True))
    except EncodeError:  # it is over 2 GiB, or nests too deep
        return None
