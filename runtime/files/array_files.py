"""Reads .npy and .npz files, and never a pickle."""

import contextlib
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from tokenize import TokenError
from typing import BinaryIO

import numpy as np

from stepwell.runtime.errors import InputError
from stepwell.runtime.files.lfs import refuse_lfs_pointer
from stepwell.runtime.memory import Array

# What NumPy raises on a damaged file. It parses a .npy header as Python.
_DAMAGE = (ValueError, TypeError, ArithmeticError, SyntaxError, TokenError, EOFError, MemoryError)
_ZIP_DAMAGE = (zipfile.BadZipFile, zlib.error, RuntimeError, OSError)
_FREELY_UNPACKED, _GREATEST_RATIO = 1 << 30, 100


def as_saved(array: Array) -> Array:
    """A .npy file has no name for bfloat16 or a smaller type, and holds it as plain bytes."""
    return array.view(f"V{array.itemsize}") if array.dtype.isbuiltin == 2 else array


def read_arrays(path: Path) -> Array | dict[str, Array]:
    """The array of a .npy file, or the named arrays of a .npz file, in native order."""
    with reading(path) as file:
        try:
            content = np.load(file, allow_pickle=False)
            if isinstance(content, np.ndarray):
                return _native(content)
            _require_moderate(content.zip.infolist(), path)
            return {name: _native(np.asarray(content[name])) for name in content.files}
        except (*_DAMAGE, *_ZIP_DAMAGE):
            raise InputError(
                f"{path} is truncated, or is not a .npy or .npz file of numbers. "
                "Write it with numpy.save or numpy.savez."
            ) from None


@contextlib.contextmanager
def reading(path: Path) -> Iterator[BinaryIO]:
    """A file of arrays, in any format."""
    try:
        with path.open("rb") as file:
            refuse_lfs_pointer(file.peek(), path, InputError)
            yield file
    except OSError as error:
        raise InputError(
            f"cannot read {path}: {error.strerror or error}. Check its path."
        ) from None


def _native(array: Array) -> Array:
    return np.asarray(array, array.dtype.newbyteorder("="), order="C")


def _require_moderate(members: Sequence[zipfile.ZipInfo], path: Path) -> None:
    """zipfile stops at a member's declared size only under the two methods that NumPy writes."""
    if {each.compress_type for each in members} - {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED}:
        raise zipfile.BadZipFile
    unpacked = sum(each.file_size for each in members)
    if unpacked > max(_FREELY_UNPACKED, _GREATEST_RATIO * path.stat().st_size):
        raise InputError(
            f"{path} unpacks to {unpacked / 2**30:.1f} GiB, over the limit of 1 GiB or "
            f"{_GREATEST_RATIO} times its size. If that is meant, write it with numpy.savez."
        )
