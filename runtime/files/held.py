"""A large model's bytes, which are read in parts, and are then still what they were at first."""

import os
import stat
from abc import ABC, abstractmethod
from pathlib import Path
from typing import TypeVar

import numpy as np
import xxhash

from stepwell.runtime.errors import ModelError
from stepwell.runtime.memory import ALIGNMENT, Array, address_of
from stepwell.runtime.process.lifetimes import release_with

LEAST_HELD = 16 << 20  # bytes. A smaller model is simply kept in memory.
CHUNK = 1 << 17  # bytes, which stay in the CPU's cache between the read and the hash

T = TypeVar("T")


class Held(ABC):
    size: int

    @abstractmethod
    def read(self, start: int, size: int) -> Array:
        """Those bytes, which must lie inside."""

    @abstractmethod
    def digest(self) -> str:
        """The same for a file as for its bytes."""


class HeldBytes(Held):
    def __init__(self, content: bytes) -> None:
        self._content, self.size = np.frombuffer(content, np.uint8), len(content)

    def __str__(self) -> str:
        return "the byte string"

    def read(self, start: int, size: int) -> Array:
        return self._content[start : start + size]

    def digest(self) -> str:
        chunks = (self.read(start, CHUNK).data for start in range(0, self.size, CHUNK))
        return xxhash.xxh3_128_hexdigest(b"".join(map(xxhash.xxh3_128_digest, chunks)))


class HeldFile(Held):
    """It stands wherever a path does.

    It stays open, and so outlasts being deleted or replaced. Each read is checked against a hash,
    which finds writing in place. It is not mapped, since truncating it would then be a crash.
    """

    def __init__(self, path: Path) -> None:
        self.path, self._descriptor = path.absolute(), os.open(path, os.O_RDONLY)
        release_with(self, os.close, self._descriptor)
        self.size, buffer = os.fstat(self._descriptor).st_size, memoryview(bytearray(CHUNK))
        self._hashes = [self._read_chunk(start, buffer) for start in range(0, self.size, CHUNK)]

    def __fspath__(self) -> str:
        return str(self.path)

    __str__ = __fspath__

    def read(self, start: int, size: int) -> Array:
        first, lead = start - start % CHUNK, start % CHUNK
        block = np.empty(lead + size + CHUNK + ALIGNMENT, np.uint8)
        block = block[-(address_of(block) + lead) % ALIGNMENT :]
        for at in range(first, start + size, CHUNK):
            if self._read_chunk(at, block.data[at - first :]) != self._hashes[at // CHUNK]:
                raise ModelError(
                    f"{self.path} has changed since Stepwell began to read it. Compile it again. "
                    "To update a model that is in use, write a new file and rename it."
                )
        return block[lead : lead + size]

    def digest(self) -> str:
        return xxhash.xxh3_128_hexdigest(b"".join(self._hashes))

    def _read_chunk(self, start: int, buffer: memoryview) -> bytes:
        """Gives its hash."""
        try:
            size = os.preadv(self._descriptor, [buffer[: min(CHUNK, self.size - start)]], start)
        except OSError as error:
            raise ModelError(f"cannot read {self.path}: {error.strerror}. Check it.") from None
        return xxhash.xxh3_128_digest(buffer[:size])


def held(source: T) -> T | Held:
    """A large model in ONNX's binary format. Any other source is left as it is."""
    if isinstance(source, bytes) and len(source) >= LEAST_HELD:
        return HeldBytes(source)
    if isinstance(source, Held) or not isinstance(source, str | os.PathLike):
        return source
    try:
        facts, is_text = os.stat(source), Path(source).suffix.lower() in (".onnxtxt", ".mlir")
        is_large = stat.S_ISREG(facts.st_mode) and facts.st_size >= LEAST_HELD
        return HeldFile(Path(source)) if is_large and not is_text else source
    except (OSError, ValueError):  # whoever reads it says why
        return source
